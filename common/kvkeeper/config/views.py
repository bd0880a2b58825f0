"""Checks that make views safe to zero, copy and move through."""

from math import prod

from kvkeeper.config.dtypes import item_size
from kvkeeper.config.geometry import content_bytes, is_attention, kernel_split
from kvkeeper.config.limits import check_limit
from kvkeeper.config.segments import Piece, block_pieces, count_pieces, strips
from kvkeeper.v1.config_pb2 import STATE_KIND_TEMPORAL, CacheConfig, Group, State, View
from kvkeeper.v1.errors import InvalidArgument


def check_views(config: CacheConfig) -> None:
    """Refuse views that leave the arena, contradict their group, or mix up blocks or layers."""
    check_limit("arena_bytes", config.arena_bytes, "MAX_ARENA_BYTES")
    count = 0
    for group_index, group in enumerate(config.groups):
        states, split = group.recurrent.states, kernel_split(group)
        expected = len(group.layers) * (len(states) or 1)
        if len(group.views) != expected:
            raise InvalidArgument(
                f"groups[{group_index}].views has {len(group.views)} entries, not {expected}: "
                "one per attention layer or state, in every group or in none"
            )
        for index, view in enumerate(group.views):
            field = f"groups[{group_index}].views[{index}]"
            _check_bounds(field, view, config.num_blocks * split, config.arena_bytes)
            if is_attention(group):
                _check_attention(field, view, group)
            else:
                _check_state(field, view, states[index % len(states)])
            count += count_pieces(view, split)
            check_limit("the number of pieces in a block", count, "MAX_BLOCK_PIECES")
    pieces = block_pieces(config)
    strips(config.num_blocks, pieces)
    _check_layers_apart(pieces)


def _check_bounds(field: str, view: View, blocks: int, arena_bytes: int) -> None:
    item = item_size(view.dtype, f"{field}.dtype")
    check_limit(f"the length of {field}.shape", len(view.shape), "MAX_AXES")
    if len(view.strides) != len(view.shape):
        raise InvalidArgument(f"{field}.strides must be as long as its shape")
    if view.block_axis >= len(view.shape):
        raise InvalidArgument(f"{field}.block_axis is {view.block_axis}, which is not an axis")
    if 0 in view.shape:
        raise InvalidArgument(f"{field}.shape has an empty axis")
    if view.shape[view.block_axis] != blocks:
        raise InvalidArgument(
            f"{field}.shape has {view.shape[view.block_axis]} blocks, "
            f"but num_blocks and the block sizes give {blocks}"
        )
    if view.offset % item:
        raise InvalidArgument(f"{field}.offset is {view.offset}, not a multiple of {item}")
    check_limit(f"a stride of {field}", max(view.strides), "MAX_ARENA_BYTES")
    last = sum((n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True))
    end = view.offset + (last + 1) * item
    if end > arena_bytes:
        raise InvalidArgument(f"{field} ends at byte {end}, past arena_bytes = {arena_bytes}")


def _block_shape(view: View) -> list[int]:
    return [length for axis, length in enumerate(view.shape) if axis != view.block_axis]


def _check_dtype(field: str, view: View, dtype: str) -> None:
    if view.dtype != dtype:
        raise InvalidArgument(f"{field}.dtype is {view.dtype}, but its group says {dtype}")


def _check_attention(field: str, view: View, group: Group) -> None:
    _check_dtype(field, view, group.attention.dtype)
    held = prod(_block_shape(view)) * item_size(view.dtype)
    needed = content_bytes(group) // kernel_split(group)
    if held != needed:
        raise InvalidArgument(
            f"{field}.shape has {held} bytes per kernel block, but its group needs {needed}"
        )


def _check_state(field: str, view: View, state: State) -> None:
    _check_dtype(field, view, state.dtype)
    if _block_shape(view) != list(state.shape):
        raise InvalidArgument(
            f"{field}.shape is {_block_shape(view)} per block, but its state is {list(state.shape)}"
        )
    if state.kind == STATE_KIND_TEMPORAL and count_pieces(view, 1) > 1:
        raise InvalidArgument(f"{field}.strides must keep a temporal state in one unbroken run")


def _check_layers_apart(pieces: list[Piece]) -> None:
    """Groups may overlay each other, but the views of one group are all live at once."""
    latest: dict[int, Piece] = {}
    for piece in pieces:
        before = latest.get(piece.group)
        if before and piece.start < before.stop:
            other = "itself" if before.view == piece.view else before.field
            raise InvalidArgument(f"{piece.field} overlaps {other} at offset {piece.start}")
        latest[piece.group] = piece
