"""What a read of the prefix index returns."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial, reduce
from typing import overload

import numpy as np

from kvkeeper.client.index.table import ENTRY_FIELDS, EntryTable, Records
from kvkeeper.client.step import IndexEntry

_ENTRIES_AT_ONCE = 1024
_ENTRIES_SHOWN = 20


class Index(Sequence[IndexEntry]):
    """A cache's prefix index as it was read, oldest entries first. It never changes.

    It reads and compares like a list, but makes an `IndexEntry` only when one is asked for.
    Each drop of the index starts a new generation, and voids the entries of the older ones.
    """

    def __init__(
        self,
        entries: Iterable[IndexEntry] | EntryTable = (),
        generation: int = 0,
        current: Callable[[], int] | None = None,
    ) -> None:
        self.table = entries if isinstance(entries, EntryTable) else EntryTable.of(entries)
        self.generation = generation
        """The generation that these entries belong to, or 0 if that is unknown."""
        self.current_generation: Callable[[], int] = current or partial(int, generation)
        """Gives the newest generation that this client has heard of. It does no I/O.

        It is no method, so that whoever keeps it does not keep the entries in memory too.
        """
        self._length = self.table.count()

    @cached_property
    def _records(self) -> Records:
        return self.table.records()

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, at: int) -> IndexEntry: ...

    @overload
    def __getitem__(self, at: slice) -> list[IndexEntry]: ...

    def __getitem__(self, at: int | slice) -> IndexEntry | list[IndexEntry]:
        if isinstance(at, slice):
            return _entries(self._records[at])
        return _entries(self._records[[operator.index(at)]])[0]

    def __iter__(self) -> Iterator[IndexEntry]:
        for start in range(0, len(self), _ENTRIES_AT_ONCE):
            yield from self[start : start + _ENTRIES_AT_ONCE]

    def __contains__(self, entry: object) -> bool:
        match entry:
            case (_, int() | np.integer() as block, _, _) if 0 < block < len(self.table.places):
                return entry in _entries(self.table.records(np.array([block])))
        return False

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Index | list):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __add__(self, other: Iterable[IndexEntry]) -> list[IndexEntry]:
        return [*self, *other]

    def __radd__(self, other: Iterable[IndexEntry]) -> list[IndexEntry]:
        return [*other, *self]

    def __repr__(self) -> str:
        shown = self[:] if len(self) <= _ENTRIES_SHOWN else f"<{len(self):,} entries>"
        return f"Index({shown}, generation={self.generation})"


def as_index(entries: Iterable[IndexEntry]) -> Index:
    """Plain entries give an index of no generation."""
    return entries if isinstance(entries, Index) else Index(entries)


def shared_entries(indexes: Iterable[Index]) -> EntryTable:
    """The entries that every rank has. The ranks may have stopped at different steps."""
    return reduce(EntryTable.shared_with, (index.table for index in indexes))


def _entries(records: Records) -> list[IndexEntry]:
    return list(map(IndexEntry._make, records[ENTRY_FIELDS].tolist()))
