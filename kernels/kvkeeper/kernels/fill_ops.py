"""The frame kernel's work list.

The host decides what each run of a frame must hold, at a cost that follows the number of requests.
One launch then expands all these spans, for every group and back end. No span reads what another
writes, so they may run in any order.
"""

from typing import NamedTuple

import numpy as np

from kvkeeper.kernels.compiler.jit import helper
from kvkeeper.kernels.tables import Int64s, Records, record

# What element i of a span does. Targets count elements of the type written, from the frame's start.
RAMP32 = 0  # int32[target + i] = start + i * step
RAMP64 = 1  # int64[target + i] = start + i * step
SLOTS = 2  # int64[target + i] = the slot of position start + i, or -1 if another rank keeps it
PAGES = 3  # int32[target + i] = the kernel block at column start + i; 0 outside [low, high)
COLUMNS = 4  # int32[target + the kernel block at column start + i] = start + i

FILL_OP = record(
    op="i4",
    target="i4",
    count="i4",
    start="i4",
    step="i4",
    group="i4",
    row="i4",
    low="i4",
    high="i4",
)


class FillOps(NamedTuple):
    items: Records  # [capacity] SPAN
    used: Int64s  # [1]


def new_fill_ops(capacity: int) -> FillOps:
    return FillOps(np.zeros(capacity, FILL_OP), np.zeros(1, np.int64))


@helper
def add_ramp(fill_ops: FillOps, op: int, target: int, count: int, start: int, step: int) -> None:
    if count > 0:
        fill_op = fill_ops.items[np.uint64(fill_ops.used[0])]
        fill_ops.used[0] += 1
        fill_op.op, fill_op.target, fill_op.count, fill_op.start, fill_op.step = (
            op,
            target,
            count,
            start,
            step,
        )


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
    """Adds a span that reads a row."""
    if count > 0:
        fill_op = fill_ops.items[np.uint64(fill_ops.used[0])]
        fill_ops.used[0] += 1
        fill_op.op, fill_op.target, fill_op.count, fill_op.start = op, target, count, start
        fill_op.group, fill_op.row, fill_op.low, fill_op.high = group, row, low, high
