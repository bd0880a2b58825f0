"""Puts a server together, and takes it down.

What imports kernels is imported late: wrong settings are refused first, and at once.
"""

import contextlib
import logging
from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Self

import grpc

from kvkeeper.config.sizes import format_size, parse_size
from kvkeeper.ipc.hosts import join_address
from kvkeeper.server.api.ports import bind, free_address, grpc_server, probe_server, tcp_server
from kvkeeper.server.api.socket_folder import SocketFolder
from kvkeeper.server.api.thread_pool import ThreadPool
from kvkeeper.server.auth.access import Access
from kvkeeper.server.devices import open_device
from kvkeeper.server.settings import Settings
from kvkeeper.server.supervisor import Supervisor
from kvkeeper.server.warm_up import warm_up
from kvkeeper.v1.errors import (
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    Unavailable,
)

if TYPE_CHECKING:
    from kvkeeper.server.api.discovery import Discovery

logger = logging.getLogger(__name__)

_STOP_SECONDS = 1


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
        self._pool, self._supervisor = ThreadPool(), Supervisor(self._stop_serving)
        self._discovery: Discovery | None = None

    def _open_registry(self) -> None:
        settings, device = self.settings, open_device(self.settings.device)
        limit = settings.max_memory
        most_bytes = None if limit is None else parse_size(limit, device.free_bytes)
        logger.info(
            "keeping caches on %s, with %s free",
            device.description,
            format_size(device.free_bytes()),
        )
        warm_up(device)

        from kvkeeper.server.registry import Registry

        self.registry = Registry(device, device.is_cuda or settings.kernels == "triton", most_bytes)

    def start(self) -> None:
        from kvkeeper.server.api.local_socket import LocalListener
        from kvkeeper.server.api.services import Services
        from kvkeeper.server.auth.tickets import Tickets

        stack, access, ports, pool = self._stack, self._access, self._ports, self._pool
        stack.callback(pool.shutdown)
        self.tickets = tickets = Tickets()
        local = LocalListener(self._folder.listen(), self.registry, tickets, access.allows, pool)
        stack.callback(local.close)
        loops = {"local-socket": local.run, "deadlines": self._watch}
        # The socket and the port have a server each, so that
        # callers from the network cannot crowd out local ones.
        servers = [grpc_server(pool)]
        servers[0].add_insecure_port(self._folder.grpc_address)
        self._folder.publish()
        if access.opens_port:
            servers.append(tcp_server(pool, [access]))
            access.address = bind(servers[1], ports["listen"], access.tls)
            self.address = join_address(*access.address)
        services = Services(self.registry, tickets, local.description)
        for server in servers:
            server.add_generic_rpc_handlers(services.handlers())
        stack.callback(_stop, servers)
        stack.callback(self._close_caches)
        if self.settings.discovery:
            self._add_discovery(servers)
        if "metrics_listen" in ports:
            loops["metrics"] = self._open_metrics(*ports["metrics_listen"])
        stack.callback(self._supervisor.stopping.set)
        try:
            for name, loop in loops.items():
                self._supervisor.start(name, loop)
            for server in servers:
                self._supervisor.start_grpc(server)
        except RuntimeError as error:
            raise ResourceExhausted(
                f"{error}: raise the limits on processes and on address space"
            ) from None

    def _add_discovery(self, servers: list[grpc.Server]) -> None:
        from kvkeeper.server.api.discovery import Discovery

        self._discovery = discovery = Discovery()
        for server in servers:
            discovery.add_reflection(server)
        if "health_listen" in self._ports:
            servers.append(probe_server(self._pool))
            self.health_address = join_address(*bind(servers[-1], self._ports["health_listen"]))
        for server in servers:
            discovery.add_health(server)
        self._stack.callback(discovery.announce_stop)

    def _stop_serving(self) -> None:
        """Only health changes. Engines go on as far as they can, since an exit loses the caches."""
        if self._discovery:
            self._discovery.announce_stop()

    def _open_metrics(self, host: str, port: int) -> Callable[[], None]:
        """Returns the loop that serves them."""
        from kvkeeper.server.observability.metrics import metrics_of
        from kvkeeper.server.observability.metrics_server import MetricsServer

        http = MetricsServer((host, port), metrics_of(self.registry, self._access.denials))
        self._stack.callback(http.close)
        self.metrics_url = f"http://{join_address(host, http.port)}/metrics"
        return http.run

    def _watch(self) -> None:
        timeout = self.settings.worker_timeout
        while not self._supervisor.stopping.wait(min(timeout / 10, 1)):
            self._pool.grow()
            self._enforce_deadlines(timeout)

    def _enforce_deadlines(self, timeout: float) -> None:
        for cache in self.registry.caches():
            try:
                cache.session.worker_calls.enforce_deadline(timeout)
            except Exception:  # The other caches still need their deadlines.
                logger.exception("cannot enforce the deadline of cache %r", cache.name)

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
    """Lets calls finish. It does not wait for ever, since a gRPC server's thread may be dead."""
    stops = []
    for server in servers:
        with contextlib.suppress(RuntimeError):  # It is stopping, but has no thread to time that.
            stops.append(server.stop(grace=_STOP_SECONDS))
    for stopped in stops:
        stopped.wait(2 * _STOP_SECONDS)
