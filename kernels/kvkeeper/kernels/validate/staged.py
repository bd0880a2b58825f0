"""The staged update: the rows as a step would leave them, and why it is refused if it is."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvkeeper.kernels.compiler.jit import helper
from kvkeeper.kernels.moves import MOVE, MOVE_FIELDS, SET, SHIFT, SOURCE, TARGET, TEMPORAL_SOURCE
from kvkeeper.kernels.tables import CELL, Int32s, Int64s, Records, Tables, copy_cell, record
from kvkeeper.v1.codec.steps import Field


class Fault(IntEnum):
    """Each comes with a field, a row (or -1) and two numbers, `value` and `bound`."""

    LENGTH = 1
    NO_SUCH_ROW = 2
    FREE_ROW = 3
    REPEATED = 4
    BELOW = 5
    ABOVE = 6
    NO_SUCH_BLOCK = 7
    ROW_FULL = 8
    TOO_FEW_BLOCKS = 9
    NULL_WRITE = 10
    NULL_READ = 11
    TWO_WRITERS = 12
    READS_A_WRITE = 13
    COPIED_TWICE = 14
    COPY_CHAIN = 15
    TOO_LONG = 16
    TOO_MANY_TOKENS = 17
    STATE_ELSEWHERE = 18
    DRAFTS_IN_PREFILL = 19
    NOT_SCHEDULED = 20
    TOO_MUCH_CONTEXT = 21


NO_ROW = -1

# The launches before a forward pass, in order. Each writes a block at most once.
ZEROING, COPYING, PREPARING = range(3)
PHASES = 3

STAGED_ROW = record(
    serial="i8",  # The other fields are stale unless this is the step's serial.
    admitted_serial="i8",
    computed="i8",
    index="i4",  # Its place in the batch, or -1 if the request sits the step out.
    embedded_to="i4",
    appended="b1",
    has_jumped="b1",  # The step starts it past the tokens that it had.
)
CLAIM = record(  # A request's write, and what the block then holds, as in BLOCK.
    block="u4", row="u4", state_tokens="i4", content="i1", group="i1"
)
CHECK_RESULT = record(
    serial="i8",  # That of the step.
    rows="i8",  # How many of `touched` are in use.
    claims="i8",  # How many of `claims` are in use.
    overwritten="i8",  # How many of `overwritten` are in use.
    origin="i8",  # The worst among the step's prefix hits, once it is committed.
    fault="i8",  # This and the rest say why the step is refused.
    field="i8",
    row="i8",
    value="i8",
    bound="i8",
)


class StagedUpdate(NamedTuple):
    result: Records  # [1] CHECK_RESULT
    rows: Records  # [max_requests] STAGED_ROW
    cells: Records  # [max_requests, groups] CELL
    touched: NDArray[np.uint32]  # [max_requests] the rows that the step changes
    prepared_at: Int64s  # [num_blocks] twice the last serial that zeroed it, plus 1 if copied to
    claims: Records  # [num_blocks] CLAIM, for the blocks that requests write
    overwritten: Int32s  # [num_blocks] the written blocks that have entries in the index
    moves: Int32s  # [PHASES, num_blocks, 5]
    num_moves: Int64s  # [PHASES]


def new_moves(tables: Tables) -> Int32s:
    return np.zeros((PHASES, len(tables.pool), MOVE_FIELDS), MOVE)


def new_staged_update(tables: Tables) -> StagedUpdate:
    num_rows, num_blocks = len(tables.rows), len(tables.pool)
    return StagedUpdate(
        result=np.zeros(1, CHECK_RESULT),
        rows=np.zeros(num_rows, STAGED_ROW),
        cells=np.zeros(tables.cells.shape, CELL),
        touched=np.zeros(num_rows, np.uint32),
        prepared_at=np.zeros(num_blocks, np.int64),
        claims=np.zeros(num_blocks, CLAIM),
        overwritten=np.zeros(num_blocks, np.int32),
        moves=new_moves(tables),
        num_moves=np.zeros(PHASES, np.int64),
    )


@helper
def refuse(result: np.record, fault: Fault, field: Field, row: int, value: int, bound: int) -> bool:
    result.fault, result.field, result.row = fault.value, field.value, row
    result.value, result.bound = value, bound
    return False


@helper
def within(result: np.record, field: Field, row: int, value: int, low: int, high: int) -> bool:
    if value < low:
        return refuse(result, Fault.BELOW, field, row, value, low)
    if value > high:
        return refuse(result, Fault.ABOVE, field, row, value, high)
    return True


@helper
def touch(tables: Tables, staged: StagedUpdate, row: int, field: Field, must_be_live: bool) -> bool:
    """Brings a row into the staged update, unless it is there already."""
    result = staged.result[0]
    if not 0 <= row < len(tables.rows):
        return refuse(result, Fault.NO_SUCH_ROW, field, NO_ROW, row, len(tables.rows))
    own = staged.rows[row]
    if own.serial != result.serial:
        own.serial, own.index, own.embedded_to, own.appended = result.serial, -1, 0, False
        own.has_jumped = False
        own.admitted_serial, own.computed = (
            tables.rows[row].admitted_serial,
            tables.rows[row].computed,
        )
        for group in range(len(tables.groups)):
            copy_cell(staged.cells[row, group], tables.cells[row, group])
        staged.touched[np.uint32(result.rows)] = row
        result.rows += 1
    if must_be_live and own.admitted_serial == 0:
        return refuse(result, Fault.FREE_ROW, field, NO_ROW, row, 0)
    return True


@helper
def block_at(
    block_ids: Int32s,
    appended: Int32s,
    group: np.record,
    row: int,
    cell: np.record,
    block_index: int,
) -> int:
    """The block at this index of a row, as the step would leave it."""
    if block_index < cell.kept:
        return block_ids[np.uint64(group.table_start + row * group.width + block_index)]  # type: ignore[no-any-return]
    return appended[cell.fresh + block_index - cell.kept]  # type: ignore[no-any-return]


@helper
def add_move(
    staged: StagedUpdate,
    phase: int,
    segments: int,
    source: int,
    temporal: int,
    target: int,
    shift: int,
) -> None:
    index, moves = staged.num_moves[phase], staged.moves
    staged.num_moves[phase] += 1
    moves[phase, index, SET] = segments
    moves[phase, index, SOURCE] = source
    moves[phase, index, TEMPORAL_SOURCE] = temporal
    moves[phase, index, TARGET] = target
    moves[phase, index, SHIFT] = shift
