"""A gRPC channel to a server, with TLS and the token where they apply."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import grpc

from kvkeeper.client.transport.fork import leak
from kvkeeper.ipc.credentials import TOKEN_HEADER, bearer, checked_token, find_token, read_file
from kvkeeper.ipc.hosts import is_loopback, split_address
from kvkeeper.v1.errors import InvalidArgument

File = str | os.PathLike[str] | None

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


@dataclass(frozen=True)
class Credentials:
    """What is not given comes from the variable of its name, such as KVKEEPER_TLS_CA."""

    tls_ca: File = None
    client_cert: File = None
    client_key: File = None
    token_file: File = None
    token: str | None = field(default=None, repr=False)

    def path(self, name: str) -> File:
        return getattr(self, name) or os.environ.get(f"KVKEEPER_{name.upper()}")

    def pem(self, name: str) -> bytes | None:
        if not (path := self.path(name)):
            return None
        if b"-----BEGIN " not in (content := read_file(path, name)):
            raise InvalidArgument(f"{name} {os.fspath(path)!r} is not a PEM file")
        return content

    @property
    def asks_for_tls(self) -> bool:
        return any(map(self.path, ("tls_ca", "client_cert", "client_key")))

    def find_token(self) -> str | None:
        if self.token is not None:
            return checked_token(self.token, "token")
        return find_token(self.path("token_file"))


@functools.cache
def _keep_grpc_running() -> None:
    """Opens a channel that is never used or closed.

    When its last channel closes, gRPC shuts down in the background. A child that is forked
    meanwhile inherits a held lock, and hangs when it makes a channel.
    """
    leak(grpc.insecure_channel(f"unix:{os.devnull}"))


def open_channel(
    address: str, credentials: Credentials, timeout: float | None, relay: str = ""
) -> grpc.Channel:
    """Past loopback it is always TLS, so neither a token nor a prompt travels in the clear.

    `relay` is the address of a relay that leads to `address`, without TLS.
    """
    _keep_grpc_running()
    if address.startswith("unix:"):
        channel, token = grpc.insecure_channel(address, _OPTIONS), None
    else:
        token = credentials.find_token()
        channel = (
            grpc.insecure_channel(relay, _OPTIONS) if relay else _tcp_channel(address, credentials)
        )
    return grpc.intercept_channel(channel, _Calls(token, timeout)) if token or timeout else channel


def _tcp_channel(address: str, credentials: Credentials) -> grpc.Channel:
    host, _ = split_address(address)
    roots, key, cert = map(credentials.pem, ("tls_ca", "client_key", "client_cert"))
    if bool(key) != bool(cert):
        raise InvalidArgument("a client certificate takes both client_cert and client_key")
    if is_loopback(host) and not (roots or cert):
        return grpc.insecure_channel(address, _OPTIONS)
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(roots, key, cert), _OPTIONS)


class _Calls(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    """Adds the token to every call, and the timeout to all but the stream of steps."""

    def __init__(self, token: str | None, timeout: float | None) -> None:
        self._metadata = [(TOKEN_HEADER, bearer(token))] if token else None
        self._timeout = timeout

    def intercept_unary_unary(
        self, continuation: Callable[..., Any], client_call_details: Any, request: Any
    ) -> Any:
        details = client_call_details._replace(metadata=self._metadata, timeout=self._timeout)
        return continuation(details, request)

    intercept_unary_stream = intercept_unary_unary

    def intercept_stream_stream(
        self, continuation: Callable[..., Any], client_call_details: Any, request_iterator: Any
    ) -> Any:
        return continuation(client_call_details._replace(metadata=self._metadata), request_iterator)
