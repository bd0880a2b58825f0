"""A server's caches by name, and whether there is memory for another."""

import contextlib
import logging
import threading
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from kvkeeper.config.limits import MAX_NAME_BYTES, check_limit
from kvkeeper.config.resolve import resolve
from kvkeeper.config.session_settings import differences, without_session_settings
from kvkeeper.ipc.free_memory import free_address_space, host_free_bytes
from kvkeeper.kernels.footprint import bookkeeping_bytes, overhead_bytes
from kvkeeper.server.cache import Cache
from kvkeeper.server.devices import Device
from kvkeeper.server.store.index import BYTES_PER_BLOCK
from kvkeeper.v1.config_pb2 import CacheConfig
from kvkeeper.v1.errors import (
    AlreadyExists,
    InvalidArgument,
    KvkeeperError,
    NotFound,
    ResourceExhausted,
)

logger = logging.getLogger(__name__)

_Built = TypeVar("_Built")


class _Claim(NamedTuple):
    """The bytes that a change to a cache needs."""

    device: int
    host: int
    address_space: int
    growth: int
    """What it adds to the total under --max-memory. A new session's frames replace the old."""


class Registry:
    """Creating or deleting a cache may take seconds, and looking one up never waits."""

    def __init__(self, device: Device, use_triton: bool, max_memory: int | None) -> None:
        self.device = device
        self._use_triton, self._max_memory = use_triton, max_memory
        self._caches: dict[str, Cache] = {}
        self._changing = threading.Condition()
        self._claims: dict[str, _Claim] = {}
        """Those of the caches that are being changed. That work runs without the lock."""

    def caches(self) -> list[Cache]:
        return list(self._caches.values())

    def get(self, name: str) -> Cache:
        if (cache := self._caches.get(name)) is None:
            known = ", ".join(map(repr, list(self._caches))) or "none"
            raise NotFound(f"there is no cache {name[:MAX_NAME_BYTES]!r}; the server has {known}")
        return cache

    def free_bytes(self) -> int:
        """The most that a new cache may take."""
        return min(self.device.free_bytes(), free_address_space(), self._free_under_limit())

    def _free_under_limit(self) -> int:
        if self._max_memory is None:
            return 1 << 62
        return self._max_memory - sum(cache.memory_bytes for cache in self.caches())

    def create(
        self, name: str, config: CacheConfig, replaces_session: bool = False
    ) -> tuple[Cache, bool]:
        """Also says whether the cache is new.

        With `replaces_session`, an existing cache takes the config's session settings.
        """
        if not name:
            raise InvalidArgument("name: a cache needs one")
        check_limit("the size of name", len(name.encode()), "MAX_NAME_BYTES")
        config = resolve(config)
        with self._changing:
            while True:
                self._changing.wait_for(lambda: name not in self._claims)
                if cache := self._caches.get(name):
                    if cache.config == config:
                        return cache, False
                    _check_replaceable(cache, config, replaces_session)
                if self._claim(name, self._claim_of(config, cache)):
                    break
                self._changing.wait()
        if cache:
            self._replace_session(cache, config)
            return cache, False
        return self._create(name, config), True

    def _create(self, name: str, config: CacheConfig) -> Cache:
        cache = None
        try:
            cache = _build(
                name,
                lambda: Cache(name, config, self.device, self._use_triton),
                lambda built: built.close(NotFound(f"cache {name!r} was never created")),
            )
        finally:
            self._end_change(name, cache)
        logger.info(
            "created cache %r: %d blocks in %d bytes", name, config.num_blocks, cache.memory_bytes
        )
        return cache

    def _replace_session(self, cache: Cache, config: CacheConfig) -> None:
        """The old session goes on until the new one is built, so a failure changes nothing."""
        changed = differences(cache.config, config)
        try:
            session = _build(
                cache.name, lambda: cache.new_session(config), lambda built: built.release_memory()
            )
            cache.replace_session(session)
        finally:
            self._end_change(cache.name)
        logger.info("cache %r keeps its blocks, with another %s", cache.name, changed)

    def _claim_of(self, config: CacheConfig, existing: Cache | None) -> _Claim:
        whole = config.arena_bytes + overhead_bytes(config)
        device, host = whole, bookkeeping_bytes(config)
        if existing:
            device -= config.arena_bytes
        else:
            host += config.num_blocks * BYTES_PER_BLOCK
        growth = whole - (existing.memory_bytes if existing else 0)
        return _Claim(device, host if self.device.is_cuda else device + host, device + host, growth)

    def _claim(self, name: str, claim: _Claim) -> bool:
        """False if it must wait. Work in progress counts twice, so its end may make room."""
        try:
            self._check_room(
                name, _Claim(*map(sum, zip(claim, *self._claims.values(), strict=True)))
            )
        except ResourceExhausted:
            if self._claims:
                return False
            raise
        self._claims[name] = claim._replace(growth=max(claim.growth, 0))
        return True

    def _check_room(self, name: str, claim: _Claim) -> None:
        check_limit("the number of caches", len({name, *self._caches, *self._claims}), "MAX_CACHES")
        for asked, free, where in (
            (claim.address_space, free_address_space(), " in the address space, by ulimit -v"),
            (claim.growth, self._free_under_limit(), " under --max-memory"),
            (claim.device, self.device.free_bytes(), ""),
            (claim.host, host_free_bytes(), " on the host, its bookkeeping included"),
        ):
            if asked > free:
                raise ResourceExhausted(
                    f"cache {name!r} asks for {asked} bytes, and {free} bytes are free{where}"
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
            self._claims[name] = _Claim(cache.memory_bytes, 0, 0, cache.memory_bytes)
            del self._caches[name]
        try:
            cache.close(reason or NotFound(f"cache {name!r} has been deleted"))
        finally:
            self._end_change(name)
        logger.info("deleted cache %r", name)
        return cache


def _check_replaceable(cache: Cache, config: CacheConfig, replaces_session: bool) -> None:
    fixed = differences(without_session_settings(cache.config), without_session_settings(config))
    if replaces_session and not fixed:
        return
    differing = fixed if replaces_session else differences(cache.config, config)
    remedy = "delete it, or choose another name"
    if not fixed:
        remedy = f"configure it to keep its blocks, {remedy}"
    elif replaces_session and "num_blocks" in fixed and "fingerprint" not in fixed:
        remedy = f"ask for its {cache.config.num_blocks} blocks, as plan(existing=) does, {remedy}"
    raise AlreadyExists(f"cache {cache.name!r} exists with another {differing}: {remedy}")


def _build(name: str, build: Callable[[], _Built], undo: Callable[[_Built], None]) -> _Built:
    with contextlib.suppress(MemoryError):
        built = build()
        if free_address_space():  # If none is left, the other caches would be the next to fail.
            return built
        undo(built)
    raise ResourceExhausted(
        f"cache {name!r} and its bookkeeping do not fit in the server's address space: "
        "raise ulimit -v, or lower num_blocks"
    )
