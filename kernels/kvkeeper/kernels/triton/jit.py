"""How Triton code runs: compiled to a binary for a GPU, or interpreted on the CPU."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

_WARP_THREADS = 32
_INTERPRETER = threading.Lock()
"""The interpreter keeps its state in globals."""


class DeviceFunction(JITFunction):  # type: ignore[misc]
    """A function that kernels call. The interpreter calls it directly, which saves 1 ms a call."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.fn(*arguments, **keywords)


class Kernel:
    """A kernel that takes only pointers and then constants, so one binary serves every cache."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._source = JITFunction(function)
        self._interpreted = InterpretedFunction(function)

    def compile(
        self, capability: int, pointees: Sequence[str], warps: int, **constants: int
    ) -> Any:
        """Compiles for 16-byte aligned pointers to the types in `pointees`. It needs no GPU."""
        types = [*(f"*{pointee}" for pointee in pointees), *["constexpr"] * len(constants)]
        source = ASTSource(
            self._source,
            dict(zip(self._source.arg_names, types, strict=True)),
            constants,
            {(index,): [["tt.divisibility", 16]] for index in range(len(pointees))},
        )
        # No kernel has floats, but Triton 3.9 warns unless their fusion is chosen.
        options = {"num_warps": warps, "enable_fp_fusion": False}
        return triton.compile(source, GPUTarget("cuda", capability, _WARP_THREADS), options)

    def interpret(self, grid: tuple[int, ...], *tensors: Any, **constants: int) -> None:
        with _INTERPRETER:
            self._interpreted[grid](*tensors, **constants)
