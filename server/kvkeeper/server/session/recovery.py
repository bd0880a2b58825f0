"""How much of each request is still sound when steps have failed."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvkeeper.kernels.parsed_step import Field
from kvkeeper.kernels.tables import CURRENT, Int32s, Kind, past_blocks
from kvkeeper.server.session.block_tables import BlockTables
from kvkeeper.server.session.parts import Store
from kvkeeper.server.store.index import PrefixIndex

_NAMED_WRITES = Field.ZEROED_BLOCKS, Field.COPY_TARGETS, Field.WRITTEN_BLOCKS


def safe_tokens(
    store: Store, failed: Sequence[tuple[int, bytes]], first_failed_serial: int
) -> dict[str, int]:
    """Attention keeps what came before the failed steps. A recurrent state that one of them may
    have written goes back to its last cached boundary.

    `failed` has the slot and the message of each step that was accepted and is not done.
    """
    block_tables, index, scanner, tables = (
        store.block_tables,
        store.index,
        store.scanner,
        store.block_tables.tables,
    )
    safe = tables.rows["computed"].copy()
    touched = np.zeros(len(safe), bool)
    spoiled = np.zeros(len(tables.pool), bool)
    for buffer_index, message in failed:
        batch = block_tables.batches[buffer_index]
        requests = batch.requests[: batch.header["num_requests"][0]]
        rows = requests["row"]
        safe[rows] = np.minimum(safe[rows], requests["first"])
        touched[rows] = True
        scanner.scan(message)
        for field in _NAMED_WRITES if len(tables.groups) else ():  # Else they were ignored.
            spoiled[scanner.column(field)] = True
    # A prefix hit may be on blocks that only a failed step was to fill.
    safe[tables.rows["admitted_serial"] >= first_failed_serial] = 0
    safe[tables.rows["origin"] != CURRENT] = 0

    state_groups = np.flatnonzero(tables.groups["kind"] != Kind.ATTENTION).tolist()
    indexed = index.indexed()
    for row in block_tables.request_table.ids if state_groups else ():
        if touched[row] or not all(_is_at_rest(block_tables, row, group) for group in state_groups):
            boundaries = (
                _boundaries(block_tables, index, indexed, row, group) for group in state_groups
            )
            safe[row] = max((b for b in set.intersection(*boundaries) if b <= safe[row]), default=0)
    for row in block_tables.request_table.ids if spoiled.any() else ():
        groups = range(len(tables.groups))
        if any(
            spoiled[_needed_blocks(block_tables, row, group, safe[row])].any() for group in groups
        ):
            safe[row] = 0
    return {id_: int(safe[row]) for row, id_ in block_tables.request_table.ids.items()}


def _needed_blocks(block_tables: BlockTables, row: int, group: int, tokens: int) -> Int32s:
    """Those that a request reads its past from, if it goes on after this many tokens."""
    start, stop = past_blocks(block_tables.tables.groups[group], tokens)
    return block_tables.row_blocks(row, group)[start:stop]


def _is_at_rest(block_tables: BlockTables, row: int, group: int) -> bool:
    """Whether the running state is where admitting the request again would look for it."""
    spec, cell = block_tables.tables.groups[group], block_tables.tables.cells[row, group]
    if spec["kind"] == Kind.EXTERNAL or cell["accepted"] != 1:
        return False
    expected = (block_tables.tables.rows["computed"][row] - 1) // spec["block_size"]
    return bool(spec["kind"] == Kind.PER_REQUEST or cell["state_index"] == expected)


def _boundaries(
    block_tables: BlockTables, index: PrefixIndex, indexed: NDArray[np.bool], row: int, group: int
) -> set[int]:
    """The token counts whose state the index has in this row's own blocks."""
    tables, blocks = block_tables.tables, block_tables.row_blocks(row, group)
    if tables.groups["kind"][group] == Kind.PER_REQUEST:
        return set()
    tokens = np.arange(1, len(blocks) + 1) * tables.groups["block_size"][group]
    entries, pool = index.newest[blocks], tables.pool[blocks]
    # A row still lists blocks that have gone to other requests.
    own = pool["written_at"] <= tables.rows["admitted_serial"][row]
    own |= pool["claimed_by"] == row * len(tables.groups) + group
    cached = indexed[blocks] & own & (entries["group"] == group) & (entries["tokens"] == tokens)
    return set(tokens[cached].tolist())
