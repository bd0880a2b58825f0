"""A server's caches by name, and the tickets that let workers at them."""

import contextlib
import logging
import secrets
import threading
import time
from typing import NamedTuple

from kvkeeper.config.limits import MAX_NAME_BYTES, check_limit
from kvkeeper.config.resolve import resolve
from kvkeeper.ipc.free_memory import free_address_space, host_free_bytes
from kvkeeper.kernels.footprint import bookkeeping_bytes, overhead_bytes
from kvkeeper.server.cache import Cache
from kvkeeper.server.devices import Device
from kvkeeper.server.session.parts import Store
from kvkeeper.server.store.index import ENTRY
from kvkeeper.v1.config_pb2 import CacheConfig
from kvkeeper.v1.errors import (
    AlreadyExists,
    InvalidArgument,
    KvkeeperError,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
)

logger = logging.getLogger(__name__)

TICKET_SECONDS = 60
_MOST_TICKETS = 1024


class _Claim(NamedTuple):
    """The bytes that a cache needs."""

    device: int
    host: int
    address_space: int


class Registry:
    """Creating or deleting a cache may take seconds, and looking one up never waits."""

    def __init__(self, device: Device, use_triton: bool, max_memory: int | None) -> None:
        self.device = device
        self._use_triton, self._max_memory = use_triton, max_memory
        self._caches: dict[str, Cache] = {}
        self._changing = threading.Condition()
        self._claims: dict[str, _Claim] = {}
        """Of the caches that are being created or deleted. That work runs without the lock."""
        self._tickets: dict[bytes, tuple[str, int, float]] = {}
        self._tickets_lock = threading.Lock()

    def caches(self) -> list[Cache]:
        return list(self._caches.values())

    def get(self, name: str) -> Cache:
        if (cache := self._caches.get(name)) is None:
            known = ", ".join(map(repr, list(self._caches))) or "none"
            raise NotFound(f"there is no cache {name[:MAX_NAME_BYTES]!r}; the server has {known}")
        return cache

    def free_bytes(self) -> int:
        """The most that a new cache may take."""
        free = min(self.device.free_bytes(), free_address_space())
        if self._max_memory is None:
            return free
        return min(free, self._max_memory - sum(cache.memory_bytes for cache in self.caches()))

    def create(self, name: str, config: CacheConfig) -> tuple[Cache, bool]:
        """Also says whether the cache is new."""
        if not name:
            raise InvalidArgument("name: a cache needs one")
        check_limit("the size of name", len(name.encode()), "MAX_NAME_BYTES")
        config = resolve(config)
        claim = self._claim_of(config)
        with self._changing:
            # Work in progress counts twice for a while, so its end may make room.
            self._changing.wait_for(lambda: not self._must_wait(name, claim))
            if cache := self._caches.get(name):
                if differing := _differences(cache.config, config):
                    raise AlreadyExists(
                        f"cache {name!r} exists with another {differing}: "
                        "delete it, or choose another name"
                    )
                return cache, False
            if not self._claims:
                self._check_room(name, claim)
            self._claims[name] = claim
        try:
            cache = self._build(name, config, claim.device)
        finally:
            self._end_change(name, cache)
        logger.info(
            "created cache %r: %d blocks in %d bytes", name, config.num_blocks, claim.device
        )
        return cache, True

    def _claim_of(self, config: CacheConfig) -> _Claim:
        memory_bytes = config.arena_bytes + overhead_bytes(config)
        total = memory_bytes + bookkeeping_bytes(config) + config.num_blocks * ENTRY.itemsize
        return _Claim(memory_bytes, total - memory_bytes if self.device.is_cuda else total, total)

    def _must_wait(self, name: str, claim: _Claim) -> bool:
        if name in self._caches or not self._claims:
            return False
        together = _Claim(*map(sum, zip(claim, *self._claims.values(), strict=True)))
        try:
            self._check_room(name, together)
        except ResourceExhausted:
            return True
        return name in self._claims

    def _check_room(self, name: str, claim: _Claim) -> None:
        count = len(self._caches) + len(self._claims) + 1
        check_limit("the number of caches", count, "MAX_CACHES")
        limited = self._max_memory is not None
        for asked, free, where in (
            (claim.address_space, free_address_space(), " in the address space, by ulimit -v"),
            (claim.device, self.free_bytes(), " under --max-memory" if limited else ""),
            (claim.host, host_free_bytes(), " on the host, its bookkeeping included"),
        ):
            if asked > free:
                raise ResourceExhausted(
                    f"cache {name!r} asks for {asked} bytes, and {free} bytes are free{where}"
                )

    def _build(self, name: str, config: CacheConfig, memory_bytes: int) -> Cache:
        with contextlib.suppress(MemoryError), contextlib.ExitStack() as undo:
            store = Store(config, self.device, self._use_triton)
            undo.callback(store.close)
            cache = Cache(name, config, store, memory_bytes)
            if free_address_space():  # Else the other caches would be the next to fail.
                undo.pop_all()
                return cache
        raise ResourceExhausted(
            f"cache {name!r} and its bookkeeping do not fit in the server's address space: "
            "raise ulimit -v, or lower num_blocks"
        )

    def _end_change(self, name: str, created: Cache | None = None) -> None:
        with self._changing:
            del self._claims[name]
            if created:
                self._caches[name] = created
            self._changing.notify_all()

    def delete(self, name: str, reason: KvkeeperError | None = None) -> Cache:
        with self._changing:
            self._changing.wait_for(lambda: name not in self._claims)
            cache = self.get(name)
            self._claims[name] = _Claim(cache.memory_bytes, host=0, address_space=0)
            del self._caches[name]
        try:
            cache.close(reason or NotFound(f"cache {name!r} has been deleted"))
        finally:
            self._end_change(name)
        logger.info("deleted cache %r", name)
        return cache

    def issue_ticket(self, cache: Cache) -> bytes:
        ticket = secrets.token_bytes(32)
        with self._tickets_lock:
            if len(self._tickets) == _MOST_TICKETS:
                del self._tickets[next(iter(self._tickets))]
            expiry = time.monotonic() + TICKET_SECONDS
            self._tickets[ticket] = cache.name, cache.header.incarnation, expiry
        return ticket

    def redeem(self, ticket: bytes) -> Cache:
        with self._tickets_lock:
            name, incarnation, expiry = self._tickets.pop(ticket, ("", 0, 0.0))
        cache = self._caches.get(name)
        if not cache or cache.header.incarnation != incarnation or time.monotonic() > expiry:
            raise PermissionDenied("the ticket is unknown, used or expired: ask for a new one")
        return cache


def _differences(ours: CacheConfig, theirs: CacheConfig) -> str:
    names = (field.name for field in CacheConfig.DESCRIPTOR.fields)
    return ", ".join(name for name in names if getattr(ours, name) != getattr(theirs, name))
