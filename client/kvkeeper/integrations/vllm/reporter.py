"""Reports frames done from a thread, so that vLLM's thread never waits for the GPU."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from kvkeeper.client.worker.frame import Frame

logger = logging.getLogger("vllm.kvkeeper")


class Reporter:
    def __init__(self, device: torch.device) -> None:
        self._is_cuda = device.type == "cuda"
        self._thread = ThreadPoolExecutor(1, "kvkeeper-done")
        self._calls: deque[Future[None]] = deque()
        if self._is_cuda:
            self._start(_use_an_idle_stream, device)

    def report(self, frame: Frame) -> None:
        """The frame is done once the kernels that this thread has launched so far are."""
        if self._is_cuda:
            launched = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            launched.record()
            self._start(_report_after, launched, frame)
        else:
            self._start(frame.done)

    def _start(self, function: Callable[..., None], *arguments: Any) -> None:
        self._calls.append(self._thread.submit(_logging_failure, function, *arguments))

    def raise_failure(self) -> None:
        calls = self._calls
        while calls and calls[0].done():
            calls.popleft().result()

    def close(self) -> None:
        self._thread.shutdown()


def _logging_failure(function: Callable[..., None], *arguments: Any) -> None:
    try:
        function(*arguments)
    except Exception:
        # Log it now, since an idle engine would not raise it until its next request.
        logger.exception("kvkeeper could not report a step as done")
        raise


def _use_an_idle_stream(device: torch.device) -> None:
    # A new thread is on GPU 0, and its first CUDA call would make a context there.
    torch.cuda.set_device(device)
    # `done` waits for the current stream, and vLLM's has the next step in it by then.
    torch.cuda.set_stream(torch.cuda.Stream(device))  # type: ignore[no-untyped-call]


def _report_after(launched: torch.cuda.Event, frame: Frame) -> None:
    launched.synchronize()
    frame.done()
