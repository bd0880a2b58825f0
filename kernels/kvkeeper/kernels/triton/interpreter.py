"""Runs launches on the CPU, in Triton's interpreter, so that tests need no GPU."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from kvkeeper.kernels.triton import frame, moves
from kvkeeper.kernels.triton.launches import FRAME, MOVE, decode


class Interpreter:
    """An `Executor` whose launches are done when `run` returns."""

    def __init__(
        self,
        tiles: torch.Tensor,
        arena: torch.Tensor,
        frames: Sequence[torch.Tensor],
        host_frames: Sequence[NDArray[np.uint8]],
    ) -> None:
        self._tiles, self._arena = tiles, arena
        self._frames, self._host_frames = frames, host_frames

    def run(self, launches: bytes, buffer_index: int, stream: int) -> None:
        buffer, host = self._frames[buffer_index], self._host_frames[buffer_index]
        for kind, width, height, work in decode(launches):
            words = torch.tensor(np.frombuffer(work, np.int32))
            if kind == FRAME:
                tasks, elements, _ = frame.INTERPRETER_SHAPE
                frame.frame_kernel.interpret(
                    (width,), buffer.view(torch.int32), words, TASKS=tasks, ELEMENTS=elements
                )
            elif kind == MOVE:
                accesses = moves.INTERPRETER_SHAPE.accesses
                moves.move_kernel.interpret(
                    (width, height), self._arena, words, self._tiles, ACCESSES=accesses
                )
            else:
                buffer[: len(host)] = torch.from_numpy(host)
