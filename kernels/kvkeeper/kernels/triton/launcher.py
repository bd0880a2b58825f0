"""The `Launcher` for Triton. It uses a high-priority stream on a GPU, or the CPU interpreter."""

import gc
from collections.abc import Sequence
from functools import cache
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from kvkeeper.ipc.cuda_driver import visible_gpus
from kvkeeper.kernels.fill_ops import FillOps
from kvkeeper.kernels.moves import WIDEST_ACCESS, Sets
from kvkeeper.kernels.tables import Int32s, Tables
from kvkeeper.kernels.triton import frame, moves
from kvkeeper.kernels.triton.executor import new_executor
from kvkeeper.kernels.triton.launches import HOST_ARRAYS, encode
from kvkeeper.v1.errors import InvalidArgument, ResourceExhausted
from kvkeeper.v1.local_pb2 import KernelBinary, Kernels

_HOST_ARRAYS = encode(HOST_ARRAYS, (0, 0))


@cache
def _binaries_for(capability: int) -> tuple[KernelBinary, ...]:
    """Compiles both kernels for a compute capability. Index the result by the kind of launch."""
    compiled = (
        frame.compile_frame_kernel(capability, frame.GPU_SHAPE),
        moves.compile_move_kernel(capability, moves.GPU_SHAPE),
    )
    return tuple(
        KernelBinary(
            name=kernel.name,
            cubin=kernel.asm["cubin"],
            threads=kernel.metadata.num_warps * kernel.metadata.warp_size,
            shared_bytes=kernel.metadata.shared,
        )
        for kernel in compiled
    )


class TritonLauncher:
    """For one caller at a time, on any thread. Only the constructor compiles or allocates."""

    def __init__(
        self,
        tables: Tables,
        fill_ops: FillOps,
        frames: Sequence[torch.Tensor],
        arena: torch.Tensor,
        sets: Sets,
        host_frames: Sequence[NDArray[np.uint8]],
    ) -> None:
        if arena.data_ptr() % WIDEST_ACCESS or not arena.is_contiguous():
            raise InvalidArgument(f"the arena must be contiguous and {WIDEST_ACCESS}-aligned")
        frame_shape, move_shape = (
            kernel.GPU_SHAPE if arena.is_cuda else kernel.INTERPRETER_SHAPE
            for kernel in (frame, moves)
        )
        self._frames = frame.FrameEncoder(tables, fill_ops, frame_shape)
        self._moves = moves.MoveEncoder(sets, arena.numel(), move_shape)
        kernels = Kernels(tiles=self._moves.tiles.tobytes())
        self._stream, self._stream_handle = None, 0
        if arena.is_cuda:
            kernels.binaries.extend(_binaries_for(visible_gpus()[arena.device.index].capability))
            self._stream = torch.cuda.Stream(arena.device, priority=-1)  # type: ignore[no-untyped-call]
            self._stream_handle = self._stream.cuda_stream
        self.kernels = kernels.SerializeToString()
        try:
            self._executor = new_executor(kernels, arena, frames, host_frames)
        except torch.OutOfMemoryError as error:
            raise ResourceExhausted(f"the kernels' work lists do not fit: {error}") from error

    @property
    def encoded(self) -> Self:
        return self

    def build_frame(self, buffer_index: int) -> bytes:
        return _HOST_ARRAYS + self._frames.encode()

    def launch(self, launches: bytes, buffer_index: int) -> None:
        self._executor.run(launches, buffer_index, self._stream_handle)

    def move(self, phase: Int32s) -> int:
        encoded, total = self.encode(phase)
        self.launch(encoded, 0)  # Moves belong to no frame, so any buffer serves.
        return total

    def encode(self, phase: Int32s) -> tuple[bytes, int]:
        return self._moves.encode(phase)

    def wait(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def close(self) -> None:
        """Lets go of the frames and the arena, and gives its own memory back to the GPU."""
        try:
            self.wait()
        finally:
            vars(self).pop("_executor", None)
        if self._stream is None:
            gc.collect()  # The interpreter leaves its arguments in reference cycles.
        else:
            with torch.cuda.device(self._stream.device):
                torch.cuda.empty_cache()
