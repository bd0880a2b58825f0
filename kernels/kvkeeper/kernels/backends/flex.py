"""PyTorch's FlexAttention, with the whole KV cache as one sequence of keys.

The batch's tokens are cut into *tiles* of `QUERY_TILE` queries. The block mask lists the pages that
each tile must visit, and its mask function hides the keys that a query may not see.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvkeeper.config.geometry import ceil_div, cp_world, kernel_split
from kvkeeper.ipc.frame_layout import Array, Place
from kvkeeper.kernels.backends.base import Backend, Piece, fill_from, swap_used
from kvkeeper.kernels.backends.common import local_length
from kvkeeper.kernels.backends.paged import (
    BLOCK_TABLE,
    SLOT_MAPPING,
    AttentionMetadata,
    first_visible_page,
    table_width,
)
from kvkeeper.kernels.batch import Batch
from kvkeeper.kernels.compiler.jit import jit
from kvkeeper.kernels.fill_ops import BLOCK_INDICES, PAGES, RAMP32, FillOps, add_lookup, add_ramp
from kvkeeper.kernels.tables import Int32s, Int64s, Tables
from kvkeeper.v1.config_pb2 import CacheConfig, Group

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn.attention.flex_attention import BlockMask

QUERY_TILE = 16


class FlexMetadata(AttentionMetadata):
    @property
    def block_mask(self) -> BlockMask:
        """The mask for queries [1, heads, padded_tokens, size] and keys [1, heads, slots, size].

        A mask can only show a key or hide it, so a block that one request sees twice counts once.
        """
        import torch
        from torch.nn.attention.flex_attention import BlockMask

        arrays, attention, ranks = self._arrays, self.group.attention, self.config.context_parallel
        # The mask function takes whole arrays, so that a compiled mask serves every batch size.
        table, positions = arrays["block_table"].whole, arrays["positions"].whole
        requests, block_indices = arrays["token_requests"].whole, arrays["block_indices"].whole
        page_size, window = attention.kernel_block_size, attention.window
        num_pages, last_index = block_indices.shape[1], table.shape[1] - 1
        interleave, rank, world = ranks.interleave, ranks.rank, cp_world(self.config)

        def is_visible(_batch: Tensor, _head: Tensor, query: Tensor, slot: Tensor) -> Tensor:
            request, page = torch.clamp(requests[query], 0), slot // page_size
            # `block_indices` is never cleared, so the block table has to confirm what it says.
            block_index = torch.clamp(block_indices[request, page], 0, last_index)
            local = block_index * page_size + slot % page_size
            position = (local // interleave * world + rank) * interleave + local % interleave
            distance = positions[query] - position
            owned = (requests[query] >= 0) & (page > 0) & (table[request, block_index] == page)
            visible = owned & (distance >= 0)
            return visible & (distance < window) if window else visible

        # Torch wants rows as long as the pool, yet reads only the listed pages: let them overlap.
        tiles, indices = ceil_div(self.padded_tokens, QUERY_TILE), arrays["kv_indices"].whole
        row_stride = _most_pages(self.config, self.group)
        return BlockMask.from_kv_blocks(
            arrays["kv_num_blocks"][tiles][None, None],
            indices.as_strided((tiles, num_pages), (row_stride, 1))[None, None],
            BLOCK_SIZE=(QUERY_TILE, page_size),
            mask_mod=is_visible,
            seq_lengths=(self.padded_tokens, num_pages * page_size),
            compute_q_blocks=False,
        )

    @property
    def kernel_options(self) -> dict[str, int]:
        """The options to pass to `flex_attention`.

        On CUDA, the kernel's tiles must divide the mask's. Torch's decoding kernel is turned off,
        because it would take our whole batch for one request's short query.
        """
        page_size = self.group.attention.kernel_block_size
        tile = min(page_size & -page_size, 64)
        return {"BLOCK_M": QUERY_TILE, "BLOCK_N": tile, "FORCE_USE_FLEX_ATTENTION": True}


def _most_pages(config: CacheConfig, group: Group) -> int:
    """The most pages that one tile can visit."""
    sharers = min(QUERY_TILE, config.max_requests)
    return min(config.num_blocks * kernel_split(group), sharers * table_width(config, group))


def _arrays(config: CacheConfig, group: Group) -> list[Array]:
    tokens = config.max_batch_tokens
    tiles, num_pages = ceil_div(tokens, QUERY_TILE), config.num_blocks * kernel_split(group)
    return [
        Array("kv_num_blocks", (tiles,)),
        Array("kv_indices", ((tiles - 1) * _most_pages(config, group) + num_pages,), Place.DEVICE),
        Array("token_requests", (tokens,), Place.DEVICE),
        # Each request has its own, since two may hold one block at different block indices.
        Array("block_indices", (config.max_requests, num_pages), Place.DEVICE),
        Array("listed_in", (config.num_blocks,), Place.PRIVATE, "int64"),
        Array("used_tokens", (1,), Place.PRIVATE, unknown=tokens),
    ]


@jit
def _fill(
    tables: Tables,
    batch: Batch,
    fill_ops: FillOps,
    index: int,
    kv_num_blocks: Int32s,  # [tiles] how many pages each tile visits
    kv_indices: int,  # offset of [tiles, most pages]: which pages those are
    token_requests: int,  # offset of [max_batch_tokens]: each token's request; -1 for padding
    block_indices: int,  # offset of [max_requests, pages]: each page's index in the request's table
    listed_in: Int64s,  # [num_blocks] the serial of the last tile that listed each block
    used: Int32s,  # [1] see swap_used
) -> None:
    """Requests with a common prefix share blocks, and a tile must not visit a block twice.

    So every tile gets a new serial, which it leaves in `listed_in` for each block that it lists.
    The current serial is kept at the null block, which therefore is never listed.
    """
    header, group = batch.header[0], tables.groups[index]
    split, sharers = group.split, min(QUERY_TILE, len(tables.rows))
    most_pages = min(len(tables.pool), sharers * group.width) * split
    tile, listed = -1, 0
    for i, request in enumerate(batch.requests[: header.num_requests]):
        row, cell, end = request.row, batch.cells[i, index], request.start + request.tokens
        blocks = tables.block_ids[group.table_start + row * group.width :]
        add_ramp(fill_ops, RAMP32, token_requests + request.start, request.tokens, i, 0)
        token = request.start
        while token < end:
            if token // QUERY_TILE != tile:
                tile, listed = token // QUERY_TILE, 0
                listed_in[0] += 1
            stop = min(end, (tile + 1) * QUERY_TILE)
            low = first_visible_page(group, request.first + token - request.start) // split
            length = local_length(tables, request.first + stop - request.start)
            high = min((length + group.block_size - 1) // group.block_size, cell.length)
            run = low
            for at in range(low, high + 1):
                if at < high and listed_in[blocks[at]] != listed_in[0]:
                    listed_in[blocks[at]] = listed_in[0]
                    continue
                target, count = kv_indices + tile * most_pages + listed, (at - run) * split
                add_lookup(fill_ops, PAGES, target, count, run * split, index, row, 0, at * split)
                listed += count
                run = at + 1
            kv_num_blocks[tile] = listed
            token = stop
        low = first_visible_page(group, request.first)
        target = block_indices + i * len(tables.pool) * split
        add_lookup(fill_ops, BLOCK_INDICES, target, high * split - low, low, index, row, 0, 0)
    fill_from(kv_num_blocks, tile + 1, len(kv_num_blocks), 0)
    stale = swap_used(used, header.num_tokens) - header.num_tokens
    add_ramp(fill_ops, RAMP32, token_requests + header.num_tokens, stale, -1, 0)


def _most_fill_ops(config: CacheConfig, group: Group) -> int:
    visits = config.max_requests + ceil_div(config.max_batch_tokens, QUERY_TILE)
    runs_per_visit = ceil_div(table_width(config, group), 2 * kernel_split(group))
    return 2 * config.max_requests + 1 + visits * runs_per_visit


_MASK = Piece(_arrays, _fill, _most_fill_ops)
BACKEND = Backend("flex", True, lambda _: (SLOT_MAPPING, BLOCK_TABLE, _MASK), FlexMetadata)
