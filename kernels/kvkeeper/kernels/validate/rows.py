"""The part of a step that changes rows: releases, admissions and appended blocks."""

from kvkeeper.config.limits import HASH_BYTES
from kvkeeper.kernels.compiler.jit import helper
from kvkeeper.kernels.parsed_step import size, values_of
from kvkeeper.kernels.tables import Kind, Tables
from kvkeeper.kernels.validate.staged import NO_ROW, Fault, StagedUpdate, refuse, touch, within
from kvkeeper.v1.codec.steps import Field, ParsedStep

# (field, the field that it runs parallel to, whether it may be empty instead)
_PARALLEL = tuple(
    (field.value, leader.value, int(optional))
    for field, leader, optional in (
        (Field.ADMITTED_IDS, Field.ADMITTED_ROWS, False),
        (Field.ADMITTED_POSITIONS, Field.ADMITTED_ROWS, True),
        (Field.NUM_TOKENS, Field.ROWS, True),
        (Field.NUM_DRAFTS, Field.ROWS, True),
        (Field.POSITIONS, Field.ROWS, True),
        (Field.COPY_TARGETS, Field.COPY_SOURCES, False),
        (Field.EMBEDDING_POSITIONS, Field.EMBEDDING_ROWS, False),
        (Field.EMBEDDING_LENGTHS, Field.EMBEDDING_ROWS, False),
        (Field.PUBLISHED_GROUPS, Field.PUBLISHED_BLOCKS, False),
        (Field.PUBLISHED_TOKENS, Field.PUBLISHED_BLOCKS, False),
    )
)


@helper
def check_lengths(tables: Tables, staged: StagedUpdate, step: ParsedStep) -> bool:
    result = staged.result[0]
    for field, leader, optional in _PARALLEL:
        length, expected = step.sizes[field], step.sizes[leader]
        if length != expected and not (optional and length == 0):
            refuse(result, Fault.LENGTH, Field.ROWS, NO_ROW, length, expected)
            result.field = field
            return False
    for name, expected in (
        (Field.APPENDED_COUNTS, size(step, Field.APPENDED_ROWS) * len(tables.groups)),
        (Field.PUBLISHED_HASHES, size(step, Field.PUBLISHED_BLOCKS) * HASH_BYTES),
    ):
        if size(step, name) != expected:
            return refuse(result, Fault.LENGTH, name, NO_ROW, size(step, name), expected)
    return True


@helper
def release_and_admit(tables: Tables, staged: StagedUpdate, step: ParsedStep) -> bool:
    result = staged.result[0]
    for row in values_of(step, Field.RELEASED_ROWS):
        if not touch(tables, staged, row, Field.RELEASED_ROWS, True):
            return False
        staged.rows[row].admitted_serial = 0

    positions = values_of(step, Field.ADMITTED_POSITIONS)
    for i, row in enumerate(values_of(step, Field.ADMITTED_ROWS)):
        if not touch(tables, staged, row, Field.ADMITTED_ROWS, False):
            return False
        own = staged.rows[row]
        if own.admitted_serial == result.serial:
            return refuse(result, Fault.REPEATED, Field.ADMITTED_ROWS, row, 0, 0)
        computed = positions[i] if len(positions) else 0
        if not within(result, Field.ADMITTED_POSITIONS, row, computed, 0, tables.max_model_len):
            return False
        own.admitted_serial, own.computed = result.serial, computed
        for index, group in enumerate(tables.groups):
            cell = staged.cells[row, index]
            cell.length = cell.kept = cell.state_block = 0
            cell.accepted = 1
            cell.state_index = (computed - 1) // group.block_size
            if group.kind == Kind.PER_REQUEST:
                cell.state_index = min(cell.state_index, 0)
    return True


@helper
def append_blocks(tables: Tables, staged: StagedUpdate, step: ParsedStep) -> bool:
    result = staged.result[0]
    counts, blocks = values_of(step, Field.APPENDED_COUNTS), values_of(step, Field.APPENDED_BLOCKS)
    total = 0
    for count in counts:
        total += max(count, 0)
    if total != len(blocks):
        return refuse(result, Fault.LENGTH, Field.APPENDED_BLOCKS, NO_ROW, len(blocks), total)

    fresh = 0
    for i, row in enumerate(values_of(step, Field.APPENDED_ROWS)):
        if not touch(tables, staged, row, Field.APPENDED_ROWS, True):
            return False
        if staged.rows[row].appended:
            return refuse(result, Fault.REPEATED, Field.APPENDED_ROWS, row, 0, 0)
        staged.rows[row].appended = True
        for index, group in enumerate(tables.groups):
            cell, count = staged.cells[row, index], counts[i * len(tables.groups) + index]
            if count < 0:
                return refuse(result, Fault.BELOW, Field.APPENDED_COUNTS, row, count, 0)
            length = cell.length + count
            if length > group.width:
                return refuse(
                    result, Fault.ROW_FULL, Field.APPENDED_COUNTS, row, length, group.width
                )
            for block in blocks[fresh : fresh + count]:
                if not 0 <= block < len(tables.pool):
                    bound = len(tables.pool)
                    return refuse(
                        result, Fault.NO_SUCH_BLOCK, Field.APPENDED_BLOCKS, row, block, bound
                    )
            cell.length, cell.fresh = length, fresh
            fresh += count
    return True
