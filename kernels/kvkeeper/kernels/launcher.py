"""The one interface behind which kernels are launched, and the CPU's side of it."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kvkeeper.config.segments import Segment
from kvkeeper.kernels.cpu_frame import run_spans
from kvkeeper.kernels.cpu_moves import CpuMover
from kvkeeper.kernels.jit import entry
from kvkeeper.kernels.spans import Spans
from kvkeeper.kernels.tables import Int32s, Tables


class Launcher(Protocol):
    """Launches run in order. The caller may reuse its arguments as soon as a call returns.

    The Triton one is `TritonLauncher(tables, spans, frames, arena, sets, host_frames)`: frames and
    arena are uint8 tensors, and host_frames the numpy host copies that start each frame. It keeps
    its own copy of `tables.block_ids` on the device. The spans' capacity is a worst case.
    """

    def build_frame(self, slot: int, appended: Int32s) -> None:
        """Runs the spans in use into a frame, and copies that frame's host arrays to the device.

        `appended` starts with the step's appended blocks: those that APPEND spans name.
        """

    def move(self, moves: Int32s) -> int:
        """Runs one phase of moves. Returns the bytes that it writes."""

    def wait(self) -> None:
        """Returns once other processes can see all that was launched."""

    def close(self) -> None: ...


class CpuLauncher:
    """Numba kernels. A frame and its host copy are the same bytes, and nothing is asynchronous."""

    def __init__(
        self,
        tables: Tables,
        spans: Spans,
        frames: Sequence[NDArray[np.uint8]],
        arena: NDArray[np.uint8],
        sets: Sequence[Sequence[Segment]],
    ) -> None:
        self._arguments = [(tables, spans, f.view(np.int32), f.view(np.int64)) for f in frames]
        self._run_spans = entry(run_spans, *self._arguments[0])
        self._mover = CpuMover(arena, sets)

    def build_frame(self, slot: int, appended: Int32s) -> None:
        self._run_spans(*self._arguments[slot])

    def move(self, moves: Int32s) -> int:
        return self._mover.run(moves)

    def wait(self) -> None:
        pass

    def close(self) -> None:
        self._mover.close()
