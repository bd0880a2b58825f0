"""A session's stream of encoded messages, over the local socket or gRPC. It mends itself."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import Any, Protocol, TypeVar

import grpc

from kvkeeper.client.endpoint import Endpoint
from kvkeeper.v1.cache_pb2 import LocalSocket
from kvkeeper.v1.errors import FailedPrecondition, KvkeeperError, Unavailable
from kvkeeper.v1.local_pb2 import Hello
from kvkeeper.v1.step_pb2 import Join, StreamStepsRequest

RECONNECT_SECONDS = 60.0
"""How long a broken network may take to heal."""
_DEAD_SERVER_SECONDS = 0.5
"""How long to try a host that answers, but says that nothing listens."""
_FLUSH_SECONDS = 0.001
_NOTHING_LISTENS = ("Connection refused", "No such file")
_BREAKS = grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN
"""Besides UNAVAILABLE, how gRPC reports a stream that a proxy has reset."""


_Result = TypeVar("_Result")


class _Outage:
    """Paces the attempts to reach a server, and gives up when it is dead."""

    def __init__(self) -> None:
        self._began: float | None = None

    def endure(self, error: Unavailable) -> None:
        if self._began is None:
            self._began = time.monotonic()
            return
        is_dead = any(sign in str(error) for sign in _NOTHING_LISTENS)
        if time.monotonic() - self._began > (
            _DEAD_SERVER_SECONDS if is_dead else RECONNECT_SECONDS
        ):
            raise Unavailable(f"the server is gone: {error}") from None
        time.sleep(0.05)


def persist(call: Callable[..., _Result], *arguments: object) -> _Result:
    """Repeats a call that is safe to repeat, for as long as a stream would try to reconnect."""
    outage = _Outage()
    while True:
        try:
            return call(*arguments)
        except Unavailable as error:
            outage.endure(error)


class _Link(Protocol):
    def send(self, message: bytes) -> None:
        """A break shows in `receive`."""

    def flush(self) -> None:
        """Sees the last message off. A caller that waits next can do without."""

    def receive(self, timeout: float | None) -> bytes | None:
        """None after the timeout. Raises Unavailable on a break."""

    def close(self) -> None: ...


class _LocalLink:
    def __init__(self, endpoint: Endpoint, socket: LocalSocket, join: Join) -> None:
        self._channel = endpoint.connect_local(socket)
        self.send(Hello(join=join).SerializeToString())

    def send(self, message: bytes) -> None:
        try:  # noqa: SIM105 (contextlib.suppress costs a microsecond)
            self._channel.send(message)
        except OSError:
            pass

    def flush(self) -> None:
        pass

    def receive(self, timeout: float | None) -> bytes | None:
        try:
            return self._channel.receive() if self._channel.is_readable(timeout) else None
        except OSError:
            raise Unavailable("the server has closed the local socket") from None

    def close(self) -> None:
        self._channel.close()


class _GrpcLink:
    def __init__(self, endpoint: Endpoint, join: Join) -> None:
        self._outbox: SimpleQueue[tuple[bytes, threading.Lock] | None] = SimpleQueue()
        self._inbox: SimpleQueue[bytes | KvkeeperError] = SimpleQueue()
        self.send(StreamStepsRequest(join=join).SerializeToString())
        try:
            method: Any = endpoint.channel.stream_stream("/kvkeeper.v1.StepService/StreamSteps")
            self._call = method(self._requests())
        except ValueError:
            raise FailedPrecondition("the scheduler's client has been closed") from None
        threading.Thread(target=self._read, args=(endpoint,), daemon=True).start()

    def _requests(self) -> Iterator[bytes]:
        for message, queued in iter(self._outbox.get, None):
            queued.release()
            yield message

    def _read(self, endpoint: Endpoint) -> None:
        try:
            for message in self._call:
                self._inbox.put(message)
            self._inbox.put(Unavailable("the server has ended the stream"))
        except grpc.RpcError as error:
            cause = endpoint.translate(error)
            self._inbox.put(Unavailable(str(cause)) if error.code() in _BREAKS else cause)

    def send(self, message: bytes) -> None:
        self._last_queued = threading.Lock()
        self._last_queued.acquire()
        self._outbox.put((message, self._last_queued))

    def flush(self) -> None:
        # gRPC's sending thread needs the GIL, which a busy caller would keep for another 5 ms.
        if self._last_queued.acquire(timeout=_FLUSH_SECONDS):
            self._last_queued.release()

    def receive(self, timeout: float | None) -> bytes | None:
        try:
            message = self._inbox.get(timeout=timeout)
        except Empty:
            return None
        if isinstance(message, KvkeeperError):
            raise message
        return message

    def close(self) -> None:
        self._outbox.put(None)
        self._call.cancel()


class Connection:
    """One thread may receive while another sends.

    After a break, what is sent is lost until the new stream's `joined` is answered with `resume`.
    """

    def __init__(self, endpoint: Endpoint, join: Join, socket: LocalSocket | None) -> None:
        """`join` is sent again after each break, so keep its header current."""
        self._endpoint, self._join, self._socket = endpoint, join, socket
        self._is_closed = False
        self._outage: _Outage | None = None
        self._link = self._sending = self._connect()

    @property
    def is_local(self) -> bool:
        return isinstance(self._link, _LocalLink)

    def _connect(self) -> _Link:
        if self._socket is not None:
            with contextlib.suppress(Unavailable):
                return _LocalLink(self._endpoint, self._socket, self._join)
        return _GrpcLink(self._endpoint, self._join)

    def send(self, message: bytes) -> None:
        self._sending.send(message)

    def flush(self) -> None:
        self._sending.flush()

    def resume(self) -> bool:
        """Whether the stream is new since the last call, so that unanswered steps must go again."""
        before, self._sending = self._sending, self._link
        return before is not self._sending

    def receive(self, timeout: float | None) -> bytes | None:
        """None if nothing has come, which may be before the timeout."""
        try:
            message = self._link.receive(timeout)
        except Unavailable as error:
            self._reconnect(error)
            return None
        if message is not None:
            self._outage = None
        return message

    def _reconnect(self, error: Unavailable) -> None:
        self._link.close()
        if self._is_closed:
            raise error
        self._outage = self._outage or _Outage()
        self._outage.endure(error)
        self._link = self._connect()
        if self._is_closed:  # By another thread, meanwhile.
            self._link.close()

    def close(self) -> None:
        self._is_closed = True
        self._link.close()
