"""Undoes an epoch's failed steps, and works out how much of each request is still sound."""

import logging
from collections.abc import Sequence

import numpy as np

from kvkeeper.kernels.tables import CURRENT, Int32s, Kind, past_blocks
from kvkeeper.server.session.block_tables import BlockTables
from kvkeeper.server.session.pipeline import Pipeline
from kvkeeper.server.session.step import PendingStep
from kvkeeper.server.store.block_store import BlockStore
from kvkeeper.server.store.index import PrefixIndex
from kvkeeper.v1.codec.steps import Field

logger = logging.getLogger(__name__)

_NAMED_WRITES = Field.ZEROED_BLOCKS, Field.COPY_TARGETS, Field.WRITTEN_BLOCKS


def roll_back(store: BlockStore, block_tables: BlockTables, pipeline: Pipeline) -> dict[str, int]:
    """Clears the rows, and forgets what the unanswered steps were to leave in their blocks.

    Returns the requests that were live, each with the tokens that it can be admitted again with.
    """
    safe, first_serial = {}, pipeline.done_serial + 1
    if not pipeline.failure:
        try:
            safe = safe_tokens(store.index, block_tables, pipeline.validated(), first_serial)
        except Exception:  # The epoch must end all the same.
            logger.exception("could not work out the safe tokens")
    block_tables.clear()
    store.forget_writes(first_serial)
    return safe


def safe_tokens(
    index: PrefixIndex, block_tables: BlockTables, failed: Sequence[PendingStep], first_serial: int
) -> dict[str, int]:
    """Attention keeps what came before the failed steps. A recurrent state that one of them may
    have written goes back to its last cached boundary.
    """
    tables, ids = block_tables.tables, block_tables.requests.ids
    safe = tables.rows["computed"].copy()
    touched, spoiled = np.zeros(len(safe), bool), np.zeros(len(tables.pool), bool)
    for step in failed:
        batch = block_tables.batches[step.buffer_index]
        requests = batch.requests[: batch.header["num_requests"][0]]
        rows = requests["row"]
        safe[rows] = np.minimum(safe[rows], requests["first"])
        touched[rows] = True
        for field in _NAMED_WRITES if len(tables.groups) else ():  # Otherwise they were ignored.
            spoiled[step.values(field)] = True
    # A prefix hit may be on blocks that only a failed step was to fill.
    safe[tables.rows["admitted_serial"] >= first_serial] = 0
    safe[tables.rows["origin"] != CURRENT] = 0

    state_groups = np.flatnonzero(tables.groups["kind"] != Kind.ATTENTION).tolist()
    for row in ids if state_groups else ():
        if touched[row] or not all(_is_at_rest(block_tables, row, g) for g in state_groups):
            cached = set.intersection(
                *(_boundaries(index, block_tables, row, g) for g in state_groups)
            )
            safe[row] = max((tokens for tokens in cached if tokens <= safe[row]), default=0)
    for row in ids if spoiled.any() else ():
        groups = range(len(tables.groups))
        if any(spoiled[_needed(block_tables, row, group, safe[row])].any() for group in groups):
            safe[row] = 0
    return {id_: int(safe[row]) for row, id_ in ids.items()}


def _needed(block_tables: BlockTables, row: int, group: int, tokens: int) -> Int32s:
    start, stop = past_blocks(block_tables.tables.groups[group], tokens)
    return block_tables.row_blocks(row, group)[start:stop]


def _is_at_rest(block_tables: BlockTables, row: int, group: int) -> bool:
    """Whether the running state is where admitting the request again would look for it."""
    tables = block_tables.tables
    spec, cell = tables.groups[group], tables.cells[row, group]
    if spec["kind"] == Kind.EXTERNAL or cell["accepted"] != 1:
        return False
    expected = (tables.rows["computed"][row] - 1) // spec["block_size"]
    return bool(spec["kind"] == Kind.PER_REQUEST or cell["state_index"] == expected)


def _boundaries(index: PrefixIndex, block_tables: BlockTables, row: int, group: int) -> set[int]:
    """The token counts whose state the index has in this row's own blocks."""
    tables, blocks = block_tables.tables, block_tables.row_blocks(row, group)
    if tables.groups["kind"][group] == Kind.PER_REQUEST:
        return set()
    tokens = np.arange(1, len(blocks) + 1) * tables.groups["block_size"][group]
    held = tables.pool[blocks]
    # A row still lists blocks that have gone to other requests.
    is_own = held["written_at"] <= tables.rows["admitted_serial"][row]
    is_own |= held["claimed_by"] == row * len(tables.groups) + group
    return set(tokens[is_own & (index.newest_tokens(group, blocks) == tokens)].tolist())
