"""The frame kernel in Triton, and the encoding of its launches.

The host cuts the fill ops into *tasks* of at most a fixed number of elements, so that a long block
table row is spread over many Triton programs. It sends along the block ids that each task needs.
So the device keeps no block table, and a store depends on only two rounds of loads.
"""

from typing import Any, NamedTuple

import numpy as np
import triton.language as tl

from kvkeeper.config.geometry import round_up
from kvkeeper.kernels import fill_ops, rules
from kvkeeper.kernels.compiler.jit import entry, jit, quotient
from kvkeeper.kernels.tables import Int32s, Int64s, Records, Tables, record
from kvkeeper.kernels.triton import launches
from kvkeeper.kernels.triton.jit import DeviceFunction, Kernel


class FrameShape(NamedTuple):
    tasks: int
    """The tasks that one program runs."""
    elements: int
    """The most elements that one task writes."""
    warps: int = 1


GPU_SHAPE = FrameShape(tasks=4, elements=128, warps=4)
INTERPRETER_SHAPE = FrameShape(tasks=256, elements=16)
"""The interpreter's time grows with the number of programs, so each gets many tasks."""

TASK = record(
    op="i4",  # The first four fields mean the same as in a fill op.
    target="i4",
    count="i4",
    start="i4",
    step="i4",  # A ramp's step, or else how many positions or pages one block id stands for.
    ids="i4",  # The row's block id number n is at `ids + n` among the launch's block ids.
)

