"""Puts a server together, and takes it down."""

import contextlib
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import grpc

from kvkeeper.config.limits import MAX_CONNECTIONS, MAX_MESSAGE_BYTES
from kvkeeper.server.devices import open_device
from kvkeeper.server.local_socket import LocalListener
from kvkeeper.server.registry import Registry
from kvkeeper.server.services import Services
from kvkeeper.server.settings import Settings
from kvkeeper.server.socket_folder import SocketFolder
from kvkeeper.server.warm_up import warm_up
from kvkeeper.v1.errors import Unavailable

logger = logging.getLogger(__name__)

_GRPC_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.so_reuseport", 0),  # Else a second server would silently share the port.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 100),
)


class Server:
    """Serves from its construction until it is closed."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        with contextlib.ExitStack() as stack:
            self._start(stack)
            self._stack = stack.pop_all()

    def _start(self, stack: contextlib.ExitStack) -> None:
        settings = self.settings
        folder = stack.enter_context(contextlib.closing(SocketFolder(settings.socket_dir)))
        device = open_device(settings.device)
        logger.info("keeping caches on %s", device.description)
        warm_up()
        use_triton = device.is_cuda or settings.kernels == "triton"
        self.registry = Registry(device, use_triton, settings.max_memory)
        local = LocalListener(folder.listen(), self.registry, folder.allows)
        stack.callback(local.close)

        server = grpc.server(
            ThreadPoolExecutor(MAX_CONNECTIONS),
            Services(self.registry, local.description).handlers(),
            options=_GRPC_OPTIONS,
            maximum_concurrent_rpcs=MAX_CONNECTIONS,
        )
        server.add_insecure_port(folder.grpc_address)
        self.address = folder.grpc_address
        if settings.listen:
            port = server.add_insecure_port(settings.listen)
            self.address = f"{settings.listen.rpartition(':')[0]}:{port}"
        server.start()
        stack.callback(lambda: server.stop(grace=1).wait())
        stack.callback(self._close_caches)

        stopping = threading.Event()
        stack.callback(stopping.set)
        threading.Thread(
            target=self._watch, args=(stopping,), name="deadlines", daemon=True
        ).start()

    def _watch(self, stopping: threading.Event) -> None:
        timeout = self.settings.worker_timeout
        while not stopping.wait(min(timeout / 10, 1)):
            for cache in self.registry.caches():
                cache.enforce_deadline(timeout)

    def _close_caches(self) -> None:
        for cache in self.registry.caches():
            self.registry.delete(cache.name, Unavailable("the server is stopping"))

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
