"""Index entries in arrays by block, so that a million of them cost no Python object each."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, Self

import numpy as np
from numpy.lib.recfunctions import repack_fields
from numpy.typing import NDArray

from kvkeeper.client.step import IndexEntry
from kvkeeper.config.limits import HASH_BYTES, MAX_BLOCKS, MAX_GROUPS
from kvkeeper.v1.codec.entries import Entries, hashes_from
from kvkeeper.v1.errors import InvalidArgument

Ints = NDArray[np.integer[Any]]
Hashes = NDArray[np.void]
Records = NDArray[np.void]
"""Entries with the fields of `IndexEntry`, and their place."""

HASH = np.dtype(f"V{HASH_BYTES}")
ENTRY_FIELDS = list(IndexEntry._fields)
_RECORD = np.dtype([*zip(ENTRY_FIELDS, ("i4", "i4", "i4", HASH), strict=True), ("place", "i8")])
NO_BLOCKS = np.zeros(0, np.int32)


@dataclass(frozen=True, eq=False)
class EntryTable:
    """A set of entries that never changes. The first four arrays have each block's newest entry.

    An entry's *place* orders it among the others: a newer entry has a greater one.
    """

    groups: Ints
    num_tokens: Ints
    hashes: Hashes
    places: Ints
    """Zero for a block that has no entry. The other arrays then hold anything."""
    older: Records
    """The further entries of blocks that have several. Most schedulers never publish any."""

    @classmethod
    def of(cls, entries: Iterable[IndexEntry]) -> "EntryTable":
        """Takes entries that a program has made, oldest first."""
        if not (listed := list(entries)):
            return EMPTY
        try:
            *numbers, hashes = (list(map(itemgetter(at), listed)) for at in range(4))
            groups, blocks, tokens = np.array(numbers, np.int32)
            if set(map(len, hashes)) != {HASH_BYTES}:
                raise ValueError(f"every hash must have {HASH_BYTES} bytes")
            joined = hashes_from(b"".join(hashes))
        except (TypeError, ValueError, IndexError, OverflowError) as error:
            raise InvalidArgument(f"an entry of the index has the wrong form: {error}") from error
        check_entries(groups, blocks, MAX_GROUPS, MAX_BLOCKS)
        return EMPTY.updated(NO_BLOCKS, Entries(groups, blocks, tokens, joined))

    def updated(self, changed: Ints, entries: Entries, places: Ints | None = None) -> Self:
        """A table in which the `changed` blocks have lost their entries, and `entries` are added.

        Those come oldest first, and are the newest unless `places` says otherwise. Each names a
        block that has no entry by then.
        """
        blocks = entries.blocks.astype(np.intp)
        if not len(changed) and not len(blocks):
            return self
        if places is None:
            first = self.places.max(initial=0) + 1
            places = np.arange(first, first + len(blocks))
        last_block = max(changed.max(initial=0), blocks.max(initial=0))
        table = self._copy(max(len(self.places), last_block + 1))
        table.places[changed] = 0
        older = self.older[table.places[self.older["block"]] != 0]
        # Where a block is named several times, numpy keeps the last value, which is the newest.
        hashes = entries.hashes.view(HASH)[:, 0]
        table.places[blocks] = places
        table.groups[blocks] = entries.groups
        table.num_tokens[blocks] = entries.num_tokens
        table.hashes.put(blocks, hashes)
        displaced = np.flatnonzero(table.places[blocks] != places)
        fields = entries.groups, blocks, entries.num_tokens, hashes, places
        return replace(table, older=np.concatenate([older, _records(fields, displaced)]))

    def _copy(self, num_blocks: int) -> Self:
        """A copy with room for this many blocks, to be filled before anyone else sees it."""

        def copy(array: NDArray[Any]) -> NDArray[Any]:
            longer = np.zeros(num_blocks, array.dtype)
            longer[: len(array)].view(np.uint8)[:] = array.view(np.uint8)
            return longer

        return type(self)(
            copy(self.groups),
            copy(self.num_tokens),
            copy(self.hashes),
            copy(self.places),
            self.older,
        )

    def count(self) -> int:
        return int(np.count_nonzero(self.places)) + len(self.older)

    def has_entries(self, blocks: Ints) -> NDArray[np.bool]:
        is_inside = blocks < len(self.places)
        is_inside[is_inside] = self.places[blocks[is_inside]] != 0
        return is_inside

    def oldest_first(self, blocks: Ints) -> Ints:
        """Sorts blocks by their newest entries."""
        # Sorting one integer for each is several times faster than an argsort.
        return np.sort(self.places[blocks] * MAX_BLOCKS + blocks) & (MAX_BLOCKS - 1)

    def records(self, blocks: Ints | None = None) -> Records:
        """All entries of these distinct blocks, or of all blocks, oldest first."""
        blocks = np.flatnonzero(self.places) if blocks is None else blocks[self.has_entries(blocks)]
        every_block = np.arange(len(self.places), dtype=np.int32)
        fields = self.groups, every_block, self.num_tokens, self.hashes, self.places
        newest = _records(fields, self.oldest_first(blocks))
        if not len(self.older):
            return newest
        both = np.concatenate([self.older[np.isin(self.older["block"], blocks)], newest])
        return both[np.argsort(both["place"], kind="stable")]

    def agrees_with(self, groups: Ints, num_tokens: Ints, hashes: Hashes) -> NDArray[np.bool]:
        """For each block of those arrays, whether they describe its newest entry."""
        agrees = np.zeros(len(groups), np.bool)
        both = slice(min(len(groups), len(self.places)))
        agrees[both] = (
            (self.places[both] != 0)
            & (self.groups[both] == groups[both])
            & (self.num_tokens[both] == num_tokens[both])
            & equal_hashes(self.hashes[both], hashes[both])
        )
        return agrees

    def shared_with(self, other: "EntryTable") -> Self:
        """The entries that the other table has too, in this one's order."""
        agrees = other.agrees_with(self.groups, self.num_tokens, self.hashes)
        shared = replace(self, places=self.places * agrees)
        several = np.union1d(self.older["block"], other.older["block"])
        if not len(several):
            return shared
        ours, theirs = self.records(several), other.records(several)
        kept = ours[np.isin(_as_bytes(ours), _as_bytes(theirs))]
        hashes = hashes_from(kept["hash"].tobytes())
        entries = Entries(kept["group"], kept["block"], kept["num_tokens"], hashes)
        return shared.updated(several, entries, kept["place"])