# Triton's disk cache notices a changed constant only if it is a global of this type.
OP, TARGET, COUNT, START, STEP, IDS, TASK_WORDS = map(tl.constexpr, range(TASK.itemsize // 4 + 1))
WORLD, RANK, INTERLEAVE, HEADER_WORDS = map(tl.constexpr, range(4))
RAMP32, RAMP64, TOKEN_SLOTS, BLOCK_INDICES = map(
    tl.constexpr, (fill_ops.RAMP32, fill_ops.RAMP64, fill_ops.TOKEN_SLOTS, fill_ops.BLOCK_INDICES)
)

owner_of = DeviceFunction(rules.owner_of)
local_position = DeviceFunction(rules.local_position)
slot_of = DeviceFunction(rules.slot_of)
page_of = DeviceFunction(rules.page_of)


class FrameEncoder:
    """Turns the fill ops of the frame being built into launches."""

    def __init__(self, tables: Tables, ops: fill_ops.FillOps, shape: FrameShape) -> None:
        self._shape = shape
        self._header = np.array([tables.cp_world, tables.cp_rank, tables.cp_interleave], np.int32)
        # Half of a launch's work may be tasks, and the other half block ids.
        half = (launches.MOST_WORK_BYTES - self._header.nbytes) // 2
        self._tasks = np.zeros(half // TASK.itemsize // shape.tasks * shape.tasks, TASK)
        self._ids = np.zeros(half // 4, np.int32)
        self._progress = np.zeros(2, np.int64)
        self._arguments = tables, ops, shape.elements, self._tasks, self._ids, self._progress
        self._cut = entry(_cut, *self._arguments)

    def encode(self) -> bytes:
        encoded, words = [], self._tasks.view(np.int32).reshape(len(self._tasks), -1)
        self._progress.fill(0)
        while (counts := self._cut(*self._arguments))[0]:
            num_tasks, num_ids = counts
            padded = round_up(num_tasks, self._shape.tasks)
            words[num_tasks:padded] = 0
            work = self._header, words[:padded], self._ids[:num_ids]
            encoded.append(launches.encode(launches.FRAME, (padded // self._shape.tasks, 1), work))
        return b"".join(encoded)


@jit
def _cut(
    tables: Tables,
    ops: fill_ops.FillOps,
    elements: int,  # the most that one task writes
    tasks: Records,  # [capacity] TASK
    ids: Int32s,  # [capacity] the block ids that the tasks read
    progress: Int64s,  # [2] the next fill op, and how many of its elements are done
) -> tuple[int, int]:
    """Cuts fill ops into one launch's tasks, and returns the numbers of tasks and of block ids.

    It stops when either array is full, and the next call goes on from `progress`.
    """
    index, done = progress
    num_tasks = num_ids = 0
    while index < ops.used[0] and num_tasks < len(tasks) and num_ids + elements <= len(ids):
        fill_op, task = ops.items[index], tasks[num_tasks]
        op, start, count = fill_op.op, fill_op.start + done, min(fill_op.count - done, elements)
        task.target = fill_op.target if op == fill_ops.BLOCK_INDICES else fill_op.target + done
        if op == fill_ops.RAMP32 or op == fill_ops.RAMP64:
            task.start, task.step = fill_op.start + done * fill_op.step, fill_op.step
        elif op == fill_ops.PAGES and not fill_op.low <= start < fill_op.high:
            op = fill_ops.RAMP32  # These entries are zeros.
            count = min(count, fill_op.low - start) if start < fill_op.low else count
            task.start = task.step = 0
        else:
            group = tables.groups[fill_op.group]
            count = min(count, fill_op.high - start) if op == fill_ops.PAGES else count
            per_id = group.tokens_per_block if op == fill_ops.TOKEN_SLOTS else group.split
            first, last = quotient(start, per_id), quotient(start + count - 1, per_id)
            task.start, task.step, task.ids = start, per_id, num_ids - first
            row = tables.block_ids[group.table_start + fill_op.row * group.width :]
            for block in row[first : last + 1]:
                ids[num_ids] = block
                num_ids += 1
        task.op, task.count = op, count
        num_tasks += 1
        done += count
        if done == fill_op.count:
            index, done = index + 1, 0
    progress[0], progress[1] = index, done
    return num_tasks, num_ids


def compile_frame_kernel(capability: int, shape: FrameShape) -> Any:
    constants = {"TASKS": shape.tasks, "ELEMENTS": shape.elements}
    return frame_kernel.compile(capability, ("i32", "i32"), shape.warps, **constants)


@Kernel
def frame_kernel(
    words: tl.tensor,  # int32 [frame bytes / 4]: the frame
    work: tl.tensor,  # int32: [HEADER_WORDS], tasks [programs * TASKS, TASK_WORDS], block ids
    TASKS: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    world, interleave = tl.load(work + WORLD), tl.load(work + INTERLEAVE)
    tasks = work + HEADER_WORDS
    ids = tasks + tl.num_programs(0) * TASKS * TASK_WORDS

    # A task's fields are [TASKS, 1], and its elements [TASKS, ELEMENTS]. Padding has a count of 0.
    task = tasks + (tl.program_id(0) * TASKS + tl.arange(0, TASKS)[:, None]) * TASK_WORDS
    op, start, step = tl.load(task + OP), tl.load(task + START), tl.load(task + STEP)
    target = tl.load(task + TARGET).to(tl.int64)
    i = tl.arange(0, ELEMENTS)[None, :]
    in_task = i < tl.load(task + COUNT)

    # Each element needs at most one block id. `at` is a position, or else a block index.
    is_ramp = (op == RAMP32) | (op == RAMP64)
    is_slot, is_index = op == TOKEN_SLOTS, op == BLOCK_INDICES
    at, per_id = start + i, tl.maximum(step, 1)
    block = tl.load(ids + tl.load(task + IDS) + at // per_id, in_task & ~is_ramp, 0)
    ramp = start + i * step

    local, block_size = local_position(at, interleave, world), tl.maximum(per_id // world, 1)
    is_ours = owner_of(at, interleave, world) == tl.load(work + RANK)
    slot = tl.where(is_ours, slot_of(block.to(tl.int64), local, block_size), -1)
    is_wide = is_slot | (op == RAMP64)
    wide_words = words.to(tl.pointer_type(tl.int64))
    tl.store(wide_words + target + i, tl.where(is_slot, slot, ramp), in_task & is_wide)

    page = page_of(block, at, per_id)
    word = tl.where(is_index, at, tl.where(is_ramp, ramp, page))
    tl.store(words + target + tl.where(is_index, page, i), word, in_task & ~is_wide)
