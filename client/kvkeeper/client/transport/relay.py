"""Carries gRPC's connections over sockets that the client has opened, and so could check.

gRPC connects again whenever it likes, and does not show its sockets. So it is given the address
of a relay in this process instead.
"""

import contextlib
import secrets
import socket
import threading
from collections.abc import Callable

from kvkeeper.client.transport.fork import ForkGuard
from kvkeeper.ipc.users import Users, unix_peer
from kvkeeper.v1.errors import KvkeeperError

_READ_BYTES = 1 << 18


class Relay:
    def __init__(self, connect: Callable[[], socket.socket]) -> None:
        """`connect` makes each connection to the server, or raises the reason why there is none."""
        name = f"kvkeeper-{secrets.token_hex(16)}"
        self.address = f"unix-abstract:{name}"
        self.failure: KvkeeperError | None = None
        """Why the last attempt to connect failed, if it did. gRPC sees only a closed socket."""
        self._connect, self._closed = connect, threading.Event()
        self._listener = socket.create_server(f"\0{name}", family=socket.AF_UNIX)
        self._guard = ForkGuard("relay", in_child=self._listener.close)
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        with self._listener:
            while not self._closed.is_set():
                try:
                    near, _ = self._listener.accept()
                    threading.Thread(target=self._carry, args=(near,), daemon=True).start()
                except (OSError, RuntimeError):  # Closed, or out of descriptors or threads for now.
                    self._closed.wait(0.01)

    def _carry(self, near: socket.socket) -> None:
        with near:
            # Anyone can reach an abstract socket, and the server would take them for this user.
            if not Users(None).include(*unix_peer(near)):
                return
            try:
                far = self._connect()
            except KvkeeperError as error:
                self.failure = error
                _shut_down(near)
                return
            self.failure = None
            with far:
                answers = threading.Thread(target=_copy, args=(far, near), daemon=True)
                answers.start()
                _copy(near, far)
                answers.join()

    def close(self) -> None:
        """Each connection ends when gRPC closes it."""
        if not self._guard.is_inherited:
            self._closed.set()
            _shut_down(self._listener)


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(_READ_BYTES):
            sink.sendall(data, socket.MSG_NOSIGNAL)
    _shut_down(sink)


def _shut_down(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
