"""The blocking scheduler client."""

import time
from collections.abc import Callable, Collection
from typing import Self

from kvkeeper.client.index import Index
from kvkeeper.client.scheduler.protocol import SchedulerProtocol, Sent
from kvkeeper.client.step import EpochEnded, LiveRequest, Step, StepResult

TIMEOUT_SECONDS = 300.0
"""How long a result is waited for by default: longer than a server waits for a hung worker."""


class Pending(Sent):
    """A step that has been sent."""

    def __init__(self, scheduler: "Scheduler") -> None:
        self._scheduler = scheduler

    def done(self, timeout: float | None = 0) -> bool:
        """Whether the step has been answered, waiting this long for it."""
        return self._scheduler._wait(lambda: self.outcome is not None, timeout)

    def result(self, timeout: float | None = TIMEOUT_SECONDS) -> StepResult:
        """Raises the step's refusal or EpochEnded. After DeadlineExceeded it is still pending."""
        self.done(timeout)
        return self._scheduler._protocol.take(self)


class Scheduler:
    """A cache's one scheduler, for one thread. Get it from `Client.scheduler`.

    When a step fails, so do those submitted behind it, until one's `result` has raised.

    After an exception from a signal's handler, the interrupted step has applied whole or not at
    all. Later steps get their own results, or an error that says to open a new scheduler.
    """

    def __init__(self, protocol: SchedulerProtocol) -> None:
        self._protocol = protocol
        self.config = protocol.config
        """With every default filled in."""

    @property
    def live(self) -> Collection[str]:
        """The requests' ids, as of the last step submitted."""
        return self._protocol.encoder.rows.keys()

    @property
    def is_local(self) -> bool:
        """Whether steps go over the local socket, and not gRPC."""
        return self._protocol.connection.is_local

    def submit(self, step: Step) -> Pending:
        """Sends a step. It waits only while the server's queue is full."""
        pending = self._send(step)
        self._protocol.connection.flush()
        return pending

    def run(self, step: Step, timeout: float | None = TIMEOUT_SECONDS) -> StepResult:
        return self._send(step).result(timeout)

    def _send(self, step: Step) -> Pending:
        protocol, pending = self._protocol, Pending(self)
        if protocol.is_full:
            self._wait_for_room()
        protocol.send(step, pending)
        return pending

    def _wait_for_room(self) -> None:
        protocol = self._protocol
        try:
            has_room = self._wait(lambda: not protocol.is_full, TIMEOUT_SECONDS)
        except BaseException:
            protocol.skip()
            raise
        if not has_room:
            raise protocol.no_room()

    def watch(self, timeout: float | None) -> None:
        """Waits without a step, and raises as soon as the epoch ends or the scheduler fails."""
        watcher = self._protocol.watch()
        if self._wait(lambda: watcher.outcome is not None, timeout):
            self._protocol.take(watcher)

    def end_epoch(self, reason: str) -> EpochEnded:
        """Fails the unanswered steps, clears the rows, and dismisses a worker that has a frame."""
        protocol, watcher = self._protocol, self._protocol.watch()
        if watcher.outcome is None:
            protocol.ask_to_end_epoch(reason)
        self._wait(lambda: watcher.outcome is not None, None)
        return protocol.take_ending(watcher)

    def requests(self) -> list[LiveRequest]:
        return self._protocol.requests()

    def index(self) -> Index:
        """The prefix index, oldest entries first."""
        return self._protocol.index()

    def _wait(self, condition: Callable[[], bool], timeout: float | None) -> bool:
        protocol, connection, left = self._protocol, self._protocol.connection, timeout
        protocol.check()
        deadline = time.monotonic() + (timeout or 0)
        while not condition():
            has_received = connection.wait(left) and protocol.receive(connection.receive)
            if left is not None:
                left = max(deadline - time.monotonic(), 0)
                if not has_received and not left:
                    return condition()
        return True

    def close(self) -> None:
        """The requests stay live, for the next scheduler."""
        self._protocol.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
