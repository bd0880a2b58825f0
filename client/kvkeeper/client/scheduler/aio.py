"""The asyncio scheduler client. Whatever can wait for the server does so on another thread."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import NoReturn, Self, TypeVar

from kvkeeper.client.index import Index
from kvkeeper.client.scheduler.blocking import TIMEOUT_SECONDS
from kvkeeper.client.scheduler.protocol import SchedulerProtocol, Sent
from kvkeeper.client.step import EpochEnded, LiveRequest, Step, StepResult
from kvkeeper.v1.errors import KvkeeperError

_Result = TypeVar("_Result")


def _start(call: Callable[..., _Result], *arguments: object) -> Future[_Result]:
    """Runs a call on a thread of its own.

    In the loop's executor, cancelled calls to a stalled server would use up the threads that the
    loop needs, and keep `asyncio.run` from returning.
    """
    future: Future[_Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _close_unwanted(opening: Future[SchedulerProtocol]) -> None:
    if opening.exception() is None:
        opening.result().close()


class AsyncPending(Sent):
    def __init__(self, scheduler: "AsyncScheduler") -> None:
        self._scheduler = scheduler

    async def result(self, timeout: float | None = TIMEOUT_SECONDS) -> StepResult:
        """Cancelling the wait leaves the step pending."""
        await self._scheduler._wait(lambda: self.outcome is not None, timeout)
        return self._scheduler._protocol.take(self)


class AsyncScheduler:
    """`Scheduler` for one event loop. Get it from `Client.async_scheduler`."""

    def __init__(self, protocol: SchedulerProtocol) -> None:
        self._protocol = protocol
        self.config = protocol.config
        self._changed = asyncio.Event()
        self._inbox: deque[bytes | KvkeeperError] = deque()
        self._unsent: deque[tuple[Step, AsyncPending, asyncio.Future[None]]] = deque()
        """The steps that wait for room in the server's queue, in the order of the calls."""
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._receive, args=(loop,), daemon=True).start()

    @classmethod
    async def _open(cls, open_protocol: Callable[[], SchedulerProtocol]) -> Self:
        opening = _start(open_protocol)
        try:
            return cls(await asyncio.wrap_future(opening))
        except BaseException:
            opening.add_done_callback(_close_unwanted)
            raise

    @property
    def live(self) -> Collection[str]:
        return self._protocol.encoder.rows.keys()

    async def submit(self, step: Step) -> AsyncPending:
        """Sends a step. It waits only while the server's queue is full.

        If that wait is cancelled, the step is not sent, and those behind it fail with Aborted.
        """
        protocol, pending = self._protocol, AsyncPending(self)
        if self._unsent or protocol.is_full:
            await self._send_later(step, pending)
        else:
            protocol.send(step, pending)
            protocol.connection.flush()
        return pending

    async def _send_later(self, step: Step, pending: AsyncPending) -> None:
        self._protocol.check()
        sent = asyncio.get_running_loop().create_future()
        self._unsent.append((step, pending, sent))
        self._catch_up()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await sent
        if sent.cancelled():
            raise self._protocol.no_room()
        sent.result()

    async def run(self, step: Step, timeout: float | None = TIMEOUT_SECONDS) -> StepResult:
        return await (await self.submit(step)).result(timeout)

    async def end_epoch(self, reason: str) -> EpochEnded:
        """Fails the unanswered steps, clears the rows, and dismisses a worker that has a frame."""
        protocol, watcher = self._protocol, self._protocol.watch()
        if watcher.outcome is None:
            await asyncio.wrap_future(_start(protocol.ask_to_end_epoch, reason))
        await self._wait(lambda: watcher.outcome is not None, None)
        return protocol.take_ending(watcher)

    async def watch(self) -> NoReturn:
        """Waits without a step, and raises as soon as the epoch ends or the scheduler fails."""
        watcher = self._protocol.watch()
        await self._wait(lambda: watcher.outcome is not None, None)
        raise self._protocol.take_ending(watcher)

    async def requests(self) -> list[LiveRequest]:
        return await asyncio.wrap_future(_start(self._protocol.requests))

    async def index(self) -> Index:
        return await asyncio.wrap_future(_start(self._protocol.index))

    def _receive(self, loop: asyncio.AbstractEventLoop) -> None:
        """On its own thread, since reconnecting blocks. Only the loop touches the protocol."""

        def deliver(event: bytes | KvkeeperError) -> None:
            self._inbox.append(event)
            loop.call_soon_threadsafe(self._catch_up)

        connection = self._protocol.connection
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            try:
                while True:
                    if (message := connection.receive()) is not None:
                        deliver(message)
            except KvkeeperError as error:
                deliver(error)

    def _next_message(self) -> bytes:
        if isinstance(event := self._inbox.popleft(), KvkeeperError):
            raise event
        return event

    def _catch_up(self) -> None:
        protocol = self._protocol
        try:
            protocol.check()
            while self._inbox:
                protocol.receive(self._next_message)
            # Before any task runs, so that a failure reaches every step built without knowing it.
            self._send_unsent()
        except BaseException:  # A signal's handler has raised.
            if not protocol.guard.is_inherited:
                protocol.give_up()
                self._send_unsent()
            raise
        finally:
            self._changed.set()

    def _send_unsent(self) -> None:
        protocol, unsent = self._protocol, self._unsent
        while unsent and not protocol.is_full:
            step, pending, sent = unsent[0]
            if sent.cancelled():
                protocol.skip()
            elif not sent.done():
                try:
                    protocol.send(step, pending)
                    sent.set_result(None)
                except KvkeeperError as error:
                    sent.set_exception(error)
            unsent.popleft()

    async def _wait(self, condition: Callable[[], bool], timeout: float | None) -> None:
        self._protocol.check()
        if self._inbox or self._protocol.fatal:  # A signal may have cut the callback off.
            self._catch_up()
        if not condition():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    while not condition():
                        self._changed.clear()
                        await self._changed.wait()

    def close(self) -> None:
        """The requests stay live, for the next scheduler."""
        if not self._protocol.guard.is_inherited:
            self._protocol.close()
            self._catch_up()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
