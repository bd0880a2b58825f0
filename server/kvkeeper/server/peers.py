"""Sends messages to a peer, which is a scheduler or a worker, without ever waiting for it."""

import logging
import socket
import threading
from collections import deque
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Protocol

from kvkeeper.config.limits import MAX_STEPS_AHEAD
from kvkeeper.ipc.channel import Channel, framed
from kvkeeper.v1.errors import KvkeeperError
from kvkeeper.v1.step_pb2 import StepRefused, StreamStepsResponse

logger = logging.getLogger(__name__)

_MOST_UNREAD = 8 * MAX_STEPS_AHEAD
"""A peer with this many unread messages keeps asking and never reads, so it is cut off."""

_AT_ONCE = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


class Peer(Protocol):
    def send(self, message: bytes) -> None:
        """Never blocks and never raises: a broken connection shows on its reading side."""

    def close(self) -> None: ...


def refused(error: KvkeeperError, number: int = 0) -> StepRefused:
    return StepRefused(number=number, code=error.code.value[0], message=str(error))


def hang_up(scheduler: Peer, error: KvkeeperError) -> None:
    scheduler.send(StreamStepsResponse(closed=refused(error)).SerializeToString())
    scheduler.close()


class SocketPeer:
    """Writes at once. Only what the socket will not take goes to a thread."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._lock = threading.RLock()
        self._backlog: deque[bytes] = deque()
        self._drainer: threading.Thread | None = None
        self._is_parting = False

    def send(self, message: bytes) -> None:
        data = framed(message)
        with self._lock:
            if not self._backlog:
                try:
                    sent = self.channel.socket.send(data, _AT_ONCE)
                except BlockingIOError:
                    sent = 0
                except OSError:
                    return
                if sent < len(data):
                    self._start_draining(data[sent:])
            elif len(self._backlog) < _MOST_UNREAD:
                self._backlog.append(data)
            else:
                self.close()

    def send_last(self, message: bytes) -> None:
        """Stops listening. The message overtakes all that is unsent, and waits to be read."""
        with self._lock:
            while len(self._backlog) > 1:  # The first is on its way.
                self._backlog.pop()
            self.send(message)
            self._is_parting = bool(self._backlog)
            self.channel.shut_down(socket.SHUT_RD if self._is_parting else socket.SHUT_RDWR)

    def _start_draining(self, data: bytes) -> None:
        drainer = threading.Thread(target=self._drain, daemon=True)
        self._backlog.append(data)
        try:
            drainer.start()
        except RuntimeError as error:
            logger.warning("cut off a peer that is slow to read: %s", error)
            self._backlog.clear()
            self.close()
        else:
            self._drainer = drainer

    def _drain(self) -> None:
        more = True
        while more:
            try:
                self.channel.socket.sendall(self._backlog[0], socket.MSG_NOSIGNAL)
            except OSError:
                self.close()
            with self._lock:
                self._backlog.popleft()
                more = bool(self._backlog)
                if self._is_parting and not more:
                    self.close()

    def close(self) -> None:
        with self._lock:
            self.channel.shut_down()

    def release(self) -> None:
        """Frees the descriptor while no thread is using it: the next peer gets its number."""
        if not self._is_parting:
            self.close()
        if self._drainer:
            self._drainer.join()
        with self._lock:
            self.channel.close()


class QueuePeer:
    """For a gRPC handler, which takes the messages by iterating."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[bytes | None] = SimpleQueue()
        self._is_closed = False

    def send(self, message: bytes) -> None:
        if self._queue.qsize() >= _MOST_UNREAD:
            self.close()
        elif not self._is_closed:
            self._queue.put(message)

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._queue.put(None)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._queue.get, None)
