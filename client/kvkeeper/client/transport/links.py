"""The two kinds of stream that carry a scheduler's messages: the local socket, and gRPC."""

import socket
import threading
from collections import deque
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any, Protocol

import grpc

from kvkeeper.client.transport import fork
from kvkeeper.client.transport.endpoint import Endpoint
from kvkeeper.ipc.channel import framed
from kvkeeper.v1.cache_pb2 import LocalSocket
from kvkeeper.v1.errors import FailedPrecondition, KvkeeperError, Unavailable
from kvkeeper.v1.local_pb2 import Hello
from kvkeeper.v1.step_pb2 import Join, StreamStepsRequest

_FLUSH_SECONDS = 0.001
_AT_ONCE = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_BREAKS = grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN
"""Besides UNAVAILABLE, how gRPC reports a stream that a proxy has reset."""


class Link(Protocol):
    def send(self, message: bytes) -> None:
        """Never waits for the server. A break shows in `receive`."""

    def flush(self) -> None:
        """Lets the thread that sends the last message run. A caller that waits can do without."""

    def wait(self, timeout: float) -> bool:
        """Whether there is something to receive. It takes nothing, so a signal loses nothing."""

    def receive(self) -> bytes:
        """Waits for the next message. Raises Unavailable on a break."""

    def close(self) -> None: ...


class LocalLink:
    def __init__(self, endpoint: Endpoint, local: LocalSocket, join: Join) -> None:
        self._channel = channel = endpoint.connect_local(local)
        self._guard = fork.ForkGuard("socket", in_child=channel.socket.close)
        self._writer: threading.Thread | None = None
        self.send(Hello(join=join).SerializeToString())

    def send(self, message: bytes) -> None:
        data, writer = framed(message), self._writer
        if writer is None or not writer.is_alive():
            self._writer = None
            try:
                sent = self._channel.socket.send(data, _AT_ONCE)
            except BlockingIOError:
                sent = 0
            except OSError as error:
                self._raise_unless_broken(error)
                return
            if sent == len(data):
                return
            data = data[sent:]
        self._writer = threading.Thread(target=self._write, args=(writer, data), daemon=True)
        self._writer.start()

    def _write(self, before: threading.Thread | None, data: bytes) -> None:
        """Writes what the socket would not take at once, after the messages before it."""
        if before:
            before.join()
        try:
            self._channel.socket.sendall(data, socket.MSG_NOSIGNAL)
        except OSError:
            self._channel.shut_down()

    def flush(self) -> None:
        pass

    def wait(self, timeout: float) -> bool:
        return self._channel.is_readable(timeout)

    def receive(self) -> bytes:
        try:
            return self._channel.receive()
        except OSError as error:
            self._raise_unless_broken(error)
            raise Unavailable("the server has closed the local socket") from None

    def _raise_unless_broken(self, error: OSError) -> None:
        """The TimeoutError of a caller's alarm is an OSError too, and must reach the caller."""
        if not isinstance(error, ConnectionError) and self._channel.socket.fileno() >= 0:
            raise error
        self._channel.shut_down()

    def close(self) -> None:
        self._channel.close()


class GrpcLink:
    def __init__(self, endpoint: Endpoint, join: Join) -> None:
        self._outbox: SimpleQueue[tuple[bytes, threading.Lock] | None] = SimpleQueue()
        self._inbox: deque[bytes | KvkeeperError] = deque()
        self._arrival = threading.Lock()  # Each arrival unlocks it.
        self.send(StreamStepsRequest(join=join).SerializeToString())
        try:
            method: Any = endpoint.channel.stream_stream("/kvkeeper.v1.StepService/StreamSteps")
            self._call = method(self._requests())
        except ValueError:
            raise FailedPrecondition("the scheduler's client has been closed") from None
        fork.grpc_calls.add(self)
        threading.Thread(target=self._read, args=(endpoint,), daemon=True).start()

    def _requests(self) -> Iterator[bytes]:
        for message, queued in iter(self._outbox.get, None):
            queued.release()
            yield message

    def _read(self, endpoint: Endpoint) -> None:
        try:
            for message in self._call:
                self._deliver(message)
            self._deliver(Unavailable("the server has ended the stream"))
        except grpc.RpcError as error:
            cause = endpoint.translate(error)
            self._deliver(Unavailable(str(cause)) if error.code() in _BREAKS else cause)
        finally:
            fork.grpc_calls.discard(self)

    def _deliver(self, message: bytes | KvkeeperError) -> None:
        self._inbox.append(message)
        if self._arrival.locked():
            self._arrival.release()

    def send(self, message: bytes) -> None:
        self._last_queued = threading.Lock()
        self._last_queued.acquire()
        self._outbox.put((message, self._last_queued))

    def flush(self) -> None:
        # gRPC's sending thread needs the GIL, which a busy caller would keep for another 5 ms.
        if self._last_queued.acquire(timeout=_FLUSH_SECONDS):
            self._last_queued.release()

    def wait(self, timeout: float) -> bool:
        while not self._inbox and self._arrival.acquire(timeout=timeout):
            pass
        return bool(self._inbox)

    def receive(self) -> bytes:
        while not self._inbox:
            self._arrival.acquire()
        if isinstance(message := self._inbox.popleft(), KvkeeperError):
            raise message
        return message

    def close(self) -> None:
        self._outbox.put(None)
        self._call.cancel()
        fork.grpc_calls.discard(self)
