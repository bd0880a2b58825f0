"""Where recurrent state moves, before and after a forward pass.

A request's state lies at a column of its row, `accepted - 1` tokens into what the last step wrote:
that many rows into the conv window there, and that many columns on for the temporal state.
A move brings it to a column's start. docs/recurrent-state.md has the contract with the kernels.
"""

from kvkeeper.kernels.batch import Batch
from kvkeeper.kernels.check.blocks import claim, claimant, has_blocks
from kvkeeper.kernels.check.draft import (
    PREPARING,
    Draft,
    Fault,
    add_move,
    block_at,
    refuse,
    within,
)
from kvkeeper.kernels.columns import Columns, Field, column
from kvkeeper.kernels.jit import helper, jit
from kvkeeper.kernels.tables import Int32s, Kind, Tables


@helper
def claim_states(tables: Tables, draft: Draft, step: Columns, batch: Batch) -> bool:
    """Claims the blocks that the forward pass writes, and those that the post-copy may."""
    tally, appended = draft.tally[0], column(step, Field.APPENDED_BLOCKS)
    for index, group in enumerate(tables.groups):
        if group.kind != Kind.ALIGNED and group.kind != Kind.PER_REQUEST:
            continue
        for request in batch.requests[: batch.header[0].num_requests]:
            row, cell = request.row, draft.cells[request.row, index]
            seq_len = request.first + request.tokens
            running = lowest = 0
            if group.kind == Kind.ALIGNED:
                running = (seq_len - 1) // group.block_size
                lowest = (seq_len - request.drafts - 1) // group.block_size
            if not has_blocks(tally, row, cell, running + 1 + tables.max_drafts):
                return False
            for at in range(lowest, running + request.drafts + 1):
                block = block_at(tables.block_ids, appended, group, row, cell, at)
                if not claim(tables, draft, block, row, index):
                    return False
    return True


@helper
def plan_pre_copies(tables: Tables, draft: Draft, step: Columns, batch: Batch) -> bool:
    """Runs after all claims, so that it sees any state that would be read while it is written."""
    tally, header = draft.tally[0], batch.header[0]
    appended, ids = column(step, Field.APPENDED_BLOCKS), tables.block_ids
    for index, group in enumerate(tables.groups):
        if group.kind != Kind.ALIGNED and group.kind != Kind.PER_REQUEST:
            continue
        for i, request in enumerate(batch.requests[: header.num_requests]):
            row, cell = request.row, draft.cells[request.row, index]
            previous, shift, running = cell.state_column, cell.accepted - 1, 0
            if group.kind == Kind.ALIGNED:
                running = (request.first + request.tokens - 1) // group.block_size
            cell.state_column = running
            if previous < 0:
                continue
            source = block_at(ids, appended, group, row, cell, previous)
            temporal = block_at(ids, appended, group, row, cell, previous + shift)
            for block in (source, temporal):
                if block == 0:
                    return refuse(tally, Fault.NULL_READ, Field.APPENDED_BLOCKS, row, previous, 0)
                writer = claimant(tally, tables.pool[block])
                if writer >= 0 and writer != row * len(tables.groups) + index:
                    other = writer // len(tables.groups)
                    fault = Fault.READS_A_WRITE
                    return refuse(tally, fault, Field.APPENDED_BLOCKS, row, block, other)
            # Only decode kernels take an accepted count, so a prefill's state is shifted for it.
            if previous != running or (shift and i >= header.num_decodes):
                target = block_at(ids, appended, group, row, cell, running)
                add_move(draft, PREPARING, 1 + index, source, temporal, target, shift)
                cell.accepted = 1
    return True


@jit
def settle(tables: Tables, draft: Draft, batch: Batch, accepted: Int32s) -> bool:
    """Applies a worker's accepted counts, and plans the post-copies as the PREPARING phase.

    No step is checked while one with drafts runs, so the rows are still this batch's.
    """
    tally, requests = draft.tally[0], batch.requests[: batch.header[0].num_requests]
    for i, request in enumerate(requests):
        if not within(tally, Field.NUM_DRAFTS, request.row, accepted[i], 1, 1 + request.drafts):
            return False
    draft.num_moves[PREPARING] = 0
    for i, request in enumerate(requests):
        if request.drafts == 0:
            continue
        certain = request.first + request.tokens - request.drafts
        computed = certain + accepted[i] - 1
        tables.rows[request.row].computed = computed
        for index, group in enumerate(tables.groups):
            cell = tables.cells[request.row, index]
            cell.accepted = accepted[i]
            if group.kind != Kind.ALIGNED:
                continue
            boundary = computed // group.block_size * group.block_size
            if boundary < certain:
                continue
            row = tables.block_ids[group.table_start + request.row * group.width :]
            running, full = cell.state_column, boundary // group.block_size - 1
            shift = boundary - certain
            source, temporal = row[running], row[running + shift]
            add_move(draft, PREPARING, 1 + index, source, temporal, row[full], shift)
            tables.pool[row[full]].state_tokens = boundary
            if full == running:
                cell.accepted = 1
    return True
