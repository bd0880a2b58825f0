"""Puts a server together, and takes it down.

What imports kernels is imported late: wrong settings are refused first, and at once.
"""

import contextlib
import logging
import socket
import threading
from importlib.util import find_spec
from typing import Self

import grpc

from kvkeeper.config.sizes import format_size, parse_size
from kvkeeper.ipc.hosts import join_address
from kvkeeper.server.access import Access
from kvkeeper.server.devices import open_device
from kvkeeper.server.ports import bind, free_address, grpc_server
from kvkeeper.server.settings import Settings
from kvkeeper.server.socket_folder import SocketFolder
from kvkeeper.server.warm_up import warm_up
from kvkeeper.v1.errors import FailedPrecondition, InvalidArgument, NotFound, Unavailable

logger = logging.getLogger(__name__)

_MOST_PROBE_BYTES = 1024


class Server:
    """Construction is slow and opens no socket. `start` opens them all."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._access = Access(settings)
        self._ports = {
            name: free_address(f"--{name.replace('_', '-')}", getattr(settings, name))
            for name in ("listen", "metrics_listen", "health_listen")
            if getattr(settings, name)
        }
        _check_discovery(settings)
        with contextlib.ExitStack() as stack:
            self._folder = SocketFolder(settings.socket_dir, self._access.users.gid)
            stack.callback(self._folder.close)
            self._open_registry()
            self._stack = stack.pop_all()
        self.address = self._folder.grpc_address
        """After `start`, the TCP port if there is one."""
        self.metrics_url = self.health_address = ""

    def _open_registry(self) -> None:
        settings, device = self.settings, open_device(self.settings.device)
        limit = settings.max_memory
        most_bytes = None if limit is None else parse_size(limit, device.free_bytes)
        logger.info(
            "keeping caches on %s, with %s free",
            device.description,
            format_size(device.free_bytes()),
        )
        warm_up(device.is_cuda)

        from kvkeeper.server.registry import Registry

        self.registry = Registry(device, device.is_cuda or settings.kernels == "triton", most_bytes)

    def start(self) -> None:
        from kvkeeper.server.local_socket import LocalListener
        from kvkeeper.server.services import Services

        stack, access, ports = self._stack, self._access, self._ports
        local = LocalListener(self._folder.listen(), self.registry, access.allows)
        stack.callback(local.close)
        # A server for each door, so that callers from the network cannot crowd out local ones.
        servers = [grpc_server()]
        servers[0].add_insecure_port(self._folder.grpc_address)
        self._folder.publish()
        if access.opens_port:
            servers.append(grpc_server([access]))
            access.address = bind(servers[1], ports["listen"], access.tls)
            self.address = join_address(*access.address)
        for server in servers:
            server.add_generic_rpc_handlers(Services(self.registry, local.description).handlers())
        stack.callback(_stop, servers)
        stack.callback(self._close_caches)
        if self.settings.discovery:
            self._add_discovery(servers)
        if "metrics_listen" in ports:
            self._serve_metrics(*ports["metrics_listen"])
        for server in servers:
            server.start()

        stopping = threading.Event()
        stack.callback(stopping.set)
        threading.Thread(
            target=self._watch, args=(stopping,), name="deadlines", daemon=True
        ).start()

    def _add_discovery(self, servers: list[grpc.Server]) -> None:
        from kvkeeper.server.discovery import Discovery

        discovery = Discovery()
        for server in servers:
            discovery.add_reflection(server)
        if "health_listen" in self._ports:
            servers.append(grpc_server(most_bytes=_MOST_PROBE_BYTES))
            self.health_address = join_address(*bind(servers[-1], self._ports["health_listen"]))
        for server in servers:
            discovery.add_health(server)
        self._stack.callback(discovery.announce_stop)

    def _serve_metrics(self, host: str, port: int) -> None:
        from prometheus_client import start_http_server

        from kvkeeper.server.metrics import metrics_of

        try:
            http, _ = start_http_server(port, host, metrics_of(self.registry, self._access.denials))
        except OSError as error:
            raise FailedPrecondition(
                f"cannot serve metrics on port {port} ({error.strerror}): choose another"
            ) from None
        self._stack.callback(http.server_close)
        self._stack.callback(http.shutdown)
        # Wakes the thread, which would else notice the shutdown only at its next poll.
        self._stack.callback(http.socket.shutdown, socket.SHUT_RDWR)
        self.metrics_url = f"http://{join_address(host, http.server_port)}/metrics"

    def _watch(self, stopping: threading.Event) -> None:
        timeout = self.settings.worker_timeout
        while not stopping.wait(min(timeout / 10, 1)):
            for cache in self.registry.caches():
                cache.enforce_deadline(timeout)

    def _close_caches(self) -> None:
        for cache in self.registry.caches():
            with contextlib.suppress(NotFound):
                self.registry.delete(cache.name, Unavailable("the server is stopping"))

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _check_discovery(settings: Settings) -> None:
    if not settings.discovery and settings.health_listen:
        raise InvalidArgument("--health-listen serves health, which --no-discovery leaves out")
    if settings.discovery and not (find_spec("grpc_health") and find_spec("grpc_reflection")):
        raise FailedPrecondition(
            "install grpcio-health-checking and grpcio-reflection, or pass --no-discovery"
        )


def _stop(servers: list[grpc.Server]) -> None:
    for stopped in [server.stop(grace=1) for server in servers]:
        stopped.wait()
