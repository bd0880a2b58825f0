"""A named cache: a block store, and the session of the engine that uses it now."""

import contextlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from kvkeeper.kernels.footprint import overhead_bytes
from kvkeeper.kernels.tables import Int32s
from kvkeeper.server.devices import Device
from kvkeeper.server.observability.stats import Stats
from kvkeeper.server.session.session import Session
from kvkeeper.server.store.block_store import BlockStore
from kvkeeper.server.store.index_reader import PAGE, IndexReader
from kvkeeper.v1 import cache_pb2
from kvkeeper.v1.cache_pb2 import Header
from kvkeeper.v1.config_pb2 import CacheConfig
from kvkeeper.v1.errors import FailedPrecondition, InvalidArgument, KvkeeperError

_STUCK_SECONDS = 2


class Cache:
    """Any thread may call any method, but only one at a time `replace_session` or `close`."""

    def __init__(self, name: str, config: CacheConfig, device: Device, use_triton: bool) -> None:
        self.name, self.stats, self._use_triton = name, Stats(), use_triton
        self.store = BlockStore(config, device)
        try:
            self.session = self.new_session(config)
        except BaseException:
            self.store.close()
            raise
        self.session.start()
        self.memory_bytes = config.arena_bytes + overhead_bytes(config)

    @property
    def config(self) -> CacheConfig:
        return self.session.config

    @property
    def header(self) -> Header:
        return self.session.header

    def new_session(self, config: CacheConfig) -> Session:
        """`config` differs from the cache's at most in its session settings."""
        return Session(self.name, config, self.store, self.stats, self._use_triton)

    def replace_session(self, session: Session) -> None:
        old = self.session
        with self.store.lock:
            old.end(FailedPrecondition(f"another engine has configured cache {self.name!r}"))
            session.start(predecessor=old)
            self.session = session
        self.memory_bytes = session.config.arena_bytes + overhead_bytes(session.config)
        old.release_memory()

    def close(self, error: KvkeeperError) -> None:
        """Tells everyone why, and lets go of the memory."""
        with contextlib.closing(self.store):
            self.session.end(error)
            self.session.release_memory()

    @contextlib.contextmanager
    def locked(self) -> Iterator[Session]:
        """The session, which is not replaced meanwhile."""
        with self.store.lock:
            yield self.session

    def check_fingerprint(self, fingerprint: str) -> None:
        if fingerprint and fingerprint != self.config.model_fingerprint:
            raise FailedPrecondition(
                f"model_fingerprint: cache {self.name!r} holds the keys and values of "
                f"{self.config.model_fingerprint!r}, not {fingerprint[:256]!r}"
            )

    def describe(self) -> cache_pb2.Cache:
        """Never older than an answer that the caller has had, unless the cache is stuck."""
        if self.store.lock.acquire(timeout=_STUCK_SECONDS):  # Its sender may still be at work.
            self.store.lock.release()
        return cache_pb2.Cache(name=self.name, config=self.config, status=self.status())

    def status(self) -> cache_pb2.CacheStatus:
        status = self.session.status()
        status.device, status.memory_bytes = self.store.device.name, self.memory_bytes
        return status

    def index_reader(self, since_revision: int, incarnation: int) -> tuple[Header, IndexReader]:
        """With the header of that moment, which has the entries' generation."""
        with self.locked() as session:
            is_ours = incarnation == self.store.incarnation
            return session.header, IndexReader(self.store, since_revision if is_ours else None)

    def look_up(self, group: int, hashes: NDArray[np.uint8]) -> tuple[Header, Int32s]:
        """A block for each hash, or 0. The header is no newer than any of them."""
        if group >= (groups := len(self.config.groups)):
            raise InvalidArgument(f"group: {group} is out of range: the cache has {groups}")
        header, blocks = self.header, np.empty(len(hashes), np.int32)
        for page in (slice(start, start + PAGE) for start in range(0, len(hashes), PAGE)):
            with self.store.lock:
                blocks[page] = self.store.index.look_up(group, hashes[page])
        return header, blocks
