"""The threads that serve calls and connections."""

import functools
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from queue import SimpleQueue
from typing import Any

logger = logging.getLogger(__name__)

_MOST_IDLE = 4


class ThreadPool(Executor):
    """Gives each job a thread at once. If none can start, the job waits for a free one or `grow`.

    A ThreadPoolExecutor would raise, and so end the loop in which gRPC takes its calls.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._most_idle = _MOST_IDLE
        self._idle = 0
        """The number of free threads, minus that of the waiting jobs."""
        self._is_short = False

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            self._idle -= 1
            self._jobs.put(functools.partial(_run, future, functools.partial(fn, *args, **kwargs)))
        self.grow()
        return future

    def grow(self) -> None:
        """Tries to start a thread for each waiting job."""
        with self._lock:
            try:
                while self._idle < 0:
                    threading.Thread(target=self._work, name="pool", daemon=True).start()
                    self._idle += 1
                    self._is_short = False
            except (RuntimeError, MemoryError):
                if not self._is_short:
                    logger.warning(
                        "cannot start a thread, so callers wait for one: "
                        "check the limits on processes and on address space"
                    )
                self._is_short = True

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # It may hold a deleted cache.
            with self._lock:
                if self._idle >= self._most_idle:
                    return
                self._idle += 1

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = False) -> None:
        """Each thread ends once it is free. Nothing waits for that."""
        with self._lock:
            self._most_idle = 0
            while self._idle > 0:
                self._idle -= 1
                self._jobs.put(None)


def _run(future: Future[Any], job: Callable[[], Any]) -> None:
    try:
        future.set_result(job())
    except BaseException as error:
        logger.exception("serving a caller failed")
        future.set_exception(error)
