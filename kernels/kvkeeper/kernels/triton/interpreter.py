"""Runs launches on the CPU, in Triton's interpreter, so that tests need no GPU."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from kvkeeper.kernels.triton import frame as triton_frame
from kvkeeper.kernels.triton import moves as triton_moves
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
        frame, host = self._frames[buffer_index], self._host_frames[buffer_index]
        for kind, width, height, work in decode(launches):
            words = torch.tensor(np.frombuffer(work, np.int32))
            if kind == FRAME:
                pieces, elements, _ = triton_frame.INTERPRETER_SHAPE
                triton_frame.frame_kernel.interpret(
                    (width,), frame.view(torch.int32), words, PIECES=pieces, ELEMENTS=elements
                )
            elif kind == MOVE:
                accesses = triton_moves.INTERPRETER_SHAPE.accesses
                triton_moves.move_kernel.interpret(
                    (width, height), self._arena, words, self._tiles, ACCESSES=accesses
                )
            else:
                frame[: len(host)] = torch.from_numpy(host)
