"""Named layouts, and the views that follow from them.

The arena is the one allocation that holds all blocks. A view says where one tensor lies in it, and
a page is one layer's part of one block.

The axes are Layer, Block, K or V, N tokens, Head, Channel. Without a K axis, a head's key and
value lie side by side along C.
"""

from collections.abc import Iterator
from math import lcm, prod
from typing import NamedTuple

from kvkeeper.config.dtypes import item_size
from kvkeeper.config.geometry import (
    content_bytes,
    is_attention,
    kernel_split,
    round_up,
    state_bytes,
)
from kvkeeper.config.limits import check_limit
from kvkeeper.v1.config_pb2 import CacheConfig, Group, View
from kvkeeper.v1.errors import InvalidArgument

BUFFER_ALIGNMENT = 256
VECTOR_BYTES = 16


class Layout(NamedTuple):
    axes: str
    """The axes of a layer's tensor, in the order in which its kernel indexes them."""
    orders: tuple[str, ...]
    """Orders of the axes in memory, outermost first. The first that fits all groups is used."""
    latent_axes: str = "BNC"


DEFAULT_LAYOUT = "flash_attn_nhd"
LAYOUTS = {
    "flash_attn_nhd": Layout("KBNHC", ("LKBNHC", "LBKNHC")),
    "flash_attn_hnd": Layout("KBNHC", ("LKBHNC", "LBKHNC")),
    "flashinfer_nhd": Layout("BKNHC", ("LBKNHC",)),
    "flashinfer_hnd": Layout("BKNHC", ("LBKHNC",)),
    # The Triton kernel has one order, whichever is asked for.
    "triton_attn_nhd": Layout("BKNHC", ("LBKNHC",)),
    "triton_attn_hnd": Layout("BKNHC", ("LBKNHC",)),
    **{
        f"vllm_{order.lower()}": Layout("BHNC", (order,), "BHNC")
        for order in ("LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")
    },
}


def layout_named(name: str) -> Layout:
    if name not in LAYOUTS:
        raise InvalidArgument(f"layout is {name[:40]!r}; use one of {', '.join(LAYOUTS)}")
    return LAYOUTS[name]


class _Grid(NamedTuple):
    """What all groups share: `depth` layers of `blocks` pages, in one order."""

    layout: Layout
    order: str
    depth: int
    blocks: int
    page: int

    @property
    def layer_stride(self) -> int:
        if self.order[0] == "L":
            return round_up(self.blocks * self.page, BUFFER_ALIGNMENT)
        return self.page

    @property
    def block_stride(self) -> int:
        return self.page if self.order[0] == "L" else self.depth * self.page

    @property
    def size(self) -> int:
        if self.order[0] == "L":
            return self.depth * self.layer_stride
        return self.blocks * self.block_stride


def lay_out(config: CacheConfig) -> None:
    """Fill in pages, views and the arena's size, for a config whose groups are checked."""
    layout = layout_named(config.layout)
    order = _shared_order(config, layout)
    # A page of a given size is packed as vLLM packs it, so that engines agree on the offsets.
    packed = any(group.page_bytes for group in config.groups)
    page = _given_page(config, layout, order) if packed else _least_page(config, layout, order)
    depth = max(len(group.layers) for group in config.groups)
    grid = _Grid(layout, order, depth, config.num_blocks, page)
    check_limit("the arena's size", grid.size, "MAX_ARENA_BYTES")
    config.arena_bytes = grid.size
    for group in config.groups:
        group.page_bytes = page
        if is_attention(group):
            group.views.extend(_attention_views(grid, group))
        else:
            group.views.extend(_state_views(grid, group, packed))


def least_page_bytes(group: Group, packed: bool = False) -> int:
    """The smallest page that holds one layer's block."""
    if is_attention(group):
        return content_bytes(group)
    return _state_offsets(group, packed)[-1] + state_bytes(group.recurrent.states[-1])


def _state_offsets(group: Group, packed: bool) -> list[int]:
    offsets, end = [], 0
    for state in group.recurrent.states:
        offsets.append(round_up(end, item_size(state.dtype) if packed else VECTOR_BYTES))
        end = offsets[-1] + state_bytes(state)
    return offsets


