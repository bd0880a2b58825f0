"""Which prefix each block ends, and which block ends a given prefix."""

from array import array
from collections.abc import Iterable
from itertools import takewhile

import numpy as np

from kvkeeper.client.allocator.hash_chains import HashChains
from kvkeeper.client.index.table import HASH, EntryTable, Ints

MAX_RECENT = 4096
"""Entries that may wait in Python objects. Moving them to the arrays takes under a millisecond."""

_BLOCKS_AT_ONCE = 8192
"""Parts of this size keep the temporary arrays of a large change in the processor's cache."""

_RECENT = 128
"""A bit in a block's tag. It says that the entry is not in the arrays yet."""


class CachedBlocks:
    """The allocator's own entries, at most one for each block.

    A call to numpy costs more than a step's few entries do, so new entries wait in dicts and
    lists, and are merged into the arrays together.
    """

    def __init__(self, num_blocks: int, num_groups: int) -> None:
        self._chains = HashChains(num_blocks)
        self.is_cached = self._chains.tags
        """Not zero for each block that has an entry. Read only."""
        self.clock = 0
        """Grows whenever entries are added. Read only."""
        self._added_at = array("Q", [0]) * num_blocks
        self._num_tokens = np.zeros(num_blocks, np.int32)
        self._recent: list[dict[bytes, int]] = [{} for _ in range(num_groups)]
        self._recent_blocks: list[int] = []
        self._recent_tokens: list[int] = []
        self._recent_hashes: list[bytes] = []
        self._is_recent_stale = False
        """Whether `_recent` may name a block that has lost that entry."""

    def add(self, group: int, blocks: list[int], ends: Iterable[int], hashes: list[bytes]) -> None:
        """Makes held blocks available for hits. Each ends the prefix of that length and hash."""
        tags, added_at, tag = self.is_cached, self._added_at, _RECENT + 1 + group
        self.clock = clock = self.clock + 1
        recent = self._recent[group]
        for block, key in zip(blocks, hashes):  # noqa: B905 (the keyword doubles a short call)
            if tags[block]:
                self._is_recent_stale = True
            tags[block], added_at[block], recent[key] = tag, clock, block
        self._recent_blocks += blocks
        self._recent_tokens += ends
        self._recent_hashes += hashes
        if len(self._recent_blocks) >= MAX_RECENT:
            self._merge()

    def remove(self, blocks: list[int]) -> None:
        tags = self.is_cached
        for block in blocks:
            if tags[block] > _RECENT:
                self._is_recent_stale = True
            tags[block] = 0

    def is_unchanged(self, block: int, since: int) -> bool:
        """Whether the block still has the entry that it had when `clock` was `since`."""
        return self.is_cached[block] != 0 and self._added_at[block] <= since

    def find(self, group: int, hashes: list[bytes]) -> list[int]:
        """A block for each hash, or 0 where there is none."""
        recent = self._recent[group]
        has_recent = not recent.keys().isdisjoint(hashes)
        if has_recent and self._is_recent_stale:
            self._merge()
        blocks = self._chains.find(group, hashes)
        return list(map(recent.get, hashes, blocks)) if has_recent else blocks

    def find_run(self, group: int, hashes: list[bytes]) -> list[int]:
        """The blocks for the hashes before the first that has none."""
        recent = self._recent[group]
        run: list[int] = []
        if not self._is_recent_stale:
            run += takewhile(bool, map(recent.get, hashes))  # type: ignore[arg-type]
        if len(run) == len(hashes):
            return run
        key = hashes[len(run)]
        if key not in recent and not self._chains.find_one(group, key):
            return run
        run += self.find(group, hashes[len(run) :])
        return run if all(run) else run[: run.index(0)]

    def replace(self, table: EntryTable, kept: list[int]) -> tuple[Ints, Ints]:
        """Takes the table's entries in place of its own, except in the `kept` blocks.

        Returns the blocks that have lost an entry, and those that have gained one, oldest first.
        A block whose entry has changed is in both.
        """
        self._merge()
        chains, tags = self._chains, self._chains.tags_array
        differs = ~table.agrees_with(tags.view(np.int8) - 1, self._num_tokens, chains.hashes)
        differs[kept] = False
        lost = np.flatnonzero(differs & (tags != 0))
        places = table.places[: len(tags)]
        gained = np.flatnonzero(differs[: len(places)] & (places != 0))
        tags[lost] = 0
        self.clock += 1
        for start in range(0, len(gained), _BLOCKS_AT_ONCE):
            blocks = gained[start : start + _BLOCKS_AT_ONCE]
            tags[blocks] = table.groups[blocks] + 1
            self._num_tokens[blocks] = table.num_tokens[blocks]
            chains.hashes.put(blocks, table.hashes.take(blocks))
            np.asarray(self._added_at)[blocks] = self.clock
            chains.link(blocks)
        return lost, table.oldest_first(gained)

    def _merge(self) -> None:
        chains, tags = self._chains, self._chains.tags_array
        blocks = np.asarray(array("I", self._recent_blocks), np.intp)
        # If a block has been added twice, numpy keeps the last value.
        self._num_tokens[blocks] = array("I", self._recent_tokens)
        chains.hashes.put(blocks, np.frombuffer(b"".join(self._recent_hashes), HASH))
        blocks.sort()
        blocks = blocks[(tags[blocks] != 0) & (np.diff(blocks, prepend=0) != 0)]
        tags[blocks] -= _RECENT
        chains.link(blocks)
        self._recent_blocks, self._recent_tokens, self._recent_hashes = [], [], []
        for recent in self._recent:
            recent.clear()
        self._is_recent_stale = False
