"""A scheduler's stream of encoded messages, over the local socket or gRPC. It reconnects."""

import contextlib
import time
from collections.abc import Callable
from typing import TypeVar

from kvkeeper.client.transport.endpoint import Endpoint
from kvkeeper.client.transport.links import GrpcLink, Link, LocalLink
from kvkeeper.v1.cache_pb2 import LocalSocket
from kvkeeper.v1.errors import Unavailable
from kvkeeper.v1.step_pb2 import Join

RECONNECT_SECONDS = 60.0
"""How long a broken network may take to heal."""
_DEAD_SERVER_SECONDS = 0.5
"""How long to try a host that answers, but says that nothing listens."""
_LONGEST_WAIT_SECONDS = 3600.0
_NOTHING_LISTENS = ("Connection refused", "No such file")

_Result = TypeVar("_Result")


class _Outage:
    """Paces the attempts to reach a server, and gives up when it is dead."""

    def __init__(self) -> None:
        self._began: float | None = None

    def wait_or_raise(self, error: Unavailable) -> None:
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
            outage.wait_or_raise(error)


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
        return isinstance(self._link, LocalLink)

    def _connect(self) -> Link:
        if self._socket is not None:
            with contextlib.suppress(Unavailable):
                return LocalLink(self._endpoint, self._socket, self._join)
        return GrpcLink(self._endpoint, self._join)

    def send(self, message: bytes) -> None:
        self._sending.send(message)

    def flush(self) -> None:
        self._sending.flush()

    def resume(self) -> bool:
        """Whether the stream is new since the last call, so that unanswered steps must go again."""
        before, self._sending = self._sending, self._link
        return before is not self._sending

    def wait(self, timeout: float | None) -> bool:
        """Whether there is something to receive. A long wait may end early."""
        if timeout is None or timeout > _LONGEST_WAIT_SECONDS:
            timeout = _LONGEST_WAIT_SECONDS
        return self._link.wait(timeout if timeout > 0 else 0)

    def receive(self) -> bytes | None:
        """Waits for a message. None if the stream broke, and a new one has been started."""
        try:
            message = self._link.receive()
        except Unavailable as error:
            self._reconnect(error)
            return None
        self._outage = None
        return message

    def _reconnect(self, error: Unavailable) -> None:
        self._link.close()
        if self._is_closed:
            raise error
        self._outage = self._outage or _Outage()
        self._outage.wait_or_raise(error)
        self._link = self._connect()
        if self._is_closed:  # Another thread has closed it meanwhile.
            self._link.close()

    def close(self) -> None:
        self._is_closed = True
        self._link.close()
