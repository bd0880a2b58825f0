"""Follows outdated bytes through a step: from blocks to the requests that read them, and on to the
blocks that those requests write. It runs only in a cache whose index has ever been dropped.
"""

from kvkeeper.kernels.batch import Batch
from kvkeeper.kernels.compiler.jit import helper
from kvkeeper.kernels.parsed_step import values_of
from kvkeeper.kernels.tables import CURRENT, UNKNOWN_TOKENS, Tables, past_blocks
from kvkeeper.kernels.validate.blocks import claimant
from kvkeeper.kernels.validate.staged import StagedUpdate
from kvkeeper.v1.codec.steps import Field, ParsedStep


@helper
def trace_origins(tables: Tables, staged: StagedUpdate, step: ParsedStep, batch: Batch) -> None:
    """Runs once the step's rows, copies and declared writes are committed."""
    result = staged.result[0]
    copies_old_bytes = False
    for block in values_of(step, Field.COPY_TARGETS):
        copies_old_bytes |= tables.pool[block].origin != CURRENT
    # A hit may be on a block that another request fills in this very step, so go round again.
    has_changed = True
    while has_changed:
        has_changed = False
        for i in range(len(tables.rows) if copies_old_bytes else result.rows):
            row = i if copies_old_bytes else int(staged.touched[i])
            reader = tables.rows[row]
            if reader.admitted_serial:
                origin = _origin_of_past(tables, staged, batch, row, copies_old_bytes)
                has_changed |= origin > reader.origin
                reader.origin = max(reader.origin, origin)
                result.origin = max(result.origin, reader.origin)
    for request in batch.requests[: batch.header[0].num_requests]:
        if tables.rows[request.row].origin != CURRENT:
            _mark_declared_writes(tables, result.serial, request.row, request.first)


@helper
def _origin_of_past(
    tables: Tables, staged: StagedUpdate, batch: Batch, row: int, whole: bool
) -> int:
    """The worst of the blocks that a request reads its past from.

    Unless `whole`, it skips those that the request has been reading all along.
    """
    result, own, past = staged.result[0], staged.rows[row], tables.rows[row].computed
    if own.serial == result.serial:
        whole |= own.has_jumped
        past = batch.requests[own.index].first if own.index >= 0 else past
    worst = CURRENT
    for index, group in enumerate(tables.groups):
        start, stop = past_blocks(group, past)
        start = start if whole else max(start, staged.cells[row, index].kept)
        for at in range(start, min(stop, tables.cells[row, index].length)):
            held = tables.pool[tables.block_ids[group.table_start + row * group.width + at]]
            writer = claimant(result, held) // len(tables.groups)
            is_anothers = writer >= 0 and writer != row
            worst = max(worst, tables.rows[writer].origin if is_anothers else held.origin)
    return worst


@helper
def _mark_declared_writes(tables: Tables, serial: int, row: int, first: int) -> None:
    """What the worker writes in a request's blocks, from its first token on, is that request's."""
    for index, group in enumerate(tables.groups):
        for at in range(first // group.tokens_per_block, tables.cells[row, index].length):
            held = tables.pool[tables.block_ids[group.table_start + row * group.width + at]]
            if held.written_at == serial and held.state_tokens == UNKNOWN_TOKENS:
                held.origin = tables.rows[row].origin
