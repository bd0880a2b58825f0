"""How a client reaches a server: the gRPC channel, and the local socket beside it."""

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc

from kvkeeper.ipc.addresses import DEFAULT_ADDRESS, GRPC_SOCKET, LOCAL_SOCKET
from kvkeeper.ipc.channel import Channel
from kvkeeper.v1 import cache_pb2_grpc, step_pb2_grpc
from kvkeeper.v1.cache_pb2 import LocalSocket
from kvkeeper.v1.errors import KvkeeperError, Unavailable, error_for

_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # Or a new client would inherit an old one's back-off.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 200),
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_GREETING_SECONDS = 5


class Endpoint:
    def __init__(self, address: str | os.PathLike[str] | None) -> None:
        address = os.fspath(address or os.environ.get("KVKEEPER_ADDRESS") or DEFAULT_ADDRESS)
        if address.startswith(("/", ".")):
            address = f"unix:{Path(address, GRPC_SOCKET)}"
        self.address = address
        self.channel = grpc.insecure_channel(address, _OPTIONS)
        self.caches: Any = cache_pb2_grpc.CacheServiceStub(self.channel)
        self.index: Any = cache_pb2_grpc.IndexServiceStub(self.channel)
        self.steps: Any = step_pb2_grpc.StepServiceStub(self.channel)

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        """Raises gRPC's failures as kvkeeper's."""
        try:
            yield
        except grpc.RpcError as error:
            raise self.translate(error) from None

    def translate(self, error: grpc.RpcError) -> KvkeeperError:
        if error.code() is grpc.StatusCode.UNAVAILABLE:
            return Unavailable(
                f"cannot reach a kvkeeper server at {self.address}: {error.details()}"
            )
        return error_for(error.code().value[0], error.details() or error.code().name)

    def connect_local(self, local: LocalSocket) -> Channel:
        """Says nothing before the socket has proved to be the same server's as gRPC reached."""
        path = local.path
        if self.address.startswith(
            "unix:"
        ):  # The folder may be mounted elsewhere than the server's.
            path = str(Path(self.address.removeprefix("unix:")).with_name(LOCAL_SOCKET))
        channel = Channel(socket.socket(socket.AF_UNIX))
        try:
            channel.socket.settimeout(_GREETING_SECONDS)
            channel.socket.connect(path)
            if channel.receive() != local.greeting:
                raise ConnectionError("it is another server's")
        except (OSError, KvkeeperError) as error:
            channel.close()
            raise Unavailable(
                f"cannot use the server's local socket {path!r} ({error}): it takes the server's "
                "host, its socket folder, and its user or socket group"
            ) from None
        channel.socket.settimeout(None)
        return channel

    def close(self) -> None:
        self.channel.close()
