"""A worker's side of the signals that it exchanges with the server."""

import contextlib
import socket
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from kvkeeper.client.transport.fork import ForkGuard
from kvkeeper.ipc.channel import LENGTH, Channel, framed
from kvkeeper.ipc.cuda_lease import send_own_pidfd
from kvkeeper.ipc.signals import (
    BIND,
    BOUND,
    DISMISSED,
    DUMMY,
    DUMMY_READY,
    DUMMY_SHAPE,
    GOODBYE,
    KERNELS,
    LAUNCH,
    READY,
    SIGNAL,
    WANT_KERNELS,
)
from kvkeeper.v1.errors import (
    DeadlineExceeded,
    FailedPrecondition,
    KvkeeperError,
    Unavailable,
    error_for,
)
from kvkeeper.v1.local_pb2 import Hello, Welcome

_ANSWER_SECONDS = 1
"""How long a server may take over a message that it answers at once."""


class WorkerChannel:
    """The connection on which a worker takes frames and reports them done.

    It holds no reference to the `Worker` or its frames, so they can be garbage collected. It then
    tells the server that the worker has left.
    """

    def __init__(self, channel: Channel, poll: float) -> None:
        self._channel = channel
        self.guard = ForkGuard("worker", in_child=channel.socket.close)
        self._leave = weakref.finalize(self, _leave, channel, self.guard)
        self._leave.atexit = False  # A process that exits without closing its worker has failed.
        self.undone: deque[int] = deque()
        """The numbers of the frames that have been taken and not reported."""
        self.synchronize: Callable[[], None] | None = None
        """Waits for a frame's kernels, before its report."""
        self.launch: Callable[[bytes, int], None] | None = None
        """Starts a frame's launches. It is set only if the worker launches for itself."""
        self._early: deque[bytes] = deque()  # Frames that came while an answer was awaited.
        self._last_taken = self._last_reported = 0
        self._is_abandoned = False
        self._is_bound = self._is_binding = False
        # Each frame allows `poll` seconds of polling for the next. So a standby never polls.
        self._poll, self._poll_left = poll, 0.0
        self._end: Callable[[], KvkeeperError] = partial(Unavailable, "the server is gone")
        """Makes the error that every call raises once the connection has ended."""

    def redeem(self, ticket: bytes, deadline: bool) -> tuple[Welcome, list[int]]:
        """Trades a ticket for the descriptors of the cache's memory."""
        try:
            self._channel.send(Hello(ticket=ticket, no_deadline=not deadline).SerializeToString())
            while True:
                message, fds = self._channel.receive_with_fds(4)
                if not (welcome := Welcome.FromString(message)).wants_pidfd:
                    break
                send_own_pidfd(self._channel)
        except OSError as error:
            raise Unavailable(f"the server is gone: {error}") from None
        if welcome.HasField("refused"):
            raise error_for(welcome.refused.code, welcome.refused.message)
        return welcome, fds

    def ask_for_kernels(self, one_at_a_time: bool) -> bytes:
        """Returns the encoded `Kernels`, or nothing if the server does not use Triton.

        With kernels, frames come with their launches from now on. `one_at_a_time` promises that
        this worker reports each frame before it takes the next.
        """
        self._send(SIGNAL.pack(WANT_KERNELS, one_at_a_time, 0))
        return self._await(KERNELS, None)[1]

    def bind(self, digest: bytes) -> None:
        """Tells the server which model this worker runs, and waits for its answer."""
        self._prepare_to_ask()
        self._ask_to_bind(digest)
        self._await_binding(None)

    def next_frame(self, timeout: float | None) -> tuple[int, int, bytes]:
        """Waits for a frame. Returns its buffer index, its step's number and its attachment."""
        self.guard.check()
        if not self._is_bound:
            if not self._is_binding:
                self._ask_to_bind(b"")
            self._await_binding(None if timeout is None else max(timeout, _ANSWER_SECONDS))
        message = self._early.popleft() if self._early else self._wait(timeout)
        kind, buffer_index, number = SIGNAL.unpack_from(message)
        if kind != READY and kind != LAUNCH:
            self._fail(message)
        # Should a launch raise, this frame stays undone, and so no later one can be reported.
        self.undone.append(number)
        self._last_taken, self._poll_left, rest = number, self._poll, SIGNAL.size
        if kind == LAUNCH and self.launch:
            start = rest + LENGTH.size
            rest = start + LENGTH.unpack_from(message, rest)[0]
            self.launch(message[start:rest], buffer_index)
        return buffer_index, number, message[rest:]

    def dummy_frame(self, *shape: int) -> int:
        """Asks for a frame of this `DUMMY_SHAPE`, and returns its buffer index."""
        self._prepare_to_ask()
        self._send(SIGNAL.pack(DUMMY, 0, 0) + DUMMY_SHAPE.pack(*shape))
        return self._await(DUMMY_READY, None)[0]

    def report(self, number: int, signal: bytes) -> None:
        """Sends a frame's DONE signal. A dummy frame has the number 0, and needs none."""
        self.guard.check()
        if not number:
            return
        if not self.undone or self.undone[0] != number:
            raise FailedPrecondition(f"frame {number} is done already, or an earlier one is not")
        if self.synchronize:
            self.synchronize()
        self.undone.popleft()
        self._send(signal)
        self._last_reported = number
        if self._is_abandoned:
            self.abandon()

    def abandon(self) -> None:
        """Says goodbye for a dropped worker, once the frames that it has taken are reported."""
        self.launch, self._is_abandoned = None, True
        if self._last_reported == self._last_taken:
            self._leave()

    def close(self) -> None:
        """Waits until the server hangs up, since it could send this worker a step until then."""
        self.launch = None  # It keeps the cache's memory mapped.
        if not self._leave.detach():
            return
        self._end = partial(Unavailable, "the worker is closed")
        self._early.clear()
        with contextlib.closing(self._channel) as channel, contextlib.suppress(OSError):
            channel.send(SIGNAL.pack(GOODBYE, 0, 0))
            while channel.is_readable(_ANSWER_SECONDS):
                channel.receive()

    def _prepare_to_ask(self) -> None:
        self.guard.check()
        if self._is_binding:
            self._await_binding(None)

    def _ask_to_bind(self, digest: bytes) -> None:
        self._send(SIGNAL.pack(BIND, 0, self._last_taken) + digest)
        self._is_bound, self._is_binding = False, True

    def _await_binding(self, timeout: float | None) -> None:
        frames_are_void, _ = self._await(BOUND, timeout)
        if frames_are_void:
            self._early.clear()
        self._is_bound, self._is_binding = True, False

    def _await(self, expected: int, timeout: float | None) -> tuple[int, bytes]:
        """Returns the value and payload of an answer. Frames that come first are kept for later."""
        while True:
            message = self._wait(timeout)
            kind, value, _ = SIGNAL.unpack_from(message)
            if kind == expected:
                return value, message[SIGNAL.size :]
            if kind != READY and kind != LAUNCH:
                self._fail(message)
            self._early.append(message)

    def _wait(self, timeout: float | None) -> bytes:
        """Receives a message. It polls for as long as it is allowed to, and then sleeps."""
        channel, left, polling = self._channel, timeout, self._poll_left
        if timeout is not None:
            polling = min(polling, timeout)
            left = timeout - polling
        self._poll_left -= polling
        try:
            if (message := channel.poll(polling)) is not None:
                return message
            if channel.is_readable(left):
                return channel.receive()
        except OSError:
            raise self._end() from None
        raise DeadlineExceeded(f"no frame has come in {timeout:g} s")

    def _send(self, message: bytes) -> None:
        try:
            self._channel.send(message)
        except OSError:
            # The server has hung up. Its reason may be among the unread messages.
            while SIGNAL.unpack_from(received := self._wait(None))[0] != DISMISSED:
                pass
            self._fail(received)

    def _fail(self, dismissal: bytes) -> NoReturn:
        code, reason = SIGNAL.unpack_from(dismissal)[1], dismissal[SIGNAL.size :].decode()
        self._end = partial(error_for, code, reason)
        self._early.clear()
        raise self._end()


def _leave(channel: Channel, guard: ForkGuard) -> None:
    """Says goodbye without blocking, because the garbage collector may call it in any thread."""
    if not guard.is_inherited:
        with contextlib.closing(channel), contextlib.suppress(OSError):
            goodbye = framed(SIGNAL.pack(GOODBYE, 0, 0))
            channel.socket.send(goodbye, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
