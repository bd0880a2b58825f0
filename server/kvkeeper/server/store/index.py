"""The prefix index: which block holds the end of which prefix.

Every entry in it is valid, because a block's entries are removed as soon as a step that writes the
block is validated. Each change gets the next revision, and a bounded log says which block it
changed. So a reader that knows an earlier revision need only look at those blocks again.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvkeeper.config.limits import HASH_BYTES
from kvkeeper.kernels.compiler.jit import entry
from kvkeeper.kernels.hash_table import HASH_WORDS, KEY, NO_ENTRY, new_hash_table
from kvkeeper.kernels.tables import Int32s, Int64s, Records
from kvkeeper.server.store import index_kernels
from kvkeeper.server.store.index_kernels import ENTRY, STATE, Arrays
from kvkeeper.v1.codec.entries import Entries

BYTES_PER_BLOCK = ENTRY.itemsize + KEY.itemsize + 3 * 4
"""With one entry, its share of the buckets, and its place in the log."""

_LEAST_CHANGES = 4096
_GROWTH = 1 << 14
"""Entries to add room for at a time. It is small, since a step waits while the room is zeroed."""


class Pins(NamedTuple):
    """Holds on to entries while the store's lock is released, as a copy or a long read must.

    A pin does not keep the scheduler from reusing a block, because that would cost the engine
    time. It breaks then, and `PrefixIndex.read` tells its holder. It needs no release.
    """

    entries: Int32s
    revisions: Int64s

    def select(self, which: slice | NDArray[np.intp] | NDArray[np.bool]) -> "Pins":
        return Pins(self.entries[which], self.revisions[which])


class PrefixIndex:
    """The caller holds the store's lock."""

    def __init__(self, pool: Records, groups: Records) -> None:
        self._arrays = arrays = Arrays(
            state=np.zeros(1, STATE),
            table=new_hash_table(len(pool)),
            entries=np.zeros(1 + len(pool), ENTRY),
            pool=pool,
            groups=groups,
            log=np.zeros(max(len(pool), _LEAST_CHANGES), np.int32),
            words=np.zeros(HASH_WORDS, np.uint64),
        )
        self._state = arrays.state[0]
        self._cleared_at = 0
        empty, revisions = _new_entries(0), np.zeros(0, np.int64)
        numbers, found = empty.blocks, np.zeros(0, bool)
        self._add = entry(index_kernels.add, arrays, empty, 0, 0)
        self._remove = entry(index_kernels.remove, arrays, numbers)
        self._look_up = entry(index_kernels.look_up, arrays, 0, empty.hashes, numbers)
        self._list = entry(index_kernels.list_entries, arrays, numbers, numbers)
        self._read = entry(index_kernels.read, arrays, numbers, revisions, empty, found)

    @property
    def revision(self) -> int:
        return int(self._state["revision"])

    def add(self, entries: Entries, serial: int) -> int:
        """Adds what the finished step with this serial has published, as far as it is valid.

        Returns how many entries were untrue: their blocks do not hold those prefixes.
        """
        arrays, start = self._arrays, 0
        while (start := self._add(arrays, entries, serial, start)) < len(entries.blocks):
            # Blocks with several entries have used the room up. Nobody keeps a view of these
            # arrays, so they can grow in place, which copies nothing.
            for array in arrays.entries, arrays.table.keys:
                array.resize(len(array) + _GROWTH, refcheck=False)
        if untrue := int(self._state["untrue"]):
            self._state["untrue"] = 0
        return untrue

    def remove(self, blocks: Int32s) -> None:
        """Removes all the entries of these blocks."""
        self._remove(self._arrays, blocks)

    def clear(self) -> None:
        """Removes every entry. The log does not list those changes, so it starts anew."""
        self._cleared_at = self.revision + 1
        self._state["revision"] = self._cleared_at
        self._state["used"] = self._state["removed"] = NO_ENTRY
        self._arrays.table.buckets.fill(NO_ENTRY)
        self._arrays.pool["newest_entry"] = NO_ENTRY

    def look_up(self, group: int, hashes: NDArray[np.uint8]) -> Int32s:
        """For each hash, the block that was last published with it, or 0."""
        blocks = np.empty(len(hashes), np.int32)
        self._look_up(self._arrays, group, hashes, blocks)
        return blocks

    def newest_tokens(self, group: int, blocks: Int32s) -> Int32s:
        """The tokens of each block's newest entry, or 0 if it has none in this group."""
        arrays = self._arrays
        newest = arrays.pool["newest_entry"][blocks]
        is_ours = arrays.table.keys["scope"][newest] == group
        return np.where(is_ours, arrays.entries["tokens"][newest], 0)

    def changed_blocks(self, since: int) -> Int32s | None:
        """The block of each change after that revision, in order. None if the log lacks some."""
        log, count = self._arrays.log, self.revision - since
        if since < self._cleared_at or not 0 <= count <= len(log):
            return None
        to_end = log[(since + 1) % len(log) :][:count]
        return np.concatenate([to_end, log[: count - len(to_end)]])

    def pin(self, blocks: Int32s) -> Pins:
        """Pins every entry that these blocks have now."""
        entries = np.empty(len(blocks), np.int32)
        while (count := self._list(self._arrays, blocks, entries)) > len(entries):
            entries = np.empty(count, np.int32)
        return Pins(entries[:count], self._arrays.entries["revision"][entries[:count]])

    def read(self, pins: Pins) -> tuple[Entries, NDArray[np.bool]]:
        """The pinned entries that are still in the index, and which of the pins those are."""
        out, found = _new_entries(len(pins.entries)), np.empty(len(pins.entries), bool)
        count = self._read(self._arrays, *pins, out, found)
        return Entries._make(field[:count] for field in out), found


def _new_entries(count: int) -> Entries:
    groups, blocks, tokens = np.empty((3, count), np.int32)
    return Entries(groups, blocks, tokens, np.empty((count, HASH_BYTES), np.uint8))
