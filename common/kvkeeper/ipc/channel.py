"""Messages on a Unix stream socket. Each is sent as its length and then its bytes."""

import contextlib
import ctypes
import os
import select
import socket
import struct
import time

from kvkeeper.config.limits import MAX_MESSAGE_BYTES, check_limit

LENGTH = struct.Struct("<I")
_READ_BYTES = 1 << 16
_QUIETLY, _AT_ONCE = int(socket.MSG_NOSIGNAL), int(socket.MSG_DONTWAIT)
_yield_core = ctypes.CDLL(None).sched_yield  # os.sched_yield keeps the GIL in older Pythons.


def framed(message: bytes) -> bytes:
    return LENGTH.pack(len(message)) + message


def check_message_size(nbytes: int) -> None:
    if nbytes > MAX_MESSAGE_BYTES:
        check_limit("a message's size", nbytes, "MAX_MESSAGE_BYTES")


class Channel:
    """One thread may receive while another sends."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._buffer = bytearray()
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)

    def send(self, message: bytes) -> None:
        self.socket.sendall(LENGTH.pack(len(message)) + message, _QUIETLY)

    def receive(self, flags: int = 0) -> bytes:
        """Returns the next message, or raises ConnectionError once the peer has closed.

        `flags` apply only to the first read, so a message that has begun is always read to its end.
        """
        buffer = self._buffer
        if not buffer:
            data = self.socket.recv(_READ_BYTES, flags)
            if len(data) >= 4 and LENGTH.unpack_from(data)[0] == len(data) - 4:
                return data[4:]
            buffer += data
        while True:
            if len(buffer) >= 4:
                end = 4 + LENGTH.unpack_from(buffer)[0]
                check_message_size(end - 4)
                if len(buffer) >= end:
                    message = bytes(buffer[4:end])
                    del buffer[:end]
                    return message
            if not (data := self.socket.recv(_READ_BYTES)):
                raise ConnectionError("the peer has closed the socket")
            buffer += data

    def poll(self, seconds: float) -> bytes | None:
        """Spins until a message comes, or returns None after `seconds`.

        Spinning saves the time of a wake-up. It yields the core to any thread that wants it.
        """
        deadline = 0.0
        while True:
            try:
                return self.receive(_AT_ONCE)
            except BlockingIOError:
                deadline = deadline or time.monotonic() + seconds
                if time.monotonic() >= deadline:
                    return None
                _yield_core()

    def is_readable(self, timeout: float | None) -> bool:
        """Waits for the start of a message, or for the end of the connection."""
        return timeout is None or bool(self._buffer or self._poller.poll(1000 * timeout))

    def send_with_fds(self, message: bytes, fds: list[int]) -> None:
        """The peer must have read everything before, and read this with `receive_with_fds`."""
        socket.send_fds(self.socket, [framed(message)], fds, socket.MSG_NOSIGNAL)

    def receive_with_fds(self, most_fds: int) -> tuple[bytes, list[int]]:
        data, fds, _, _ = socket.recv_fds(self.socket, _READ_BYTES, most_fds)
        with contextlib.ExitStack() as undo:
            for fd in fds:
                undo.callback(os.close, fd)
                os.set_inheritable(fd, False)
            self._buffer += data
            message = self.receive()
            undo.pop_all()
        return message, fds

    def shut_down(self, how: int = socket.SHUT_RDWR) -> None:
        """Wakes any thread that waits on the socket. The peer sees it even if a fork shares it."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(how)

    def close(self) -> None:
        self.shut_down()
        self.socket.close()
