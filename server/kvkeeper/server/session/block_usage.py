"""Which blocks are live, cached or free: the picture that operators see."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvkeeper.kernels.compiler.jit import entry, jit
from kvkeeper.kernels.hash_table import NO_ENTRY
from kvkeeper.kernels.tables import Tables, past_blocks
from kvkeeper.v1.cache_pb2 import BLOCK_USE_CACHED, BLOCK_USE_LIVE

MOST_RUNS = 1024
"""The picture divides the blocks into at most this many equal runs."""


class Usage(NamedTuple):
    in_use: int
    indexed: int
    picture: bytes


@jit
def _count(tables: Tables, uses: NDArray[np.uint8], counts: NDArray[np.int64]) -> int:
    """Counts each run's blocks by their use. Returns how many blocks have an entry."""
    for row, own in enumerate(tables.rows):
        for index, group in enumerate(tables.groups if own.admitted_serial else tables.groups[:0]):
            first, _ = past_blocks(group, own.computed)
            start = group.table_start + row * group.width
            for block in tables.block_ids[start + first : start + tables.cells[row, index].length]:
                uses[block] = BLOCK_USE_LIVE
    indexed = 0
    for block in range(1, len(uses)):
        if tables.pool[block].newest_entry != NO_ENTRY:
            indexed += 1
            uses[block] = max(uses[block], BLOCK_USE_CACHED)
        counts[(block - 1) * len(counts) // (len(uses) - 1), uses[block]] += 1
    return indexed


class BlockUsage:
    """It takes neither the store's lock nor the GIL. A count may mix two steps, but stalls none."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._count = entry(_count, tables, *self._blank())

    def _blank(self) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        num_blocks = len(self._tables.pool)
        num_runs = min(num_blocks - 1, MOST_RUNS)
        return np.zeros(num_blocks, np.uint8), np.zeros((num_runs, 3), np.int64)

    def count(self) -> Usage:
        uses, counts = self._blank()
        indexed = self._count(self._tables, uses, counts)
        picture = counts.argmax(1).astype(np.uint8).tobytes()
        return Usage(int(counts[:, BLOCK_USE_LIVE].sum()), indexed, picture)
