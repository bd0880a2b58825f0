"""The blocks that a step names outright, and those that its attention layers write."""

import numpy as np

from kvkeeper.config.limits import MAX_GROUPS, MAX_REQUESTS
from kvkeeper.kernels.batch import Batch
from kvkeeper.kernels.compiler.jit import helper, quotient
from kvkeeper.kernels.cpu.addresses import prefetch
from kvkeeper.kernels.parsed_step import size, values_of
from kvkeeper.kernels.tables import ZEROS, Kind, Tables
from kvkeeper.kernels.validate.staged import (
    COPYING,
    NO_ROW,
    PREPARING,
    ZEROING,
    Fault,
    StagedUpdate,
    add_move,
    block_at,
    refuse,
    within,
)
from kvkeeper.v1.codec.steps import Field, ParsedStep

WHOLE_BLOCK, NO_SOURCE = 0, -1
_CLAIMANTS = MAX_REQUESTS * MAX_GROUPS


@helper
def check_named_blocks(tables: Tables, staged: StagedUpdate, step: ParsedStep) -> bool:
    """Checks the ids, and plans the zeroing and the copies."""
    result, pool, prepared_at = staged.result[0], tables.pool, staged.prepared_at
    for field, low, high in (
        (Field.PUBLISHED_GROUPS, 0, len(tables.groups) - 1),
        (Field.PUBLISHED_TOKENS, 1, tables.max_model_len),
    ):
        for value in values_of(step, field):
            if not within(result, field, NO_ROW, value, low, high):
                return False
    if len(tables.groups) == 0:  # There is no memory, so there is nothing to do to a block.
        return True
    for field in (
        Field.WRITTEN_BLOCKS,
        Field.ZEROED_BLOCKS,
        Field.COPY_SOURCES,
        Field.COPY_TARGETS,
        Field.PUBLISHED_BLOCKS,
    ):
        for block in values_of(step, field):
            if not 0 <= block < len(pool):
                return refuse(result, Fault.NO_SUCH_BLOCK, field, NO_ROW, block, len(pool))
            if block == 0 and field != Field.COPY_SOURCES:
                return refuse(result, Fault.NULL_WRITE, field, NO_ROW, 0, 0)

    zeroed, copied = 2 * result.serial, 2 * result.serial + 1
    for block in values_of(step, Field.ZEROED_BLOCKS):
        if prepared_at[block] != zeroed:
            prepared_at[block] = zeroed
            add_move(staged, ZEROING, WHOLE_BLOCK, NO_SOURCE, NO_SOURCE, block, 0)
    sources = values_of(step, Field.COPY_SOURCES)
    for i, block in enumerate(values_of(step, Field.COPY_TARGETS)):
        if prepared_at[block] == copied:
            return refuse(result, Fault.COPIED_TWICE, Field.COPY_TARGETS, NO_ROW, block, 0)
        prepared_at[block] = copied
        add_move(staged, COPYING, WHOLE_BLOCK, sources[i], sources[i], block, 0)
    for block in sources:
        if prepared_at[block] == copied:
            return refuse(result, Fault.COPY_CHAIN, Field.COPY_SOURCES, NO_ROW, block, 0)
    for group in tables.groups:
        if group.kind == Kind.EXTERNAL:  # An engine that moves its states also zeroes for itself.
            for block in values_of(step, Field.WRITTEN_BLOCKS):
                prepared_at[block] = copied
            break
    return True


@helper
def claimant(result: np.record, held: np.record) -> int:
    """The row * groups + group that writes a block in this step; negative if none does."""
    return held.claim - result.serial * _CLAIMANTS  # type: ignore[no-any-return]


@helper
def claim(
    tables: Tables, staged: StagedUpdate, block: int, row: int, group: int, state_tokens: int
) -> bool:
    """Makes this row and group the step's only writer of a block."""
    result, held = staged.result[0], tables.pool[np.uint32(block)]
    if block == 0:
        return refuse(result, Fault.NULL_WRITE, Field.APPENDED_BLOCKS, row, 0, 0)
    if claimant(result, held) >= 0:
        other = claimant(result, held) // len(tables.groups)
        return refuse(result, Fault.TWO_WRITERS, Field.APPENDED_BLOCKS, row, block, other)
    held.claim = result.serial * _CLAIMANTS + row * len(tables.groups) + group
    own = staged.claims[np.uint32(result.claims)]
    own.block, own.content, own.state_tokens = block, tables.groups[group].content, state_tokens
    own.row, own.group = row, group
    result.claims += 1
    return True


@helper
def tokens_held(group: np.record, block_index: int, computed: int) -> int:
    """The longest prefix that ends in an attention row's block, or 0 if none reaches it."""
    start = block_index * group.tokens_per_block
    return min(computed, start + group.tokens_per_block) if computed > start else 0


@helper
def has_blocks(result: np.record, row: int, cell: np.record, needed: int) -> bool:
    if cell.length < needed:
        return refuse(result, Fault.TOO_FEW_BLOCKS, Field.APPENDED_BLOCKS, row, cell.length, needed)
    return True


@helper
def prefetch_blocks(tables: Tables, staged: StagedUpdate, step: ParsedStep, batch: Batch) -> None:
    """Each request's block is two cache misses away. Taken one by one, they dominate the check."""
    requests = batch.requests[: batch.header[0].num_requests]
    appended = values_of(step, Field.APPENDED_BLOCKS)
    for index, group in enumerate(tables.groups):
        if group.kind != Kind.ATTENTION:
            for request in requests:
                prefetch(tables.pool, staged.cells[request.row, index].state_block)
            continue
        for request in requests:
            at = quotient(request.first, group.tokens_per_block)
            prefetch(tables.block_ids, group.table_start + request.row * group.width + at)
        for request in requests:
            cell, at = (
                staged.cells[request.row, index],
                quotient(request.first, group.tokens_per_block),
            )
            if at < cell.length:
                block = block_at(tables.block_ids, appended, group, request.row, cell, at)
                prefetch(tables.pool, block)


@helper
def claim_attention(tables: Tables, staged: StagedUpdate, step: ParsedStep, batch: Batch) -> bool:
    result, appended = staged.result[0], values_of(step, Field.APPENDED_BLOCKS)
    lookahead = size(step, Field.LOOKAHEAD)
    for index, group in enumerate(tables.groups):
        if group.kind != Kind.ATTENTION:
            continue
        for request in batch.requests[: batch.header[0].num_requests]:
            row, cell = request.row, staged.cells[request.row, index]
            end = min(request.first + request.tokens + lookahead, tables.max_model_len)
            needed = quotient(end - 1, group.tokens_per_block) + 1
            if not has_blocks(result, row, cell, needed):
                return False
            for at in range(quotient(request.first, group.tokens_per_block), needed):
                block = block_at(tables.block_ids, appended, group, row, cell, at)
                held = tokens_held(group, at, request.first + request.tokens - request.drafts)
                if not claim(tables, staged, block, row, index, held):
                    return False
                # Another dtype's bytes may read as NaN, which no mask hides.
                held = tables.pool[np.uint32(block)]
                foreign = held.content != group.content and held.content != ZEROS
                unused = at * group.tokens_per_block >= request.first
                if foreign and unused and staged.prepared_at[block] < 2 * result.serial:
                    add_move(staged, PREPARING, WHOLE_BLOCK, NO_SOURCE, NO_SOURCE, block, 0)
    return True
