"""The folder that holds a server's Unix sockets, and who may use them."""

import fcntl
import logging
import os
import socket
import struct
from pathlib import Path

from kvkeeper.ipc.addresses import GRPC_SOCKET, LOCAL_SOCKET
from kvkeeper.v1.errors import FailedPrecondition

logger = logging.getLogger(__name__)

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


class SocketFolder:
    """Private to its owner. One server holds it at a time, so sockets found in it are stale."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._fd)
            raise FailedPrecondition(f"another server is using {self.path}") from None
        self._remove_sockets()

    @property
    def grpc_address(self) -> str:
        return f"unix:{self.path / GRPC_SOCKET}"

    def listen(self) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(self.path / LOCAL_SOCKET))
        listener.listen(128)
        return listener

    def allows(self, connection: socket.socket) -> bool:
        options = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        _, uid, _ = _CREDENTIALS.unpack(options)
        return uid in (0, os.geteuid())

    def _remove_sockets(self) -> None:
        for name in (GRPC_SOCKET, LOCAL_SOCKET):
            (self.path / name).unlink(missing_ok=True)

    def close(self) -> None:
        self._remove_sockets()
        os.close(self._fd)
