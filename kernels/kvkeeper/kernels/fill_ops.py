"""Fill ops: the work items of the frame kernel.

A *frame* is the buffer that holds one step's attention metadata. The host does not write its long
arrays, such as the slot mapping and the block tables. It describes each run of their elements with
one *fill op*, so its cost grows with the requests and not with the tokens. The frame kernel then
runs the fill ops of all groups in one launch. No fill op reads what another writes, so they may
run in any order.

A *page* is a block of the size that the attention kernel takes (vLLM's kernel block). Each block is
split into a whole number of pages, and a frame's block tables list pages.
"""

from typing import NamedTuple

import numpy as np

from kvkeeper.kernels.compiler.jit import helper
from kvkeeper.kernels.tables import Int64s, Records, record

# The kinds of fill op, each with what it does for every i below `count`.
RAMP32 = 0  # int32[target + i] = start + i * step
RAMP64 = 1  # int64[target + i] = start + i * step
TOKEN_SLOTS = 2  # int64[target + i] = the slot of position start + i; -1 if another rank keeps it
PAGES = 3  # int32[target + i] = the page at block index start + i; 0 outside [low, high)
BLOCK_INDICES = 4  # int32[target + the page at block index start + i] = start + i

FILL_OP = record(
    op="i4",  # one of the kinds above
    target="i4",  # counted from the frame's start, in elements of the type written
    count="i4",
    start="i4",
    step="i4",  # for ramps only
    group="i4",  # with `row`, the block table row that the other kinds read
    row="i4",
    low="i4",  # with `high`, the block indices that PAGES may read
    high="i4",
)


class FillOps(NamedTuple):
    items: Records  # [capacity] FILL_OP
    used: Int64s  # [1] how many items the frame being built has


def new_fill_ops(capacity: int) -> FillOps:
    return FillOps(np.zeros(capacity, FILL_OP), np.zeros(1, np.int64))


@helper
def add_ramp(fill_ops: FillOps, op: int, target: int, count: int, start: int, step: int) -> None:
    """Adds a fill op that writes an arithmetic sequence, unless it would be empty."""
    if count > 0:
        fill_op = fill_ops.items[np.uint64(fill_ops.used[0])]
        fill_ops.used[0] += 1
        fill_op.op, fill_op.target, fill_op.count = op, target, count
        fill_op.start, fill_op.step = start, step


@helper
def add_lookup(
    fill_ops: FillOps,
    op: int,
    target: int,
    count: int,
    start: int,
    group: int,
    row: int,
    low: int,
    high: int,
) -> None:
    """Adds a fill op that reads a row of a block table, unless it would be empty."""
    if count > 0:
        fill_op = fill_ops.items[np.uint64(fill_ops.used[0])]
        fill_ops.used[0] += 1
        fill_op.op, fill_op.target, fill_op.count, fill_op.start = op, target, count, start
        fill_op.group, fill_op.row, fill_op.low, fill_op.high = group, row, low, high
