"""Runs every check of a step, then commits it."""

from kvkeeper.kernels.batch import Batch
from kvkeeper.kernels.check.blocks import check_named_blocks, claim_attention, claimant
from kvkeeper.kernels.check.draft import Draft
from kvkeeper.kernels.check.rows import append_blocks, check_lengths, release_and_admit
from kvkeeper.kernels.check.schedule import place_embeddings, schedule, shape_batch
from kvkeeper.kernels.check.states import claim_states, plan_pre_copies
from kvkeeper.kernels.columns import Columns, Field, column
from kvkeeper.kernels.jit import helper, jit
from kvkeeper.kernels.spans import APPEND, Spans, add_lookup
from kvkeeper.kernels.tables import FOREIGN, UNKNOWN_TOKENS, ZEROS, Kind, Tables


@jit
def check(tables: Tables, draft: Draft, step: Columns, batch: Batch) -> bool:
    """Fills the draft and the batch. On False, the draft's tally says why the step is refused."""
    tally = draft.tally[0]
    tally.serial += 1
    tally.rows = tally.claims = 0
    draft.num_moves[:] = 0
    return (
        check_lengths(tables, draft, step)
        and release_and_admit(tables, draft, step)
        and append_blocks(tables, draft, step)
        and schedule(tables, draft, step, batch)
        and shape_batch(tables, draft, step, batch)
        and place_embeddings(tables, draft, step, batch)
        and check_named_blocks(tables, draft, step)
        and claim_attention(tables, draft, step, batch)
        and claim_states(tables, draft, step, batch)
        and plan_pre_copies(tables, draft, step, batch)
    )


@helper
def _commit_rows(tables: Tables, draft: Draft, step: Columns, batch: Batch, spans: Spans) -> None:
    appended = column(step, Field.APPENDED_BLOCKS)
    for row in draft.touched[: draft.tally[0].rows]:
        own = draft.rows[row]
        tables.rows[row].tenant, tables.rows[row].computed = own.tenant, own.computed
        for index, group in enumerate(tables.groups):
            cell = draft.cells[row, index]
            count = cell.length - cell.kept
            end = group.table_start + row * group.width + cell.kept
            for i in range(count):
                tables.block_ids[end + i] = appended[cell.fresh + i]
            add_lookup(spans, APPEND, 0, count, 0, index, row, cell, 0, 0)
            if own.index >= 0:
                batch.cells[own.index, index] = cell
                cell.accepted = 1
            tables.cells[row, index] = cell


@helper
def _commit_blocks(tables: Tables, draft: Draft, step: Columns, batch: Batch) -> None:
    """Records what each written block will hold. That also cancels its index entries."""
    serial, pool = draft.tally[0].serial, tables.pool
    for block in column(step, Field.ZEROED_BLOCKS):
        entry = pool[block]
        entry.written_at, entry.content, entry.state_tokens = serial, ZEROS, 0
    sources = column(step, Field.COPY_SOURCES)
    for i, block in enumerate(column(step, Field.COPY_TARGETS)):
        entry, source = pool[block], pool[sources[i]]
        entry.written_at, entry.content = serial, source.content
        entry.state_tokens = source.state_tokens
    for block in column(step, Field.WRITTEN_BLOCKS):
        entry = pool[block]
        entry.written_at, entry.content, entry.state_tokens = serial, FOREIGN, UNKNOWN_TOKENS
    for block in draft.claims[: draft.tally[0].claims]:
        entry = pool[block]
        entry.written_at, entry.state_tokens = serial, 0
        entry.claimed_by = claimant(draft.tally[0], entry)
        entry.content = tables.groups[entry.claimed_by % len(tables.groups)].content
    for index, group in enumerate(tables.groups):
        if group.kind == Kind.ALIGNED or group.kind == Kind.PER_REQUEST:
            for i, request in enumerate(batch.requests[: batch.header[0].num_requests]):
                if request.drafts == 0:
                    at = request.row * group.width + batch.cells[i, index].state_column
                    block = tables.block_ids[group.table_start + at]
                    pool[block].state_tokens = request.first + request.tokens


@jit
def commit(tables: Tables, draft: Draft, step: Columns, batch: Batch, spans: Spans) -> None:
    """Applies the step that `check` has just passed, and starts its spans."""
    spans.used[0] = 0
    _commit_rows(tables, draft, step, batch, spans)
    if len(tables.groups):
        _commit_blocks(tables, draft, step, batch)
