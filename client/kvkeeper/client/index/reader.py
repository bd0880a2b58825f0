"""Reads a cache's prefix index, and keeps a copy so that the next read is only what changed."""

import contextlib
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from kvkeeper.client.index.generations import Generations
from kvkeeper.client.index.snapshot import Index
from kvkeeper.client.index.table import EMPTY, EntryTable, TableBuilder
from kvkeeper.client.transport import fork
from kvkeeper.client.transport.endpoint import Endpoint
from kvkeeper.v1.cache_pb2 import Header, ReadIndexRequest
from kvkeeper.v1.codec.entries import Entries, blocks_from_message
from kvkeeper.v1.errors import KvkeeperError, NotFound


class _Read(NamedTuple):
    table: EntryTable
    header: Header
    revision: int


_NEVER_READ = _Read(EMPTY, Header(), 0)


@dataclass
class _Copy:
    num_blocks: int
    """The cache's, or 0 if the first reader did not know it."""
    latest: _Read = _NEVER_READ
    is_catching_up: bool = False


class IndexReader:
    """Holds one client's copies, by cache name. Any thread or signal handler may use it.

    It needs no lock. A read builds a new table from an earlier one, and then stores it together
    with its revision in one assignment. So reads may overlap or be interrupted anywhere.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self.generations = Generations()
        self._copies: dict[str, _Copy] = {}

    def read(self, cache: str, num_blocks: int = 0) -> Index:
        table, header, _ = self._update(cache, self._copies.setdefault(cache, _Copy(num_blocks)))
        return Index(table, header.index_generation, self.generations.note(header))

    def catch_up(self, cache: str) -> bool:
        """Starts to update the cache's copy in the background. False if it is at that already.

        It does nothing for a cache whose index this client has never read.
        """
        if (copy := self._copies.get(cache)) is None:
            return True
        if copy.is_catching_up:
            return False

        def update() -> None:
            copy.is_catching_up = True
            try:
                # The next read reports a failure that lasts. A closed channel raises ValueError.
                with contextlib.suppress(KvkeeperError, ValueError):
                    self._update(cache, copy)
            finally:
                copy.is_catching_up = False

        with contextlib.suppress(RuntimeError):  # A lack of threads must not fail the step.
            fork.call_in_background(update)
        return True

    def forget(self, cache: str) -> None:
        self._copies.pop(cache, None)

    def close(self) -> None:
        self._copies.clear()

    def _update(self, cache: str, copy: _Copy) -> _Read:
        try:
            copy.latest = read = self._read_since(cache, copy.latest, copy.num_blocks)
        except NotFound:
            self.forget(cache)
            raise
        return read

    def _read_since(self, cache: str, earlier: _Read, num_blocks: int) -> _Read:
        request = ReadIndexRequest(
            cache=cache, since_revision=earlier.revision, incarnation=earlier.header.incarnation
        )
        with self._endpoint.errors():
            responses = iter(self._endpoint.index.ReadIndex(request))
            first = next(responses)  # Even an empty read has one message.
            base = earlier.table if first.only_changes else EMPTY
            builder = TableBuilder(base, num_blocks)
            for response in chain([first], responses):
                builder.remove(blocks_from_message(response.changed_blocks))
                builder.add(Entries.from_message(response.entries))
        table = builder.finish()
        several = table.older["block"]
        changed = several[table.places[several] > base.last_place()]
        if base.has_entries(changed).any():
            # A block has several entries now, and some may be from before. The changes do not
            # say how old those are, so only a whole read gives the order.
            return self._read_since(cache, _NEVER_READ, num_blocks)
        header = Header()
        header.CopyFrom(first.header)  # The field itself would keep the whole message alive.
        return _Read(table, header, first.revision)
