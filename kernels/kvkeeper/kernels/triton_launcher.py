"""The Triton side of `Launcher`: a high-priority stream on a GPU, the interpreter on the CPU."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

from kvkeeper.kernels.moves import Sets
from kvkeeper.kernels.spans import Spans
from kvkeeper.kernels.tables import Int32s, Tables
from kvkeeper.kernels.triton_frame import TritonFramer
from kvkeeper.kernels.triton_jit import staged
from kvkeeper.kernels.triton_moves import TritonMover
from kvkeeper.v1.errors import ResourceExhausted


class TritonLauncher:
    """For one caller at a time, on any thread. Nothing compiles after the constructor."""

    def __init__(
        self,
        tables: Tables,
        spans: Spans,
        frames: Sequence[torch.Tensor],
        arena: torch.Tensor,
        sets: Sets,
        host_frames: Sequence[NDArray[np.uint8]],
    ) -> None:
        self._device = frames[0].device
        self._stream = None
        if self._device.type == "cuda":
            self._stream = torch.cuda.Stream(self._device, priority=-1)  # type: ignore[no-untyped-call]
        self._frames = [frame.view(torch.int32) for frame in frames]
        # On the CPU a host copy may be the start of its frame already.
        self._host_copies = {
            slot: (host.view(np.int32), frame[: host.nbytes].view(torch.int32))
            for slot, (host, frame) in enumerate(zip(host_frames, frames, strict=True))
            if host.nbytes and host.ctypes.data != frame.data_ptr()
        }
        try:
            with self._on_stream():
                self._mover = TritonMover(arena, sets)
                self._framer = TritonFramer(tables, spans, self._device)
                for frame in self._frames:
                    self._framer.warm_up(frame)
        except torch.OutOfMemoryError as error:
            raise ResourceExhausted(f"the cache's tables do not fit: {error}") from error
        self.wait()

    def build_frame(self, slot: int, appended: Int32s) -> None:
        with self._on_stream():
            if slot in self._host_copies:
                host, on_device = self._host_copies[slot]
                on_device.copy_(staged(self._device, host), non_blocking=True)
            self._framer.run(self._frames[slot], appended)

    def move(self, moves: Int32s) -> int:
        with self._on_stream():
            return self._mover.run(moves)

    def wait(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def close(self) -> None:
        """Lets go of the frames and the arena, and gives the tables' memory back to the GPU."""
        if not self._frames:
            return
        try:
            self.wait()
        finally:
            self._frames, self._host_copies = [], {}
            del self._mover, self._framer
        if self._stream is None:
            gc.collect()  # The interpreter leaves its arguments in reference cycles.
        else:
            with self._on_stream():
                torch.cuda.empty_cache()

    @contextmanager
    def _on_stream(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        # The device first: else leaving the stream makes a context on the thread's default GPU.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield
