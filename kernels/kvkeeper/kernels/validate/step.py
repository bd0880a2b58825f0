"""Validates a step against a staged update, and commits that update if all of it is sound."""

import numpy as np

from kvkeeper.kernels.batch import Batch
from kvkeeper.kernels.compiler.jit import helper, jit
from kvkeeper.kernels.parsed_step import values_of
from kvkeeper.kernels.tables import (
    CURRENT,
    FOREIGN,
    NOBODY,
    UNKNOWN_TOKENS,
    ZEROS,
    Tables,
    copy_cell,
)
from kvkeeper.kernels.validate.blocks import (
    check_named_blocks,
    claim_attention,
    claimant,
    prefetch_blocks,
)
from kvkeeper.kernels.validate.origins import trace_origins
from kvkeeper.kernels.validate.rows import append_blocks, check_lengths, release_and_admit
from kvkeeper.kernels.validate.schedule import place_embeddings, schedule, shape_batch
from kvkeeper.kernels.validate.staged import StagedUpdate
from kvkeeper.kernels.validate.states import check_pre_copies, claim_states
from kvkeeper.v1.codec.steps import Field, ParsedStep


@jit
def validate(
    tables: Tables, staged: StagedUpdate, step: ParsedStep, batch: Batch, serial: int
) -> bool:
    """Fills the staged update and the batch. On False, the update's result has the fault."""
    result = staged.result[0]
    result.serial = serial
    result.rows = result.claims = result.overwritten = result.origin = 0
    staged.num_moves[:] = 0
    if not (
        check_lengths(tables, staged, step)
        and release_and_admit(tables, staged, step)
        and append_blocks(tables, staged, step)
        and schedule(tables, staged, step, batch)
    ):
        return False
    prefetch_blocks(tables, staged, step, batch)
    return (
        shape_batch(tables, staged, step, batch)
        and place_embeddings(tables, staged, step, batch)
        and check_named_blocks(tables, staged, step)
        and claim_attention(tables, staged, step, batch)
        and claim_states(tables, staged, step, batch)
        and check_pre_copies(tables, staged)
    )


@helper
def _commit_rows(tables: Tables, staged: StagedUpdate, step: ParsedStep, batch: Batch) -> None:
    for row in values_of(step, Field.ADMITTED_ROWS):
        tables.rows[row].origin = CURRENT
    appended = values_of(step, Field.APPENDED_BLOCKS)
    for row in staged.touched[: staged.result[0].rows]:
        own = staged.rows[row]
        place = own.index
        tables.rows[row].admitted_serial, tables.rows[row].computed = (
            own.admitted_serial,
            own.computed,
        )
        for index, group in enumerate(tables.groups):
            cell = staged.cells[row, index]
            if cell.length > cell.kept:
                count = cell.length - cell.kept
                end = group.table_start + row * group.width + cell.kept
                for i in range(count):
                    tables.block_ids[end + i] = appended[cell.fresh + i]
            copy_cell(tables.cells[row, index], cell)
            tables.cells[row, index].kept = cell.length
            if place >= 0:
                copy_cell(batch.cells[place, index], cell)
                tables.cells[row, index].accepted = 1


@helper
def _mark_written(staged: StagedUpdate, held: np.record, block: int, content: int) -> None:
    result = staged.result[0]
    if held.newest_entry and held.written_at != result.serial:
        staged.overwritten[result.overwritten] = block
        result.overwritten += 1
    held.written_at, held.content = result.serial, content


@helper
def _commit_blocks(
    tables: Tables, staged: StagedUpdate, step: ParsedStep, batch: Batch, has_dropped: bool
) -> None:
    """Records what each written block will hold."""
    result, pool = staged.result[0], tables.pool
    for block in values_of(step, Field.ZEROED_BLOCKS):
        held = pool[block]
        _mark_written(staged, held, block, ZEROS)
        held.claimed_by, held.state_tokens, held.origin = NOBODY, 0, CURRENT
    sources = values_of(step, Field.COPY_SOURCES)
    for i, block in enumerate(values_of(step, Field.COPY_TARGETS)):
        held, source = pool[block], pool[sources[i]]
        _mark_written(staged, held, block, source.content)
        held.claimed_by, held.state_tokens = NOBODY, source.state_tokens
        held.group, held.origin = source.group, source.origin
    for block in values_of(step, Field.WRITTEN_BLOCKS):
        held = pool[block]
        _mark_written(staged, held, block, FOREIGN)
        held.claimed_by, held.state_tokens, held.origin = NOBODY, UNKNOWN_TOKENS, CURRENT
    if has_dropped:
        trace_origins(tables, staged, step, batch)
    for claim in staged.claims[: result.claims]:
        held = pool[claim.block]
        # The worker may put more in a block that it has declared than its requests do.
        if held.written_at != result.serial or held.state_tokens != UNKNOWN_TOKENS:
            held.state_tokens = claim.state_tokens
        _mark_written(staged, held, claim.block, claim.content)
        held.claimed_by = claimant(result, held)
        held.group, held.origin = claim.group, tables.rows[claim.row].origin


@jit
def commit(
    tables: Tables, staged: StagedUpdate, step: ParsedStep, batch: Batch, has_dropped: bool
) -> tuple[int, int]:
    """Applies the step that `validate` has just passed.

    `has_dropped` says whether the index has ever been dropped. Returns the number of moves, and of
    the blocks in `staged.overwritten`, whose entries the caller must remove from the index.
    """
    _commit_rows(tables, staged, step, batch)
    if len(tables.groups):
        _commit_blocks(tables, staged, step, batch, has_dropped)
    return staged.num_moves.sum(), staged.result[0].overwritten
