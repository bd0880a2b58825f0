"""TCP ports, and the gRPC servers behind them."""

import resource
import socket
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor

import grpc

from kvkeeper.config.limits import MAX_CONNECTIONS, MAX_MESSAGE_BYTES
from kvkeeper.ipc.hosts import join_address, split_address
from kvkeeper.v1.errors import FailedPrecondition

_GRPC_OPTIONS = {
    "grpc.so_reuseport": 0,  # Else a second server would silently share the port.
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 100,
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
}
_PROBE_OPTIONS = {"grpc.max_receive_message_length": 1024, "grpc.max_connection_idle_ms": 10_000}


def free_address(flag: str, address: str) -> tuple[str, int]:
    """The IP address and port, once they have proved free. gRPC does not say why a bind fails."""
    host, port = split_address(address)
    host = "127.0.0.1" if host == "localhost" else host
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.socket(family) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind((host, port))
            return trial.getsockname()[0], port
    except OSError as error:
        raise FailedPrecondition(
            f"{flag} {address}: {error.strerror}; choose another address, or none"
        ) from None


def grpc_server(
    pool: Executor,
    interceptors: Sequence[grpc.ServerInterceptor] = (),
    options: Mapping[str, int] | None = None,
) -> grpc.Server:
    return grpc.server(
        pool,  # type: ignore[arg-type]
        interceptors=list(interceptors),
        options=list({**_GRPC_OPTIONS, **(options or {})}.items()),
        maximum_concurrent_rpcs=MAX_CONNECTIONS,
    )


def tcp_server(pool: Executor, interceptors: Sequence[grpc.ServerInterceptor]) -> grpc.Server:
    return grpc_server(pool, interceptors, _connection_limits())


def probe_server(pool: Executor) -> grpc.Server:
    return grpc_server(pool, options=_connection_limits() | _PROBE_OPTIONS)


def _connection_limits() -> dict[str, int]:
    """Anyone may connect to a TCP port, and must not take the descriptors that workers need."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return {
        "grpc.max_allowed_incoming_connections": descriptors // 4,
        "grpc.server_handshake_timeout_ms": 20_000,
    }


def bind(
    server: grpc.Server, address: tuple[str, int], tls: grpc.ServerCredentials | None = None
) -> tuple[str, int]:
    """Returns the address with the port that 0 stood for."""
    text = join_address(*address)
    try:
        port = server.add_secure_port(text, tls) if tls else server.add_insecure_port(text)
    except RuntimeError:
        raise FailedPrecondition(f"cannot listen on {text}: choose another address") from None
    return address[0], port
