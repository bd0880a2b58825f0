"""Runs every check of a step, then commits it."""

from kvkeeper.kernels.batch import Batch
from kvkeeper.kernels.compiler.jit import helper, jit
from kvkeeper.kernels.parsed_step import Field, ParsedStep, values_of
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


@jit
def check(tables: Tables, staged: StagedUpdate, step: ParsedStep, batch: Batch) -> bool:
    """Fills the draft and the batch. On False, the draft's tally says why the step is refused."""
    result = staged.result[0]
    result.serial += 1
    result.rows = result.claims = result.origin = 0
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
def _commit_blocks(tables: Tables, staged: StagedUpdate, step: ParsedStep, batch: Batch) -> None:
    """Records what each written block will hold. That also cancels its index entries."""
    serial, pool = staged.result[0].serial, tables.pool
    for block in values_of(step, Field.ZEROED_BLOCKS):
        entry = pool[block]
        entry.written_at, entry.content, entry.state_tokens = serial, ZEROS, 0
        entry.claimed_by, entry.origin = NOBODY, CURRENT
    sources = values_of(step, Field.COPY_SOURCES)
    for i, block in enumerate(values_of(step, Field.COPY_TARGETS)):
        entry, source = pool[block], pool[sources[i]]
        entry.written_at, entry.content = serial, source.content
        entry.claimed_by, entry.state_tokens = NOBODY, source.state_tokens
        entry.group, entry.origin = source.group, source.origin
    for block in values_of(step, Field.WRITTEN_BLOCKS):
        entry = pool[block]
        entry.written_at, entry.content, entry.state_tokens = serial, FOREIGN, UNKNOWN_TOKENS
        entry.claimed_by, entry.origin = NOBODY, CURRENT
    if staged.result[0].has_dropped:
        trace_origins(tables, staged, step, batch)
    for claim in staged.claims[: staged.result[0].claims]:
        entry = pool[claim.block]
        # The worker may put more in a block that it has declared than its requests do.
        if entry.written_at != serial or entry.state_tokens != UNKNOWN_TOKENS:
            entry.state_tokens = claim.state_tokens
        entry.written_at, entry.content = serial, claim.content
        entry.claimed_by = claimant(staged.result[0], entry)
        entry.group, entry.origin = claim.group, tables.rows[claim.row].origin


@jit
def commit(tables: Tables, staged: StagedUpdate, step: ParsedStep, batch: Batch) -> int:
    """Applies the step that `check` has just passed. Counts its moves."""
    _commit_rows(tables, staged, step, batch)
    if len(tables.groups):
        _commit_blocks(tables, staged, step, batch)
    return staged.num_moves.sum()  # type: ignore[no-any-return]