EMPTY = EntryTable(
    NO_BLOCKS, NO_BLOCKS, np.zeros(0, HASH), np.zeros(0, np.int64), np.zeros(0, _RECORD)
)

_FOUR_TRUES = np.ones(4, np.bool).view(np.uint32)


def equal_hashes(first: Hashes, second: Hashes | Ints) -> NDArray[np.bool]:
    """Compares each hash as four words, and then the four answers as one word."""
    equal: NDArray[np.bool] = first.view(np.uint64) == second.view(np.uint64)
    return np.equal(equal.view(np.uint32), _FOUR_TRUES)


def check_entries(groups: Ints, blocks: Ints, num_groups: int, num_blocks: int) -> None:
    is_wrong = (groups < 0) | (groups >= num_groups) | (blocks < 1) | (blocks >= num_blocks)
    if is_wrong.any():
        at = is_wrong.argmax()
        raise InvalidArgument(
            f"the index names block {blocks[at]} of group {groups[at]}, which does not exist"
        )


def _records(fields: Iterable[NDArray[Any]], chosen: Ints) -> Records:
    records = np.empty(len(chosen), _RECORD)
    for name, values in zip([*ENTRY_FIELDS, "place"], fields, strict=True):
        records[name] = values.take(chosen)
    return records


def _as_bytes(records: Records) -> Records:
    packed: Records = repack_fields(records[ENTRY_FIELDS])
    return packed.view(f"V{packed.itemsize}")
