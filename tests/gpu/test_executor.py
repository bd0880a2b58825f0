"""What the executor asks of the driver. The driver is a stand-in whose device is host memory."""

import contextlib
import ctypes
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from cuda.bindings import driver

from kvkeeper.kernels.triton import cuda_executor
from kvkeeper.kernels.triton.launches import FRAME, HOST_ARRAYS, MOVE, encode
from kvkeeper.v1.errors import FailedPrecondition
from kvkeeper.v1.local_pb2 import KernelBinary

OK = driver.CUresult.CUDA_SUCCESS
BINARIES = [
    KernelBinary(name="frame_kernel", cubin=b"one", threads=128, shared_bytes=0),
    KernelBinary(name="move_kernel", cubin=b"two", threads=256, shared_bytes=64),
]


@pytest.fixture
def launched(monkeypatch):
    """Each launch's arguments, its pointers, and the first words behind the second pointer."""
    calls = []

    def copy(target, source, nbytes, stream):
        ctypes.memmove(target, bytes(source), nbytes)
        return (OK,)

    def launch(*arguments):
        *rest, parameters, _ = arguments
        addresses = (ctypes.c_uint64 * cuda_executor.MOST_PARAMETERS).from_address(parameters)
        pointers = [ctypes.c_uint64.from_address(address).value for address in addresses]
        calls.append((rest, pointers, list((ctypes.c_int32 * 2).from_address(pointers[1]))))
        return (OK,)

    gpu = mock.Mock(current=contextlib.nullcontext)
    monkeypatch.setattr(cuda_executor, "visible_gpus", lambda: {None: gpu})
    monkeypatch.setattr("torch.cuda.current_stream", lambda _: SimpleNamespace(synchronize=list))
    monkeypatch.setattr(driver, "cuModuleLoadData", lambda cubin: (OK, cubin))
    monkeypatch.setattr(
        driver, "cuModuleGetFunction", lambda cubin, name: (OK, cubin + b" " + name)
    )
    monkeypatch.setattr(driver, "cuMemcpyHtoDAsync", copy)
    monkeypatch.setattr(driver, "cuLaunchKernel", launch)
    return calls


def test_each_kernel_gets_its_memory_its_work_and_null_for_the_rest(launched):
    tiles, arena, *frames = torch.zeros(4, 16, dtype=torch.uint8)
    hosts = [np.full(4, value, np.uint8) for value in (1, 2)]
    executor = cuda_executor.CudaExecutor(BINARIES, tiles, arena, frames, hosts)
    frame_work, move_work = np.array([[5, 6], [7, 8]], np.int32)
    launches = (
        encode(HOST_ARRAYS, (0, 0)),
        encode(FRAME, (3, 1), [frame_work]),
        encode(MOVE, (9, 2), [move_work]),
    )
    executor.run(b"".join(launches), buffer_index=1, stream=77)

    assert [frame[:5].tolist() for frame in frames] == [[0] * 5, [2, 2, 2, 2, 0]]
    work = launched[0][1][1]
    assert launched == [
        (
            [b"one frame_kernel", 3, 1, 1, 128, 1, 1, 0, 77],
            [frames[1].data_ptr(), work, 0, 0, 0, 0, 0, 0],
            [5, 6],
        ),
        (
            [b"two move_kernel", 9, 2, 1, 256, 1, 1, 64, 77],
            [arena.data_ptr(), work, tiles.data_ptr(), 0, 0, 0, 0, 0],
            [7, 8],
        ),
    ]


def test_a_driver_that_refuses_the_kernels_is_named(launched, monkeypatch):
    def cuModuleLoadData(cubin):
        return driver.CUresult.CUDA_ERROR_INVALID_IMAGE, None

    monkeypatch.setattr(driver, "cuModuleLoadData", cuModuleLoadData)
    memory = torch.zeros(16, dtype=torch.uint8)
    with pytest.raises(FailedPrecondition, match=r"INVALID_IMAGE\): update the driver"):
        cuda_executor.CudaExecutor(BINARIES, memory, memory, [memory], [memory.numpy()])
