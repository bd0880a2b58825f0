"""GPU memory that processes share through a file descriptor."""

import os
import weakref
from contextlib import ExitStack, suppress
from typing import Any, Self

import torch
from cuda.bindings import driver

from kvkeeper.ipc.cuda_driver import Gpu, call, find_gpu
from kvkeeper.v1.errors import FailedPrecondition, InvalidArgument, KvkeeperError, ResourceExhausted

_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_ON_DEVICE = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE


class CudaRegion:
    """One allocation, which lives until its last descriptor and mapping are gone.

    `nbytes` is the size asked for. Both sides round it up to the GPU's granularity alike.
    Any thread may use a region.
    """

    def __init__(self, fd: int, mapping: "_Mapping") -> None:
        self.fd = fd
        self.nbytes = mapping.nbytes
        self._mapping: _Mapping | None = mapping

    @classmethod
    def create(cls, nbytes: int, uuid: str) -> Self:
        """A region of zeros on the GPU that `uuid` names."""
        gpu = find_gpu(uuid)
        with gpu.current(), ExitStack() as cleanup:
            size = _rounded(nbytes, gpu)
            try:
                handle = call(driver.cuMemCreate, size, _properties(gpu), 0)
                cleanup.callback(driver.cuMemRelease, handle)  # The mapping keeps the memory.
                mapping = _Mapping(gpu, handle, size, nbytes)
            except ResourceExhausted as error:
                raise ResourceExhausted(
                    f"asked for {size} bytes on {gpu.uuid}, and {gpu.free_bytes()} bytes are free"
                ) from error
            call(driver.cuMemsetD8, mapping.address, 0, size)
            call(driver.cuCtxSynchronize)
            fd = int(call(driver.cuMemExportToShareableHandle, handle, _DESCRIPTOR, 0))
        os.set_inheritable(fd, False)
        return cls(fd, mapping)

    @classmethod
    def open(cls, fd: int, nbytes: int, uuid: str) -> Self:
        """Maps another process's region. Takes `fd`, also if it fails."""
        try:
            gpu = find_gpu(uuid)
            with gpu.current(), ExitStack() as cleanup:
                handle = call(driver.cuMemImportFromShareableHandle, fd, _DESCRIPTOR)
                cleanup.callback(driver.cuMemRelease, handle)
                return cls(fd, _Mapping(gpu, handle, _rounded(nbytes, gpu), nbytes))
        except BaseException:
            os.close(fd)
            raise

    def tensor(self, start: int = 0, stop: int | None = None) -> torch.Tensor:
        """These bytes as uint8, in a storage that keeps the mapping, also after `close`."""
        mapping = self._mapping
        if mapping is None:
            raise FailedPrecondition("the region is closed")
        if not torch.cuda.is_available():
            raise FailedPrecondition(f"torch {torch.__version__} cannot use {mapping.gpu.uuid}")
        device = torch.device("cuda", mapping.gpu.ordinal)
        addresses = range(mapping.address, mapping.address + self.nbytes)[start:stop]
        if not addresses:
            return torch.empty(0, dtype=torch.uint8, device=device)
        tensor = torch.as_tensor(_Window(mapping, addresses), device=device)
        if tensor.data_ptr() != addresses.start:
            raise KvkeeperError("torch copied the shared memory in place of wrapping it")
        return tensor

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        self._mapping = None
        if fd >= 0:
            os.close(fd)


class _Mapping:
    """An allocation's addresses in this process."""

    def __init__(self, gpu: Gpu, handle: Any, size: int, nbytes: int) -> None:
        access = driver.CUmemAccessDesc()
        access.location.type = _ON_DEVICE
        access.location.id = gpu.ordinal
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        with ExitStack() as undo:
            address = int(call(driver.cuMemAddressReserve, size, _granularity(gpu), 0, 0))
            undo.callback(driver.cuMemAddressFree, address, size)
            call(driver.cuMemMap, address, size, 0, handle, 0)
            undo.callback(driver.cuMemUnmap, address, size)
            call(driver.cuMemSetAccess, address, size, [access], 1)
            # At exit the driver releases everything, and may be gone before a finalizer runs.
            weakref.finalize(self, _release, gpu, undo.pop_all(), os.getpid()).atexit = False
        self.gpu, self.address, self.nbytes = gpu, address, nbytes


class _Window:
    """Some of a mapping's bytes. A tensor's storage holds a reference to it."""

    def __init__(self, mapping: _Mapping, addresses: range) -> None:
        self._mapping = mapping
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": (len(addresses),),
            "typestr": "|u1",
            "data": (addresses.start, False),
        }


def _release(gpu: Gpu, unmap: ExitStack, pid: int) -> None:
    if os.getpid() != pid:  # A forked child may not call the driver.
        return
    with suppress(KvkeeperError), gpu.current():
        driver.cuCtxSynchronize()  # Unmapping does not wait for kernels that use the addresses.
        unmap.close()


def _properties(gpu: Gpu) -> Any:
    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = _ON_DEVICE
    properties.location.id = gpu.ordinal
    properties.requestedHandleTypes = _DESCRIPTOR
    return properties


def _granularity(gpu: Gpu) -> int:
    recommended = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
    return int(call(driver.cuMemGetAllocationGranularity, _properties(gpu), recommended))


def _rounded(nbytes: int, gpu: Gpu) -> int:
    if not 0 < nbytes < 1 << 63:
        raise InvalidArgument(f"a region cannot have {nbytes} bytes")
    return nbytes + -nbytes % _granularity(gpu)
