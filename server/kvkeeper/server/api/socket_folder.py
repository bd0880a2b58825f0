"""The folder that holds a server's Unix sockets."""

import contextlib
import fcntl
import os
import socket
import stat
from pathlib import Path

from kvkeeper.ipc.addresses import GRPC_SOCKET, LOCAL_SOCKET
from kvkeeper.ipc.hosts import unix_address
from kvkeeper.v1.errors import FailedPrecondition

_SOCKETS = GRPC_SOCKET, LOCAL_SOCKET
_MOST_PATH_BYTES = 107 - len(f"/{LOCAL_SOCKET}")  # sockaddr_un has room for 107.


class SocketFolder:
    """Only its owner can enter it until `publish`, so a socket is private from its first moment.

    One server holds it at a time, so sockets found in it are stale.
    """

    def __init__(self, path: Path, gid: int | None) -> None:
        self.path, self._gid = path.absolute(), gid
        self._mode = 0o700 if gid is None else 0o750
        if len(bytes(self.path)) > _MOST_PATH_BYTES:
            raise self._error(f"is past a socket's {_MOST_PATH_BYTES} bytes: choose a shorter one")
        with contextlib.ExitStack() as stack:
            try:
                self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, self._fd)
                self._claim()
            except BlockingIOError:
                raise self._error("is another server's: stop it, or choose another") from None
            except OSError as error:
                raise self._error(f"cannot be used ({error.strerror}): choose another") from None
            stack.pop_all()

    def _error(self, problem: str) -> FailedPrecondition:
        return FailedPrecondition(f"--socket-dir {str(self.path)!r} {problem}")

    def _claim(self) -> None:
        entry, folder = self.path.lstat(), os.fstat(self._fd)
        if stat.S_ISLNK(entry.st_mode) and entry.st_uid not in (0, os.geteuid()):
            raise self._error(f"is a link that user {entry.st_uid} can redirect: choose another")
        if folder.st_uid != os.geteuid():
            raise self._error(
                f"belongs to user {folder.st_uid}: choose another, or in a volume a new subfolder"
            )
        fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_right = folder.st_mode & 0o777 == self._mode and self._gid in (None, folder.st_gid)
        # Changing who may enter /tmp or a home folder would do harm.
        is_shared = folder.st_mode & stat.S_ISVTX or set(os.listdir(self._fd)) - set(_SOCKETS)
        if is_shared and not is_right:
            raise self._error("has other uses, so its permissions must stay: name a new subfolder")
        os.fchmod(self._fd, 0o700)
        if self._gid is not None:
            try:
                os.fchown(self._fd, -1, self._gid)
            except (OSError, OverflowError):
                raise self._error(
                    f"cannot go to group {self._gid}: add the server's user to that group"
                ) from None
        self._remove_sockets()

    @property
    def grpc_address(self) -> str:
        return unix_address(self.path / GRPC_SOCKET)

    def listen(self) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(self.path / LOCAL_SOCKET))
        listener.listen(128)
        return listener

    def publish(self) -> None:
        """Call it once both sockets are bound. It fails if the path led elsewhere meanwhile."""
        for name in _SOCKETS:
            os.chmod(name, 0o600 if self._gid is None else 0o660, dir_fd=self._fd)
            if self._gid is not None:
                os.chown(name, -1, self._gid, dir_fd=self._fd)
        os.fchmod(self._fd, self._mode)

    def _remove_sockets(self) -> None:
        for name in _SOCKETS:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=self._fd)

    def close(self) -> None:
        self._remove_sockets()
        os.close(self._fd)
