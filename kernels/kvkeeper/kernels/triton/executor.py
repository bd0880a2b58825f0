"""What runs encoded launches, in the server or in a worker."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from kvkeeper.v1.local_pb2 import Kernels


class Executor(Protocol):
    def run(self, launches: bytes, buffer_index: int, stream: int) -> None:
        """Starts the launches for this frame buffer, in order, on the CUDA stream given."""


def new_executor(
    kernels: Kernels,
    arena: torch.Tensor,
    frames: Sequence[torch.Tensor],
    host_frames: Sequence[NDArray[np.uint8]],
) -> Executor:
    """The arena and the frames are uint8. `host_frames` have each frame's host arrays."""
    tiles = torch.tensor(np.frombuffer(kernels.tiles, np.int64), device=arena.device)
    if arena.is_cuda:
        from kvkeeper.kernels.triton.cuda_executor import CudaExecutor

        return CudaExecutor(kernels.binaries, tiles, arena, frames, host_frames)

    from kvkeeper.kernels.triton.interpreter import Interpreter

    return Interpreter(tiles, arena, frames, host_frames)
