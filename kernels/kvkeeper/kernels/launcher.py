"""The one interface behind which kernels are launched, and the CPU's side of it."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kvkeeper.config.segments import Segment
from kvkeeper.kernels.compiler.jit import entry
from kvkeeper.kernels.cpu.frame import run_fill_ops
from kvkeeper.kernels.cpu.moves import CpuMover
from kvkeeper.kernels.fill_ops import FillOps
from kvkeeper.kernels.tables import Int32s, Tables


class Launcher(Protocol):
    """Launches run in order. The caller may reuse its arguments as soon as a call returns."""

    kernels: bytes
    """The encoded `Kernels`, with which a worker can run launches. Empty if there are none."""

    def build_frame(self, buffer_index: int) -> bytes:
        """Runs the current fill ops into a frame buffer, or returns the launches that will."""

    def launch(self, launches: bytes, buffer_index: int) -> None:
        """Starts what `build_frame` has returned."""

    def move(self, phase: Int32s) -> int:
        """Starts one phase of moves. Returns the bytes that it writes."""

    def encode(self, phase: Int32s) -> tuple[bytes, int]:
        """The launches with which a worker makes these moves, and the bytes that they write."""

    def wait(self) -> None:
        """Returns once other processes can see all that was launched."""

    def close(self) -> None: ...


class CpuLauncher:
    """Numba kernels. A frame and its host copy are the same bytes, and nothing is asynchronous."""

    kernels = b""

    def __init__(
        self,
        tables: Tables,
        fill_ops: FillOps,
        frames: Sequence[NDArray[np.uint8]],
        arena: NDArray[np.uint8],
        sets: Sequence[Sequence[Segment]],
    ) -> None:
        self._arguments = [(tables, fill_ops, f.view(np.int32), f.view(np.int64)) for f in frames]
        self._run_fill_ops = entry(run_fill_ops, *self._arguments[0])
        self._mover = CpuMover(arena, sets)

    def build_frame(self, buffer_index: int) -> bytes:
        self._run_fill_ops(*self._arguments[buffer_index])
        return b""

    def launch(self, launches: bytes, buffer_index: int) -> None:
        pass

    def move(self, phase: Int32s) -> int:
        return self._mover.run(phase)

    def encode(self, phase: Int32s) -> tuple[bytes, int]:
        raise AssertionError("no worker has been given kernels")

    def wait(self) -> None:
        pass

    def close(self) -> None:
        self._mover.close()
