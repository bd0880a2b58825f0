"""The server of a client that is given no address, and the check of its user.

Any user can take the default port while it is free, and would then be sent prompts and tokens.
"""

import os
import socket
import stat
import time
from pathlib import Path

from kvkeeper.ipc.addresses import DEFAULT_ADDRESS, default_socket_folder
from kvkeeper.ipc.hosts import split_address
from kvkeeper.ipc.users import Users, kernel_names_tcp_owners, tcp_owner
from kvkeeper.v1.errors import PermissionDenied, Unavailable

_GROUP_VARIABLE = "KVKEEPER_SOCKET_GROUP"
_ACCEPT_SECONDS = 20  # As long as gRPC waits for a connection.
_GLANCE_SECONDS = 0.02


class DefaultServer:
    """It may be this user's, root's, or a member's of the group in KVKEEPER_SOCKET_GROUP."""

    def __init__(self) -> None:
        self._users = Users(os.environ.get(_GROUP_VARIABLE), _GROUP_VARIABLE)
        self.address = DEFAULT_ADDRESS if kernel_names_tcp_owners() else self._trusted_folder()
        """The default port, which `connect` checks each time, or else the default socket folder."""

    def connect(self) -> socket.socket:
        try:
            connection = socket.create_connection(split_address(DEFAULT_ADDRESS), _ACCEPT_SECONDS)
            try:
                self._check(_owner(connection), f"the server at {DEFAULT_ADDRESS}")
            except BaseException:
                connection.close()
                raise
        except OSError as error:
            raise Unavailable(
                f"cannot reach a kvkeeper server at {DEFAULT_ADDRESS}: {error}"
            ) from None
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def _trusted_folder(self) -> Path:
        folder = default_socket_folder()
        what = f"the socket folder {str(folder)!r}"
        try:
            # The server may start later, and until then another user could make the folder.
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            link, target = folder.lstat(), folder.stat()
        except OSError as error:
            raise Unavailable(f"cannot use {what}: {error.strerror}") from None
        self._check(link.st_uid, what)
        self._check(target.st_uid, what)
        if target.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionDenied(f"other users can write to {what}: give it mode 0700")
        return folder

    def _check(self, uid: int | None, what: str) -> None:
        if uid is None or not self._users.include(uid, None):
            who = "an unknown user" if uid is None else f"user {uid}"
            raise PermissionDenied(
                f"{what} belongs to {who}, so nothing was sent: to use it, name it in "
                f"KVKEEPER_ADDRESS, or a group of that user in {_GROUP_VARIABLE}"
            )


def _owner(connection: socket.socket) -> int | None:
    """The user at the far end. The kernel names one only once the server has accepted."""
    ends = connection.getpeername(), connection.getsockname()
    deadline = time.monotonic() + _ACCEPT_SECONDS
    connection.settimeout(_GLANCE_SECONDS)
    while (uid := tcp_owner(*ends)) is None:
        try:
            if not connection.recv(1, socket.MSG_PEEK):
                raise ConnectionError("it has closed the connection")
            return tcp_owner(*ends)  # It has spoken, so it has accepted.
        except TimeoutError:
            if time.monotonic() > deadline:
                raise
    return uid
