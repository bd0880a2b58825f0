"""Works out which runs of bytes make up a block. The copy kernels see these, and no layout."""

from collections.abc import Iterable
from math import prod
from typing import NamedTuple

from kvkeeper.config.dtypes import item_size
from kvkeeper.config.geometry import kernel_split
from kvkeeper.v1.config_pb2 import STATE_KIND_CONV, STATE_KIND_TEMPORAL, CacheConfig, State, View
from kvkeeper.v1.errors import InvalidArgument


class Segment(NamedTuple):
    """Block b owns, for each lane and row, `cell_bytes` bytes at
    `offset + b * block_stride + lane * lane_stride + row * row_stride`. All in bytes.

    A lane is one repeat of the run, as for each layer or for keys and values.
    Only a conv window has more than one row: a state move shifts it along its rows.
    """

    offset: int
    block_stride: int
    cell_bytes: int
    lanes: int = 1
    lane_stride: int = 0
    rows: int = 1
    row_stride: int = 0
    is_window: bool = False


class Piece(NamedTuple):
    """One unbroken run of block 0's bytes, and the view that it comes from."""

    start: int
    stop: int
    block_stride: int
    group: int
    view: int

    @property
    def field(self) -> str:
        return f"groups[{self.group}].views[{self.view}]"


def block_segments(config: CacheConfig) -> list[Segment]:
    """All bytes of a manager block, over all groups and layers, each once.

    Padding between two views of one block is included: one long copy beats two short ones.
    """
    segments: list[Segment] = []
    for strip in strips(config.num_blocks, block_pieces(config)):
        segment = Segment(strip.start, strip.block_stride, strip.stop - strip.start)
        if segments and (widened := _with_lane(segments[-1], segment)):
            segments[-1] = widened
        else:
            segments.append(segment)
    return segments


def state_segments(config: CacheConfig, group_index: int) -> list[Segment]:
    """One segment for each state of each layer of a recurrent group, in the order of its views."""
    group = config.groups[group_index]
    states = group.recurrent.states
    return [_state_segment(states[i % len(states)], view) for i, view in enumerate(group.views)]


def block_pieces(config: CacheConfig) -> list[Piece]:
    """The bytes that every view has in block 0, in address order."""
    pieces: list[Piece] = []
    for group_index, group in enumerate(config.groups):
        split = kernel_split(group)
        for index, view in enumerate(group.views):
            cell, repeats = _fold(view, split)
            starts = [view.offset]
            for stride, length in repeats:
                starts = [start + i * stride for start in starts for i in range(length)]
            stride = view.strides[view.block_axis] * split * item_size(view.dtype)
            pieces += (Piece(at, at + cell, stride, group_index, index) for at in starts)
    return sorted(pieces)


def count_pieces(view: View, split: int) -> int:
    return prod(length for _, length in _fold(view, split)[1])


def strips(num_blocks: int, pieces: Iterable[Piece]) -> list[Piece]:
    """Join the pieces whose blocks interleave. Refuse them if a byte would have two block ids."""
    joined: list[Piece] = []
    for piece in pieces:
        strip = piece
        if joined and piece.start < joined[-1].stop + (num_blocks - 1) * joined[-1].block_stride:
            first = joined.pop()
            strip = first._replace(stop=max(first.stop, piece.stop))
        if (
            piece.block_stride != strip.block_stride
            or strip.stop - strip.start > strip.block_stride
        ):
            others = "" if strip.field == piece.field else f" and {strip.field}"
            raise InvalidArgument(
                f"{piece.field}{others}: two block ids would share bytes near offset {piece.start}"
            )
        joined.append(strip)
    return joined


def _fold(view: View, split: int) -> tuple[int, list[tuple[int, int]]]:
    """A manager block as its longest unbroken run, and the (stride, length) of its repeats."""
    cell = item_size(view.dtype)
    lengths = list(view.shape)
    lengths[view.block_axis] = split
    axes = sorted((s * cell, n) for s, n in zip(view.strides, lengths, strict=True) if n > 1)
    while axes and axes[0][0] == cell:
        cell *= axes.pop(0)[1]
    return cell, axes


def _with_lane(segment: Segment, lane: Segment) -> Segment | None:
    """The segment with one more lane, if that lane continues its pattern."""
    stride = segment.lane_stride or lane.offset - segment.offset
    expected = Segment(
        segment.offset + segment.lanes * stride, segment.block_stride, segment.cell_bytes
    )
    if lane != expected:
        return None
    return segment._replace(lanes=segment.lanes + 1, lane_stride=stride)


def _state_segment(state: State, view: View) -> Segment:
    item = item_size(view.dtype)
    strides = [stride * item for stride in view.strides]
    whole = Segment(view.offset, strides.pop(view.block_axis), prod(state.shape) * item)
    if state.kind == STATE_KIND_TEMPORAL:
        return whole
    row_axis = 0 if state.kind == STATE_KIND_CONV else 1
    channels, channel_stride = state.shape[1 - row_axis], strides[1 - row_axis]
    window = whole._replace(
        rows=state.shape[row_axis], row_stride=strides[row_axis], is_window=True
    )
    if channel_stride == item:
        return window._replace(cell_bytes=channels * item)
    return window._replace(cell_bytes=item, lanes=channels, lane_stride=channel_stride)
