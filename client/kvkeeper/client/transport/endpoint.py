"""How a client reaches a server: the gRPC channel, and the local socket beside it."""

import contextlib
import os
import socket
import weakref
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

import grpc

from kvkeeper.client.transport import fork
from kvkeeper.client.transport.default_server import DefaultServer
from kvkeeper.client.transport.grpc_channel import Credentials, open_channel
from kvkeeper.client.transport.relay import Relay
from kvkeeper.ipc.addresses import DEFAULT_ADDRESS, GRPC_SOCKET, LOCAL_SOCKET
from kvkeeper.ipc.channel import Channel
from kvkeeper.ipc.hosts import unix_address
from kvkeeper.v1 import cache_pb2_grpc, step_pb2_grpc
from kvkeeper.v1.cache_pb2 import LocalSocket
from kvkeeper.v1.errors import DeadlineExceeded, KvkeeperError, Unavailable, error_for

_GREETING_SECONDS = 5


class Endpoint:
    def __init__(
        self,
        address: str | os.PathLike[str] | None,
        credentials: Credentials,
        timeout: float | None,
    ) -> None:
        fork.check_grpc()
        self._relay: Relay | None = None
        address = address or os.environ.get("KVKEEPER_ADDRESS") or self._default(credentials)
        if isinstance(address, os.PathLike) or address.startswith(("/", ".")):
            address = unix_address(Path(address, GRPC_SOCKET))
        self.address = address
        relay = self._relay.address if self._relay else ""
        self.channel = open_channel(address, credentials, timeout, relay)
        self._guard = fork.ForkGuard("client", in_child=partial(fork.leak, self.channel))
        self.caches: Any = cache_pb2_grpc.CacheServiceStub(self.channel)
        self.index: Any = cache_pb2_grpc.IndexServiceStub(self.channel)
        self.steps: Any = step_pb2_grpc.StepServiceStub(self.channel)

    def _default(self, credentials: Credentials) -> str | Path:
        if credentials.asks_for_tls:  # The server's certificate then says whose it is.
            return DEFAULT_ADDRESS
        server = DefaultServer()
        if isinstance(server.address, str):
            self._relay = Relay(server.connect)
            # Not at exit, when another handler may still make calls.
            weakref.finalize(self, self._relay.close).atexit = False
        return server.address

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        """Goes around each call. It raises gRPC's failures as kvkeeper's, and refuses a child."""
        self._guard.check()
        call = object()
        try:
            fork.grpc_calls.add(call)
            yield
        except grpc.RpcError as error:
            raise self.translate(error) from None
        finally:
            fork.grpc_calls.discard(call)

    def translate(self, error: grpc.RpcError) -> KvkeeperError:
        if error.code() is grpc.StatusCode.UNAVAILABLE:
            if self._relay and (failure := self._relay.failure):
                return type(failure)(*failure.args)
            return Unavailable(
                f"cannot reach a kvkeeper server at {self.address}: {error.details()}"
            )
        if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
            return DeadlineExceeded(f"no answer in time from {self.address}: {error.details()}")
        return error_for(error.code().value[0], error.details() or error.code().name)

    def connect_local(self, local: LocalSocket) -> Channel:
        """Says nothing before the socket has proved to be the same server's as gRPC reached."""
        path = local.path
        if self.address.startswith("unix:"):  # The folder may be mounted elsewhere here.
            beside = os.fsdecode(unquote_to_bytes(urlsplit(self.address).path))
            path = str(Path(beside).with_name(LOCAL_SOCKET))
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
        if not self._guard.is_inherited:
            self.channel.close()
            if self._relay:
                self._relay.close()
