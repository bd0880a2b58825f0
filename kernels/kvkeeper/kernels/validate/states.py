"""Where recurrent state moves, before and after a forward pass.

A request's state lies in a block of its row, `accepted - 1` tokens into what the last step wrote:
that many rows into the conv window there, and that many blocks on for the temporal state.
A move brings it to a block's start. docs/recurrent-state.md has the contract with the kernels.
"""

from kvkeeper.kernels.batch import Batch
from kvkeeper.kernels.compiler.jit import helper, jit, quotient
from kvkeeper.kernels.moves import SOURCE, TARGET, TEMPORAL_SOURCE
from kvkeeper.kernels.parsed_step import values_of
from kvkeeper.kernels.tables import Int32s, Kind, Tables
from kvkeeper.kernels.validate.blocks import claim, claimant, has_blocks, tokens_held
from kvkeeper.kernels.validate.staged import (
    PREPARING,
    Fault,
    StagedUpdate,
    add_move,
    block_at,
    refuse,
    within,
)
from kvkeeper.v1.codec.steps import Field, ParsedStep


@helper
def claim_states(tables: Tables, staged: StagedUpdate, step: ParsedStep, batch: Batch) -> bool:
    """Claims the blocks that the forward pass writes and those that the post-copy may, and plans
    the pre-copies.
    """
    result, header = staged.result[0], batch.header[0]
    appended, ids = values_of(step, Field.APPENDED_BLOCKS), tables.block_ids
    for index, group in enumerate(tables.groups):
        if group.kind != Kind.ALIGNED and group.kind != Kind.PER_REQUEST:
            continue
        is_aligned, block_size = group.kind == Kind.ALIGNED, group.block_size
        for i in range(header.num_requests):
            request = batch.requests[i]
            row, drafts, seq_len = request.row, request.drafts, request.first + request.tokens
            cell = staged.cells[row, index]
            running = quotient(seq_len - 1, block_size) if is_aligned else 0
            if not has_blocks(result, row, cell, running + 1 + tables.max_drafts):
                return False
            previous, shift, target = cell.state_index, cell.accepted - 1, cell.state_block
            if previous != running or target == 0:
                target = block_at(ids, appended, group, row, cell, running)
            cell.state_index, cell.state_block = running, target
            if not claim(tables, staged, target, row, index, 0 if drafts else seq_len):
                return False
            if drafts:
                lowest = quotient(seq_len - drafts - 1, block_size) if is_aligned else 0
                for at in range(lowest, running + drafts + 1):
                    block = block_at(ids, appended, group, row, cell, at)
                    if at != running and not claim(tables, staged, block, row, index, 0):
                        return False

            # Only decode kernels take an accepted count, so a prefill's state is shifted for it.
            if previous >= 0 and (previous != running or (shift and i >= header.num_decodes)):
                source = block_at(ids, appended, group, row, cell, previous)
                temporal = block_at(ids, appended, group, row, cell, previous + shift)
                if source == 0:
                    return refuse(result, Fault.NULL_READ, Field.APPENDED_BLOCKS, row, previous, 0)
                add_move(staged, PREPARING, 1 + index, source, temporal, target, shift)
                cell.accepted = 1
    return True


@helper
def check_pre_copies(tables: Tables, staged: StagedUpdate) -> bool:
    """Runs after all claims: no state may be read from a block that another request writes."""
    result, moves = staged.result[0], staged.moves
    for i in range(staged.num_moves[PREPARING]):
        owner = claimant(result, tables.pool[moves[PREPARING, i, TARGET]])
        for block in (moves[PREPARING, i, SOURCE], moves[PREPARING, i, TEMPORAL_SOURCE]):
            writer = claimant(result, tables.pool[max(block, 0)])  # Zeroing has no source.
            if writer >= 0 and writer != owner:
                row, other = owner // len(tables.groups), writer // len(tables.groups)
                return refuse(result, Fault.READS_A_WRITE, Field.APPENDED_BLOCKS, row, block, other)
    return True


@jit
def apply_accepted(
    tables: Tables, staged: StagedUpdate, batch: Batch, accepted: memoryview, reordered: Int32s
) -> bool:
    """Applies a worker's accepted counts, and plans the post-copies as the PREPARING phase.

    `reordered` gets the counts in the step's own order.
    No step is validated while one with drafts runs, so the rows are still this batch's.
    """
    result, requests = staged.result[0], batch.requests[: batch.header[0].num_requests]
    for i, request in enumerate(requests):
        if not within(result, Field.NUM_DRAFTS, request.row, accepted[i], 1, 1 + request.drafts):
            return False
    staged.num_moves[PREPARING] = 0
    for i, request in enumerate(requests):
        reordered[request.source] = accepted[i]
        if request.drafts == 0:
            continue
        certain = request.first + request.tokens - request.drafts
        computed = certain + accepted[i] - 1
        tables.rows[request.row].computed = computed
        for index, group in enumerate(tables.groups):
            cell = tables.cells[request.row, index]
            cell.accepted = accepted[i]
            row = tables.block_ids[group.table_start + request.row * group.width :]
            if group.kind == Kind.ATTENTION and computed > certain:
                first, last = (
                    quotient(certain, group.tokens_per_block),
                    quotient(computed - 1, group.tokens_per_block),
                )
                for at in range(first, last + 1):
                    tables.pool[row[at]].state_tokens = tokens_held(group, at, computed)
            if group.kind != Kind.ALIGNED:
                continue
            boundary = computed // group.block_size * group.block_size
            if boundary < certain:
                continue
            running, full = cell.state_index, boundary // group.block_size - 1
            shift = boundary - certain
            source, temporal = row[running], row[running + shift]
            add_move(staged, PREPARING, 1 + index, source, temporal, row[full], shift)
            tables.pool[row[full]].state_tokens = boundary
            if full == running:
                cell.accepted = 1
    return True
