"""A connection to one server."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Self

from kvkeeper.client.index import Index
from kvkeeper.client.index.reader import IndexReader
from kvkeeper.client.scheduler.blocking import Scheduler
from kvkeeper.client.scheduler.protocol import SchedulerProtocol, live_requests
from kvkeeper.client.step import LiveRequest
from kvkeeper.client.transport.endpoint import Endpoint
from kvkeeper.client.transport.grpc_channel import Credentials, File
from kvkeeper.v1 import cache_pb2
from kvkeeper.v1.config_pb2 import CacheConfig
from kvkeeper.v1.errors import Unavailable

if TYPE_CHECKING:
    from kvkeeper.client.scheduler.aio import AsyncScheduler
    from kvkeeper.client.worker.worker import Worker


class Client:
    def __init__(
        self,
        address: str | os.PathLike[str] | None = None,
        *,
        tls_ca: File = None,
        client_cert: File = None,
        client_key: File = None,
        token_file: File = None,
        token: str | None = None,
        timeout: float | None = None,
    ) -> None:
        """`address` is HOST:PORT, unix:PATH or a server's socket folder.

        The address and each credential default to the variable of that name, such as
        KVKEEPER_ADDRESS. With no address, the client uses this host's default server, and only if
        that is this user's or root's. A socket folder needs no credentials. `timeout` bounds each
        call, in seconds, but not a step.
        """
        credentials = Credentials(tls_ca, client_cert, client_key, token_file, token)
        self._endpoint = Endpoint(address, credentials, timeout)
        self._indexes = IndexReader(self._endpoint)

    @property
    def address(self) -> str:
        return self._endpoint.address

    def check_health(self) -> None:
        """Raises unless the server is serving. It needs no token."""
        from grpc_health.v1 import health_pb2, health_pb2_grpc

        with self._endpoint.errors():
            stub = health_pb2_grpc.HealthStub(self._endpoint.channel)
            answer = stub.Check(health_pb2.HealthCheckRequest())
        if answer.status != answer.SERVING:
            raise Unavailable(f"the server at {self.address} is not serving: see its log")

    def create_cache(self, name: str, config: CacheConfig) -> cache_pb2.Cache:
        """Returns the cache of that name if it exists with an equal config."""
        request = cache_pb2.CreateCacheRequest(name=name, config=config)
        with self._endpoint.errors():
            cache: cache_pb2.Cache = self._endpoint.caches.CreateCache(request).cache
        return cache

    def configure_cache(self, name: str, config: CacheConfig) -> cache_pb2.Cache:
        """Like `create_cache`, but an existing cache may differ in its session settings.

        Those are the ones that do not change a block's bytes, such as `max_requests`. The cache
        takes the new ones and keeps every block. Its old scheduler and workers are disconnected.
        """
        request = cache_pb2.ConfigureCacheRequest(name=name, config=config)
        with self._endpoint.errors():
            cache: cache_pb2.Cache = self._endpoint.caches.ConfigureCache(request).cache
        return cache

    def get_cache(self, name: str) -> cache_pb2.Cache:
        request = cache_pb2.GetCacheRequest(name=name)
        with self._endpoint.errors():
            cache: cache_pb2.Cache = self._endpoint.caches.GetCache(request).cache
        return cache

    def list_caches(self) -> cache_pb2.ListCachesResponse:
        """With the server's device, free memory and version."""
        request = cache_pb2.ListCachesRequest()
        with self._endpoint.errors():
            response: cache_pb2.ListCachesResponse = self._endpoint.caches.ListCaches(request)
        return response

    def delete_cache(self, name: str) -> None:
        with self._endpoint.errors():
            self._endpoint.caches.DeleteCache(cache_pb2.DeleteCacheRequest(name=name))
        self._indexes.forget(name)

    def requests(self, cache: str) -> list[LiveRequest]:
        return live_requests(self._endpoint, cache)

    def index(self, cache: str) -> Index:
        """The prefix index, oldest entries first.

        The client keeps a copy, so that a later call reads only what has changed.
        """
        return self._indexes.read(cache)

    def drop_index(self, cache: str) -> None:
        """Forgets every entry, and starts a new generation. Call it after a weight update."""
        with self._endpoint.errors():
            response = self._endpoint.index.DropIndex(cache_pb2.DropIndexRequest(cache=cache))
        self._indexes.generations.note(response.header)

    def scheduler(
        self, cache: str, *, model_fingerprint: str = "", local: bool = True
    ) -> Scheduler:
        """Becomes the cache's scheduler, and fences out the one before.

        Steps go over the local socket if this process can reach it, unless `local` is false.
        """
        return Scheduler(
            SchedulerProtocol(self._endpoint, self._indexes, cache, model_fingerprint, local)
        )

    async def async_scheduler(
        self, cache: str, *, model_fingerprint: str = "", local: bool = True
    ) -> AsyncScheduler:
        from kvkeeper.client.scheduler.aio import AsyncScheduler

        return await AsyncScheduler._open(
            lambda: SchedulerProtocol(
                self._endpoint, self._indexes, cache, model_fingerprint, local
            )
        )

    def worker(
        self,
        cache: str,
        *,
        model_fingerprint: str = "",
        cuda_graphs: bool = False,
        poll: float = 0.05,
        launcher: str | None = None,
        deadline: bool = True,
    ) -> Worker:
        """Maps the cache's memory. With `cuda_graphs`, every frame is at the same addresses.

        After each frame, the worker polls this many seconds for the next before it sleeps.
        `launcher` says who starts a step's kernels on a GPU: the "server", or this "worker" on its
        current stream. It defaults to KVKEEPER_LAUNCHER, and then to the server.
        Without `deadline`, a step may take longer than the server's --worker-timeout.
        """
        from kvkeeper.client.worker.worker import Worker

        return Worker(
            self._endpoint, cache, model_fingerprint, cuda_graphs, poll, launcher, deadline
        )

    def close(self) -> None:
        """Close the schedulers first. Workers do not need it any more."""
        self._endpoint.close()
        self._indexes.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
