"""Runs launches on a GPU, straight through the driver.

Triton's own launcher takes several times as long, and needs a C compiler. So Triton only compiles,
and a worker gets the binaries from the server.
"""

import ctypes
from collections import deque
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver
from numpy.typing import NDArray

from kvkeeper.ipc.cuda_driver import Gpu, call, visible_gpus
from kvkeeper.kernels.triton.launches import HOST_ARRAYS, MOST_WORK_BYTES, decode
from kvkeeper.v1.errors import FailedPrecondition, KvkeeperError, ResourceExhausted
from kvkeeper.v1.local_pb2 import KernelBinary

MOST_PARAMETERS = 8
"""Triton gives a kernel further pointers, to scratch memory that ours do not use. They are null."""


@cache
def _load(gpu: Gpu, name: str, cubin: bytes) -> Any:
    """The kernel's function, which stays loaded for the life of the process."""
    with gpu.current():
        try:
            module = call(driver.cuModuleLoadData, cubin)
        except ResourceExhausted:
            raise
        except KvkeeperError as error:
            raise FailedPrecondition(
                f"the driver cannot load what Triton has compiled ({error}): "
                "update the driver, or install an older Triton"
            ) from None
        return call(driver.cuModuleGetFunction, module, name.encode())


class _Parameters:
    """A kernel's pointers, in the form that the driver takes."""

    def __init__(self, *tensors: torch.Tensor) -> None:
        array = ctypes.c_uint64 * MOST_PARAMETERS
        self._tensors = tensors
        self._values = array(*(tensor.data_ptr() for tensor in tensors))
        first = ctypes.addressof(self._values)
        self._addresses = array(*range(first, first + 8 * MOST_PARAMETERS, 8))
        self.address = ctypes.addressof(self._addresses)


class CudaExecutor:
    """For one caller at a time, on any thread. It allocates only in its constructor."""

    def __init__(
        self,
        binaries: Sequence[KernelBinary],
        tiles: torch.Tensor,
        arena: torch.Tensor,
        frames: Sequence[torch.Tensor],
        host_frames: Sequence[NDArray[np.uint8]],
    ) -> None:
        """`binaries` is indexed by the kind of launch."""
        self._gpu = gpu = visible_gpus()[arena.device.index]
        self._kernels = [(_load(gpu, b.name, b.cubin), b.threads, b.shared_bytes) for b in binaries]
        # Each frame buffer has its own work list, since a worker may use two streams at once.
        work = frames[0].new_empty(len(frames), MOST_WORK_BYTES)
        self._buffers = [
            (
                frame.data_ptr(),
                host,
                own.data_ptr(),
                (_Parameters(frame, own), _Parameters(arena, own, tiles)),
            )
            for frame, host, own in zip(frames, host_frames, work, strict=True)
        ]
        # The driver may read the work after `run` has returned, so recent launches are kept alive.
        # A step calls `run` at most 4 times.
        self._in_flight: deque[bytes] = deque(maxlen=4 * len(frames))
        torch.cuda.current_stream(arena.device).synchronize()

    def run(self, launches: bytes, buffer_index: int, stream: int) -> None:
        frame, host, on_device, parameters = self._buffers[buffer_index]
        self._in_flight.append(launches)
        with self._gpu.current():
            for kind, width, height, work in decode(launches):
                if kind == HOST_ARRAYS:
                    call(driver.cuMemcpyHtoDAsync, frame, host, host.nbytes, stream)
                    continue
                call(driver.cuMemcpyHtoDAsync, on_device, work, len(work), stream)
                function, threads, shared_bytes = self._kernels[kind]
                shape = width, height, 1, threads, 1, 1, shared_bytes
                call(driver.cuLaunchKernel, function, *shape, stream, parameters[kind].address, 0)
