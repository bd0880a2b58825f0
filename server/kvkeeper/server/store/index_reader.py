"""Reads a block store's index in pages, so that steps run between them."""

from collections.abc import Iterator

import numpy as np

from kvkeeper.kernels.tables import Int32s
from kvkeeper.server.store.block_store import BlockStore
from kvkeeper.server.store.index import Pins
from kvkeeper.v1.codec.entries import Entries

PAGE = 1 << 14
"""Blocks or entries. A page takes the lock, or the GIL, for about a millisecond."""


class IndexReader:
    """Create it under the store's lock, and use it without."""

    def __init__(self, store: BlockStore, since_revision: int | None) -> None:
        self._store = store
        self.revision = store.index.revision
        self._log = None if since_revision is None else store.index.changed_blocks(since_revision)
        self.only_changes = self._log is not None

    def blocks(self) -> Int32s:
        """The blocks that the read covers: those that have changed, or else all."""
        if self._log is None:
            return np.arange(len(self._store.pool), dtype=np.int32)
        has_changed = np.zeros(len(self._store.pool), bool)
        has_changed[self._log] = True
        return np.flatnonzero(has_changed).astype(np.int32)

    def pins(self, blocks: Int32s) -> Pins:
        """Pins the entries that these blocks had at `revision` and still have, oldest first."""
        store, parts = self._store, []
        for start in range(0, max(len(blocks), 1), PAGE):
            with store.lock:
                pins = store.index.pin(blocks[start : start + PAGE])
            parts.append(pins.select(pins.revisions <= self.revision))
        pins = Pins._make(map(np.concatenate, zip(*parts, strict=True)))
        return pins.select(np.argsort(pins.revisions))

    def pages(self, blocks: Int32s) -> Iterator[Entries]:
        """The entries of these blocks, oldest first. There is at least one page."""
        store, pins = self._store, self.pins(blocks)
        for start in range(0, max(len(pins.entries), 1), PAGE):
            with store.lock:
                entries, _ = store.index.read(pins.select(slice(start, start + PAGE)))
            yield entries
