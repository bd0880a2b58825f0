"""How the server runs the frame and move kernels, and the implementation for the CPU."""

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


class EncodedLaunches(Protocol):
    """Launches as bytes, which the server can start later or hand to a worker."""

    kernels: bytes
    """The serialized `Kernels` message, with which a worker can run launches."""

    def encode(self, phase: Int32s) -> tuple[bytes, int]:
        """Returns the launches for one phase of moves, and the bytes that they will write."""

    def launch(self, launches: bytes, buffer_index: int) -> None:
        """Starts launches that `encode` or `Launcher.build_frame` has returned."""


class Launcher(Protocol):
    """Launches run in order. The caller may reuse its arguments as soon as a call returns."""

    @property
    def encoded(self) -> EncodedLaunches | None:
        """None if this launcher does all its work at once, and so has no launches to pass on."""

    def build_frame(self, buffer_index: int) -> bytes:
        """Runs the current fill ops into a frame buffer, and returns nothing.

        A launcher that has `encoded` returns the launches that will do so instead.
        """

    def move(self, phase: Int32s) -> int:
        """Starts one phase of moves. Returns the bytes that it writes."""

    def wait(self) -> None:
        """Returns once other processes can see all that was launched."""

    def close(self) -> None: ...


class CpuLauncher:
    """Numba kernels. A frame and its host copy are the same bytes, and nothing is asynchronous."""

    encoded = None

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

    def move(self, phase: Int32s) -> int:
        return self._mover.run(phase)

    def wait(self) -> None:
        """There is nothing to wait for: each call has finished its work when it returns."""

    def close(self) -> None:
        self._arguments = []
        self._mover.close()
