"""Authentication for the TCP port and the Unix sockets.

The sockets admit the server's own user, root and --socket-group. The TCP port asks for the token
and a client certificate, whichever are set. With neither, it stays on loopback and admits the same
users as the sockets, and it does not open where the kernel cannot name a connection's user.
"""

import hmac
import logging
import socket
import ssl
from collections.abc import Callable
from typing import Any, NoReturn
from urllib.parse import unquote

import grpc

from kvkeeper.ipc.addresses import DEFAULT_ADDRESS
from kvkeeper.ipc.credentials import TOKEN_HEADER, bearer, find_token, read_file
from kvkeeper.ipc.hosts import is_loopback, split_address
from kvkeeper.ipc.users import Users, kernel_names_tcp_owners, tcp_owner, unix_peer
from kvkeeper.server.settings import Settings
from kvkeeper.v1.errors import FailedPrecondition, InvalidArgument

logger = logging.getLogger(__name__)

_HEALTH_CHECK = "/grpc.health.v1.Health/Check"
_BEHAVIOURS = "unary_unary", "unary_stream", "stream_unary", "stream_stream"


class Access(grpc.ServerInterceptor):
    """Refuses unsafe settings when it is made. As an interceptor, it guards the TCP port."""

    def __init__(self, settings: Settings) -> None:
        self.users = Users(settings.socket_group)
        self.tls = _tls_credentials(settings)
        self.denials = {"token": 0, "user": 0}
        self.address = "", 0
        """Where the TCP port is, once it is bound."""
        token = find_token(settings.token_file)
        self._header = bearer(token).encode() if token else None
        is_authenticated = bool(token or settings.tls_client_ca)
        self._checks_users = False
        self.opens_port = bool(settings.listen)
        if not settings.listen:
            return
        if not is_loopback(split_address(settings.listen)[0]):
            if not (self.tls and is_authenticated):
                raise InvalidArgument(
                    f"--listen {settings.listen} would open users' prompts to the network: it "
                    "takes --tls-cert and --tls-key, and also --tls-client-ca or --token-file"
                )
        elif not is_authenticated:
            self._checks_users = True
            self.opens_port = kernel_names_tcp_owners()
            if not self.opens_port:
                _do_without_port(settings.listen)

    def allows(self, connection: socket.socket) -> bool:
        """For a connection to the local socket."""
        uid, gids = unix_peer(connection)
        if not (is_allowed := self.users.include(uid, gids)):
            self._note_denial("user", f"user {uid}")
        return is_allowed

    def intercept_service(
        self, continuation: Callable[..., Any], handler_call_details: grpc.HandlerCallDetails
    ) -> Any:
        handler = continuation(handler_call_details)
        if handler_call_details.method == _HEALTH_CHECK:
            return handler
        if self._header:
            given: Any = dict(handler_call_details.invocation_metadata).get(TOKEN_HEADER, "")
            if not hmac.compare_digest(given.encode(), self._header):
                # A streaming handler runs before the request's body is read.
                return grpc.stream_stream_rpc_method_handler(self._ask_for_token)
        if self._checks_users and handler:
            name = next(name for name in _BEHAVIOURS if getattr(handler, name))
            return handler._replace(**{name: self._for_users_only(getattr(handler, name))})
        return handler

    def _ask_for_token(self, _: object, context: grpc.ServicerContext) -> NoReturn:
        self._note_denial("token", unquote(context.peer()))
        context.abort(
            grpc.StatusCode.UNAUTHENTICATED,
            "the token is missing or wrong: set KVKEEPER_TOKEN_FILE or KVKEEPER_TOKEN",
        )

    def _for_users_only(self, behaviour: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(request: object, context: grpc.ServicerContext) -> Any:
            uid = tcp_owner(split_address(unquote(context.peer()).partition(":")[2]), self.address)
            if uid is None or not self.users.include(uid, None):
                self._note_denial("user", "a closed connection" if uid is None else f"user {uid}")
                context.abort(
                    grpc.StatusCode.PERMISSION_DENIED,
                    "this server is another user's: it takes --socket-group or --token-file",
                )
            return behaviour(request, context)

        return guarded

    def _note_denial(self, reason: str, who: str) -> None:
        count = self.denials[reason] = self.denials[reason] + 1
        if count.bit_count() == 1:  # It logs ever more rarely, so nobody can flood the log.
            logger.warning("denied %s by the %s check (denial %d)", who, reason, count)


def _do_without_port(listen: str) -> None:
    """The socket folder can stand in for the default port, but not for one that was asked for."""
    problem = "this kernel does not say who connects over loopback"
    if listen != DEFAULT_ADDRESS:
        raise FailedPrecondition(
            f"--listen {listen} would let every local user in, as {problem}: "
            "add --token-file, or pass --listen none and use the socket folder"
        )
    logger.warning(
        "%s, so %s stays closed: set --token-file, or use the socket folder", problem, listen
    )


def _tls_credentials(settings: Settings) -> grpc.ServerCredentials | None:
    cert, key, client_ca = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if not (cert or key or client_ca):
        return None
    if not (cert and key):
        raise InvalidArgument("TLS takes both --tls-cert and --tls-key")
    pair = read_file(key, "--tls-key"), read_file(cert, "--tls-cert")
    roots = read_file(client_ca, "--tls-client-ca") if client_ca else None
    # gRPC would only say that it could not bind.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        needed = "--tls-cert and --tls-key must be a PEM certificate and its unencrypted key"
        context.load_cert_chain(cert, key, password="")
        if client_ca:
            needed = "--tls-client-ca must hold PEM certificates"
            context.load_verify_locations(client_ca)
    except OSError as error:
        raise InvalidArgument(f"{needed}: {error}") from None
    return grpc.ssl_server_credentials([pair], roots, require_client_auth=bool(client_ca))
