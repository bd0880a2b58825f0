"""What ran on the GPU, and for how long, as its own profiler saw it."""

from contextlib import contextmanager
from statistics import median
from typing import NamedTuple
from unittest import mock

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function
from triton.runtime.interpreter import InterpretedFunction

from benchmarks.gpu.report import IS_REHEARSAL


class Work(NamedTuple):
    name: str
    microseconds: float

    @property
    def is_copy(self):
        return self.name.startswith("Memcpy")

    @property
    def is_triton(self):
        """Torch's kernels have C++ signatures for names."""
        return self.name.isidentifier()


@contextmanager
def traced():
    """Yields a list, which afterwards has this process's kernels and copies in order."""
    work = []
    with (_on_the_host if IS_REHEARSAL else _on_the_gpu)() as events:
        yield work
    for event in sorted(events, key=lambda event: event.time_range.start):
        work.append(Work(event.name, event.time_range.elapsed_us()))


def median_time(function, times):
    """Microseconds of GPU work in a call. Gaps between launches do not count."""
    function()
    with traced() as work:
        for _ in range(times):
            function()
    return median(each.microseconds for each in work if each.is_triton or "DtoD" in each.name)


@contextmanager
def _on_the_gpu():
    events = []
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        yield events
        torch.cuda.synchronize()
    for event in profiler.events():
        is_note = " " in event.name and "(" not in event.name  # Such as "Stream Sync".
        if event.device_type == DeviceType.CUDA and not is_note:
            events.append(event)


@contextmanager
def _on_the_host():
    """Gives interpreted kernels and plain copies the names that they have on a GPU."""
    events, names, interpret = [], set(), InterpretedFunction.run

    def run(kernel, *arguments, **named):
        names.add(kernel.fn.__name__)
        with record_function(kernel.fn.__name__):
            return interpret(kernel, *arguments, **named)

    with (
        mock.patch.object(InterpretedFunction, "run", run),
        profile(activities=[ProfilerActivity.CPU]) as profiler,
    ):
        yield events
    for event in profiler.events():
        if event.name in {*names, "aten::copy_"} and not event.cpu_parent:
            event.name = event.name.replace("aten::copy_", "Memcpy DtoD")
            events.append(event)
