"""Index entries in arrays by block, so that a million of them cost no Python object each."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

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
        builder = TableBuilder(EMPTY)
        builder.add(Entries(groups, blocks, tokens, joined))
        return builder.finish()

    def count(self) -> int:
        return int(np.count_nonzero(self.places)) + len(self.older)

    def last_place(self) -> int:
        return int(self.places.max(initial=0))

    def has_entries(self, blocks: Ints) -> NDArray[np.bool]:
        is_inside = blocks < len(self.places)
        is_inside[is_inside] = self.places[blocks[is_inside]] != 0
        return is_inside

    def oldest_first(self, blocks: Ints) -> Ints:
        """Sorts blocks by their newest entries."""
        # Sorting one integer for each is several times faster than an argsort.
        keys = self.places[blocks]
        keys *= MAX_BLOCKS
        keys += blocks
        keys.sort()
        keys &= MAX_BLOCKS - 1
        return keys

    def newest_records(self, blocks: Ints) -> Records:
        hashes, places = self.hashes.take(blocks), self.places[blocks]
        return _records((self.groups[blocks], blocks, self.num_tokens[blocks], hashes, places))

    def records(self, blocks: Ints | None = None) -> Records:
        """All entries of these distinct blocks, or of all blocks, oldest first."""
        blocks = np.flatnonzero(self.places) if blocks is None else blocks[self.has_entries(blocks)]
        newest = self.newest_records(self.oldest_first(blocks))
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

    def shared_with(self, other: "EntryTable") -> "EntryTable":
        """The entries that the other table has too, in this one's order."""
        agrees = other.agrees_with(self.groups, self.num_tokens, self.hashes)
        shared = replace(self, places=self.places * agrees)
        several = np.union1d(self.older["block"], other.older["block"])
        if not len(several):
            return shared
        ours, theirs = self.records(several), other.records(several)
        kept = ours[np.isin(_as_bytes(ours), _as_bytes(theirs))]
        hashes = hashes_from(kept["hash"].tobytes())
        builder = TableBuilder(shared)
        builder.remove(several[several < len(self.places)])
        builder.add(
            Entries(kept["group"], kept["block"], kept["num_tokens"], hashes), kept["place"]
        )
        return builder.finish()


class TableBuilder:
    """Makes a new table from an earlier one: first `remove`, then `add`, each any number of times.

    It works a message at a time, since touching fresh memory is most of a large read's cost.
    """

    def __init__(self, base: EntryTable, num_blocks: int = 0) -> None:
        """`num_blocks` is the cache's, if known. The arrays then never have to grow."""
        self._base = self._table = base
        self._num_blocks, self._used = num_blocks, len(base.places)
        self._next_place = base.last_place() + 1
        self._older = [base.older]

    def remove(self, blocks: Ints) -> None:
        if len(blocks):
            places = self._make_room(blocks).places
            places[blocks] = 0
            self._older = [older[places[older["block"]] != 0] for older in self._older]

    def add(self, entries: Entries, places: Ints | None = None) -> None:
        """Takes entries oldest first. They are the newest ones, unless `places` says otherwise."""
        if not len(blocks := entries.blocks.astype(np.intp)):
            return
        table, hashes = self._make_room(blocks), entries.hashes.view(HASH)[:, 0]
        if places is None:
            places = self._next_place + np.arange(len(blocks))
            self._next_place += len(blocks)
        if len(occupied := blocks[table.places[blocks] != 0]):
            self._older.append(table.newest_records(np.unique(occupied)))
        # Where a block is named several times, numpy keeps the last value, which is the newest.
        table.places[blocks] = places
        table.groups[blocks] = entries.groups
        table.num_tokens[blocks] = entries.num_tokens
        table.hashes.put(blocks, hashes)
        if len(older := np.flatnonzero(table.places[blocks] != places)):
            fields = entries.groups, blocks, entries.num_tokens, hashes, places
            self._older.append(_records(field[older] for field in fields))

    def finish(self) -> EntryTable:
        if self._table is self._base:
            return self._base
        table, used = self._table, slice(self._used)
        older = np.concatenate(self._older)
        return EntryTable(
            table.groups[used],
            table.num_tokens[used],
            table.hashes[used],
            table.places[used],
            older,
        )

    def _make_room(self, blocks: Ints) -> EntryTable:
        """The table to write to. The first change copies the base, which others may be reading."""
        table, self._used = self._table, max(self._used, int(blocks.max()) + 1)
        if table is self._base or self._used > len(table.places):
            length = max(self._used, self._num_blocks) if table is self._base else 2 * self._used
            self._table = EntryTable(
                _extended(table.groups, length),
                _extended(table.num_tokens, length),
                _extended(table.hashes, length),
                _extended(table.places, length),
                EMPTY.older,
            )
        return self._table


EMPTY = EntryTable(
    np.zeros(0, np.int32),
    np.zeros(0, np.int32),
    np.zeros(0, HASH),
    np.zeros(0, np.int64),
    np.zeros(0, _RECORD),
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


def _extended(array: NDArray[Any], length: int) -> NDArray[Any]:
    longer = np.zeros(length, array.dtype)
    longer[: len(array)].view(np.uint8)[:] = array.view(np.uint8)
    return longer


def _records(fields: Iterable[NDArray[Any]]) -> Records:
    return np.rec.fromarrays(list(fields), _RECORD).view(_RECORD, np.ndarray)


def _as_bytes(records: Records) -> Records:
    packed: Records = repack_fields(records[ENTRY_FIELDS])
    return packed.view(f"V{packed.itemsize}")