def _axis_lengths(layout: Layout, group: Group) -> dict[str, int]:
    attention = group.attention
    vectors = 1 if attention.latent else 2
    apart = "K" in layout.axes
    return {
        "K": vectors if apart else 1,
        "N": attention.kernel_block_size,
        "H": attention.num_kv_heads,
        "C": attention.head_size * (1 if apart else vectors),
    }


def _lanes(layout: Layout, order: str, group: Group) -> int:
    """How many separate runs of bytes a page has. Each axis outside the block axis splits it."""
    if not is_attention(group):
        return 1
    lengths = _axis_lengths(layout, group)
    return prod(lengths.get(axis, 1) for axis in order[: order.index("B")])


def _shared_order(config: CacheConfig, layout: Layout) -> str:
    # Groups that cut their pages differently would give one byte to two block ids.
    for order in layout.orders:
        if len({_lanes(layout, order, group) for group in config.groups}) == 1:
            return order
    raise InvalidArgument(
        f"layout {config.layout!r} keeps each head's blocks apart, so it needs the same "
        "num_kv_heads in all groups and no recurrent group"
    )


def _page_unit(layout: Layout, order: str, group: Group, alignment: int) -> int:
    """What a page must be a multiple of, for each of its parts to be aligned."""
    if is_attention(group):
        dtypes = [group.attention.dtype]
    else:
        dtypes = [state.dtype for state in group.recurrent.states]
    parts = _lanes(layout, order, group) * kernel_split(group)
    return parts * max(alignment, *map(item_size, dtypes))


def _least_page(config: CacheConfig, layout: Layout, order: str) -> int:
    sizes = {least_page_bytes(group) for group in config.groups}
    unpadded = len(sizes) == 1 and all(map(is_attention, config.groups))
    alignment = 1 if unpadded else VECTOR_BYTES
    units = (_page_unit(layout, order, group, alignment) for group in config.groups)
    return round_up(max(sizes), lcm(*units))


def _given_page(config: CacheConfig, layout: Layout, order: str) -> int:
    page = max(group.page_bytes for group in config.groups)
    for index, group in enumerate(config.groups):
        field = f"groups[{index}].page_bytes"
        if group.page_bytes not in (0, page):
            raise InvalidArgument(
                f"{field} is {group.page_bytes}, but groups share pages and another has {page}"
            )
        least, unit = least_page_bytes(group, packed=True), _page_unit(layout, order, group, 1)
        if page < least or page % unit:
            raise InvalidArgument(
                f"{field} is {page}; it must be at least {least} and a multiple of {unit}"
            )
    return page


def _attention_views(grid: _Grid, group: Group) -> Iterator[View]:
    attention, split = group.attention, kernel_split(group)
    item = item_size(attention.dtype)
    lengths = _axis_lengths(grid.layout, group) | {"B": grid.blocks * split, "L": grid.depth}
    # Padding sits at the end of each kernel block, so that their stride is even.
    padded = {"B": grid.block_stride // (split * _lanes(grid.layout, grid.order, group))}
    if "L" in grid.order[:2]:
        padded["L"] = grid.layer_stride // (1 if grid.order[0] == "L" else split)
    strides, extent = {}, item
    for axis in reversed(grid.order):
        strides[axis] = padded.get(axis, extent)
        extent = strides[axis] * lengths[axis]
    axes = grid.layout.latent_axes if attention.latent else grid.layout.axes
    for layer in range(len(group.layers)):
        yield View(
            dtype=attention.dtype,
            shape=[lengths[axis] for axis in axes],
            strides=[strides[axis] // item for axis in axes],
            offset=layer * strides["L"],
            block_axis=axes.index("B"),
        )


def _state_views(grid: _Grid, group: Group, packed: bool) -> Iterator[View]:
    offsets = _state_offsets(group, packed)
    for layer in range(len(group.layers)):
        for state, offset in zip(group.recurrent.states, offsets, strict=True):
            dense = [prod(state.shape[axis + 1 :]) for axis in range(len(state.shape))]
            yield View(
                dtype=state.dtype,
                shape=[grid.blocks, *state.shape],
                strides=[grid.block_stride // item_size(state.dtype), *dense],
                offset=layer * grid.layer_stride + offset,
            )
