"""Which blocks are live, cached or free: the picture that operators see."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvkeeper.kernels.backends.paged import first_visible_page
from kvkeeper.kernels.compiler.jit import entry, jit
from kvkeeper.kernels.tables import Kind, Records, Tables
from kvkeeper.v1.cache_pb2 import BLOCK_USE_CACHED, BLOCK_USE_LIVE

MOST_RUNS = 1024


class Occupancy(NamedTuple):
    in_use: int
    indexed: int
    picture: bytes


@jit
def _survey(
    tables: Tables, entries: Records, uses: NDArray[np.uint8], counts: NDArray[np.int64]
) -> int:
    """Counts each run's blocks by their use. Returns the blocks with an entry."""
    for row, own in enumerate(tables.rows):
        for index, group in enumerate(tables.groups if own.admitted_serial else tables.groups[:0]):
            cell, first = tables.cells[row, index], 0
            if group.kind == Kind.ATTENTION:
                first = first_visible_page(group, own.computed) // group.split
            elif group.kind != Kind.PER_REQUEST:
                first = max(own.computed - 1, 0) // group.block_size
            start = group.table_start + row * group.width
            for block in tables.block_ids[start + first : start + cell.length]:
                uses[block] = BLOCK_USE_LIVE
    indexed = 0
    for block in range(1, len(uses)):
        if entries[block].serial >= max(tables.pool[block].written_at, 1):
            indexed += 1
            uses[block] = max(uses[block], BLOCK_USE_CACHED)
        counts[(block - 1) * len(counts) // (len(uses) - 1), uses[block]] += 1
    return indexed


class Surveyor:
    """Takes neither the cache's lock nor the GIL, so a survey may mix two steps but stalls none."""

    def __init__(self, tables: Tables, entries: Records) -> None:
        self._tables, self._entries = tables, entries
        self._survey = entry(_survey, tables, entries, *self._blank())

    def _blank(self) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        num_blocks = len(self._entries)
        return np.zeros(num_blocks, np.uint8), np.zeros(
            (min(num_blocks - 1, MOST_RUNS), 3), np.int64
        )

    def survey(self) -> Occupancy:
        uses, counts = self._blank()
        indexed = self._survey(self._tables, self._entries, uses, counts)
        picture = counts.argmax(1).astype(np.uint8).tobytes()
        return Occupancy(int(counts[:, BLOCK_USE_LIVE].sum()), indexed, picture)
