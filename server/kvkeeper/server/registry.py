"""A server's caches by name, and the tickets that let workers at them."""

import logging
import secrets
import threading
import time

from kvkeeper.config.limits import MAX_NAME_BYTES, check_limit
from kvkeeper.config.resolve import resolve
from kvkeeper.ipc.free_memory import host_free_bytes
from kvkeeper.kernels.footprint import bookkeeping_bytes, overhead_bytes
from kvkeeper.server.cache import Cache
from kvkeeper.server.devices import Device
from kvkeeper.server.store import Store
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


class Registry:
    def __init__(self, device: Device, use_triton: bool, max_memory: int | None) -> None:
        self.device = device
        self._use_triton, self._max_memory = use_triton, max_memory
        self._caches: dict[str, Cache] = {}
        self._changing = threading.Lock()  # Creating may take seconds; looking up never waits.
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
        free = self.device.free_bytes()
        if self._max_memory is None:
            return free
        return min(free, self._max_memory - sum(cache.memory_bytes for cache in self.caches()))

    def create(self, name: str, config: CacheConfig) -> tuple[Cache, bool]:
        """Also says whether the cache is new."""
        if not name:
            raise InvalidArgument("name: a cache needs one")
        check_limit("the size of name", len(name.encode()), "MAX_NAME_BYTES")
        config = resolve(config)
        memory_bytes = config.arena_bytes + overhead_bytes(config)
        with self._changing:
            if cache := self._caches.get(name):
                if differing := _differences(cache.config, config):
                    raise AlreadyExists(
                        f"cache {name!r} exists with another {differing}: "
                        "delete it, or choose another name"
                    )
                return cache, False
            check_limit("the number of caches", len(self._caches) + 1, "MAX_CACHES")
            self._check_room(name, config, memory_bytes)
            store = Store(config, self.device, self._use_triton)
            cache = self._caches[name] = Cache(name, config, store, memory_bytes)
        logger.info(
            "created cache %r: %d blocks in %d bytes", name, config.num_blocks, memory_bytes
        )
        return cache, True

    def _check_room(self, name: str, config: CacheConfig, memory_bytes: int) -> None:
        on_host = bookkeeping_bytes(config) + (0 if self.device.is_cuda else memory_bytes)
        limited = self._max_memory is not None
        for asked, free, where in (
            (memory_bytes, self.free_bytes(), " under --max-memory" if limited else ""),
            (on_host, host_free_bytes(), " on the host, its bookkeeping included"),
        ):
            if asked > free:
                raise ResourceExhausted(
                    f"cache {name!r} asks for {asked} bytes, and {free} bytes are free{where}"
                )

    def delete(self, name: str, reason: KvkeeperError | None = None) -> Cache:
        with self._changing:
            cache = self.get(name)
            del self._caches[name]
            cache.close(reason or NotFound(f"cache {name!r} has been deleted"))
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
