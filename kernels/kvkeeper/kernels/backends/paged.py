"""Block tables and slot mappings: what every attention back end starts from."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from kvkeeper.config.geometry import kernel_split, row_width
from kvkeeper.ipc.frame_layout import Array, Place
from kvkeeper.ipc.metadata import GroupMetadata, leading
from kvkeeper.kernels.backends.base import Piece, swap_used
from kvkeeper.kernels.batch import Batch
from kvkeeper.kernels.compiler.jit import helper, jit
from kvkeeper.kernels.fill_ops import (
    PAGES,
    RAMP32,
    RAMP64,
    TOKEN_SLOTS,
    FillOps,
    add_lookup,
    add_ramp,
)
from kvkeeper.kernels.rules import first_needed_block
from kvkeeper.kernels.tables import Int32s, Int64s, Tables
from kvkeeper.v1.config_pb2 import CacheConfig, Group

if TYPE_CHECKING:
    from torch import Tensor

# What a frame buffer notes for each row of its block table: the request that it shows (by the step
# that admitted it, and its row), and the block indices outside of which it is zero.
ADMITTED_SERIAL, ROW, LOW, HIGH = range(4)


class AttentionMetadata(GroupMetadata):
    slot_mapping: Tensor = leading("slot_mapping", "padded_tokens")
    """[tokens] int64. Padding, and tokens that another context-parallel rank keeps, are -1."""
    block_table: Tensor = leading("block_table", "padded_requests")
    """[requests, width], in kernel blocks. Entries past a row's end or left of the window are 0."""


def table_width(config: CacheConfig, group: Group) -> int:
    """The pages in one row of a frame's block table."""
    return row_width(config, group) * kernel_split(group)


@helper
def first_visible_page(group: np.record, position: int) -> int:
    """Blocks wholly left of a token's window may be another request's by now."""
    return first_needed_block(position, group.window, group.tokens_per_block) * group.split  # type: ignore[no-any-return]


def _slot_arrays(config: CacheConfig, _: Group) -> list[Array]:
    tokens = config.max_batch_tokens
    return [
        Array("slot_mapping", (tokens,), Place.DEVICE, "int64"),
        Array("used_slots", (1,), Place.PRIVATE, unknown=tokens),
    ]


@jit
def _fill_slots(
    tables: Tables,
    batch: Batch,
    fill_ops: FillOps,
    index: int,
    slots: int,  # offset of int64 [max_batch_tokens]
    used: Int32s,  # [1] see swap_used
) -> None:
    header = batch.header[0]
    # A dummy batch has no blocks, so all of its tokens count as padding.
    real_tokens = 0 if batch.requests[0].admitted_serial == 0 else header.num_tokens
    if real_tokens:
        for request in batch.requests[: header.num_requests]:
            target, count, row = slots + request.start, request.tokens, request.row
            add_lookup(fill_ops, TOKEN_SLOTS, target, count, request.first, index, row, 0, 0)
    stale = swap_used(used, real_tokens) - real_tokens
    add_ramp(fill_ops, RAMP64, slots + real_tokens, stale, -1, 0)


def _table_arrays(config: CacheConfig, group: Group) -> list[Array]:
    return [
        Array("block_table", (config.max_requests, table_width(config, group)), Place.DEVICE),
        Array("shown", (config.max_requests, 4), Place.PRIVATE, "int64", unknown=-1),
        Array("used_rows", (1,), Place.PRIVATE, unknown=config.max_requests),
    ]


@jit
def _fill_table(
    tables: Tables,
    batch: Batch,
    fill_ops: FillOps,
    index: int,
    table: int,  # offset of [max_requests, table width]
    shown: Int64s,  # [max_requests, 4] ADMITTED_SERIAL, ROW, LOW and HIGH; -1 if unknown
    used: Int32s,  # [1] see swap_used
) -> None:
    """Writes only the parts of the block table that differ from this buffer's last frame."""
    group, count = tables.groups[index], batch.header[0].num_requests
    width = group.width * group.split
    for i in range(max(count, swap_used(used, count))):
        target = table + i * width
        was_low, was_high = shown[i, LOW], shown[i, HIGH]
        if was_high < 0:
            was_low, was_high = 0, width
        if i >= count:
            add_ramp(fill_ops, RAMP32, target + was_low, was_high - was_low, 0, 0)
            shown[i, ADMITTED_SERIAL] = shown[i, LOW] = shown[i, HIGH] = 0
            continue
        request, cell = batch.requests[i], batch.cells[i, index]
        row, high = request.row, cell.length * group.split
        low = min(first_visible_page(group, request.first), high)
        if shown[i, ADMITTED_SERIAL] == request.admitted_serial and shown[i, ROW] == row:
            # The same request as before: only the window's left edge and the row's end have moved.
            start, stop = min(low, was_low), min(max(low, was_low), was_high)
            add_lookup(fill_ops, PAGES, target + start, stop - start, start, index, row, low, high)
            start, stop = was_high, high
        else:
            start, stop = min(low, was_low), max(high, was_high)
        add_lookup(fill_ops, PAGES, target + start, stop - start, start, index, row, low, high)
        shown[i, ADMITTED_SERIAL], shown[i, ROW] = request.admitted_serial, row
        shown[i, LOW], shown[i, HIGH] = low, high


SLOT_MAPPING = Piece(_slot_arrays, _fill_slots, lambda config, _: config.max_requests + 1)
BLOCK_TABLE = Piece(_table_arrays, _fill_table, lambda config, _: 2 * config.max_requests)
