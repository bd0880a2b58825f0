"""How Triton code runs: compiled for tensors on a GPU, interpreted for tensors on the CPU."""

import inspect
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from kvkeeper.kernels.tables import Int32s

_INTERPRETER = threading.Lock()
"""The interpreter keeps its state in globals."""

_STAGING_WORDS = 1 << 16
"""Smaller uploads all take buffers of this size, so that torch's pools have one ready."""


class DeviceFunction(JITFunction):  # type: ignore[misc]
    """A function that kernels call. Interpreted, it is a plain call: Triton's own takes 1 ms."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.fn(*arguments, **keywords)


class Kernel:
    """Compiled once for each set of constants: arguments annotated `int` never specialise it."""

    def __init__(self, function: Callable[..., None]) -> None:
        integers = [name for name, kind in inspect.get_annotations(function).items() if kind is int]
        self.compiled = JITFunction(function, do_not_specialize=integers)
        self._interpreted = InterpretedFunction(function)

    def launch(self, grid: tuple[int, ...], first: torch.Tensor, *rest: Any, **named: Any) -> None:
        """On a GPU, the launch goes to the current stream."""
        if first.is_cuda:
            # No kernel has floats, but Triton 3.9 warns unless their fusion is chosen.
            self.compiled[grid](first, *rest, enable_fp_fusion=False, **named)
        else:
            with _INTERPRETER:
                self._interpreted[grid](first, *rest, **named)


def staged(device: torch.device, *parts: Int32s) -> torch.Tensor:
    """The parts end to end, in host memory from which `device` can copy asynchronously.

    Torch's pinned pool gives a buffer out again only once the copies from it are done.
    """
    words = sum(map(len, parts))
    buffer = torch.empty(
        max(words, _STAGING_WORDS), dtype=torch.int32, device="cpu", pin_memory=device.type != "cpu"
    )
    np.concatenate(parts, out=buffer.numpy()[:words])
    return buffer[: max(words, 1)]


def upload(device: torch.device, *parts: Int32s) -> torch.Tensor:
    """The parts end to end on `device`, for work that follows in the current stream."""
    return staged(device, *parts).to(device, non_blocking=True)
