"""Host memory that processes share through a file descriptor."""

import contextlib
import ctypes
import fcntl
import mmap
import os
from errno import ENOMEM
from typing import Self

import numpy as np
from numpy.typing import NDArray

from kvkeeper.ipc.free_memory import host_free_bytes
from kvkeeper.v1.errors import InvalidArgument, ResourceExhausted

# Pythons that were built for older systems, such as conda's, have no names for memfds and seals.
_MEMFD_FLAGS = 0x1 | 0x2  # MFD_CLOEXEC, MFD_ALLOW_SEALING
_ADD_SEALS, _GET_SEALS = 1033, 1034
_SEALS = 0x1 | 0x2 | 0x4  # F_SEAL_SEAL, F_SEAL_SHRINK, F_SEAL_GROW
_UNMAP_BYTES = 16 << 20

_libc = ctypes.CDLL(None, use_errno=True)
_madvise = _libc.madvise  # mmap.madvise keeps the GIL.
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class HostRegion:
    """A mapped memfd whose size nobody can change, so that no holder can make another fault.

    No seal stops a writer from punching holes. That is one more way to write zeros: the pages come
    back on the next touch.

    `bytes` and every view of it keep the mapping, also after `close`.
    """

    def __init__(self, fd: int, nbytes: int) -> None:
        try:
            mapping = mmap.mmap(fd, nbytes)
        except OSError as error:
            hint = ": check the limit on address space, ulimit -v" if error.errno == ENOMEM else ""
            raise ResourceExhausted(f"cannot map {nbytes} bytes ({error.strerror}){hint}") from None
        # A core dump would write out users' prompts, and keep a dead worker's lease while it did.
        mapping.madvise(mmap.MADV_DONTDUMP)
        self.fd = fd
        self.nbytes = nbytes
        self.bytes: NDArray[np.uint8] = np.frombuffer(mapping, np.uint8)

    @classmethod
    def create(cls, nbytes: int) -> Self:
        """A region of zeros. All its pages are taken and mapped now, so no step waits for one."""
        if nbytes <= 0:
            raise InvalidArgument(f"a region needs at least one byte, not {nbytes}")
        free = host_free_bytes()
        shortage = f"asked for {nbytes} bytes of host memory, and {free} bytes are free"
        if nbytes > free:
            raise ResourceExhausted(shortage)
        with contextlib.ExitStack() as undo:
            try:
                if (fd := _libc.memfd_create(b"kvkeeper", _MEMFD_FLAGS)) < 0:
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
                undo.callback(os.close, fd)
                os.posix_fallocate(fd, 0, nbytes)
                fcntl.fcntl(fd, _ADD_SEALS, _SEALS)
            except OSError as error:
                raise ResourceExhausted(f"{shortage}, but: {error.strerror}") from error
            region = cls(fd, nbytes)
            undo.pop_all()
        # NumPy lets go of the GIL for this. MAP_POPULATE would hold it for seconds.
        region.bytes[:: mmap.PAGESIZE] = 0
        return region

    @classmethod
    def open(cls, fd: int, nbytes: int) -> Self:
        """Maps another process's region without touching a page. Takes `fd`, also if it fails."""
        try:
            if not _is_sealed(fd) or not 0 < nbytes <= os.fstat(fd).st_size:
                raise InvalidArgument(f"the descriptor is not a sealed region of {nbytes} bytes")
            return cls(fd, nbytes)
        except BaseException:
            os.close(fd)
            raise

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        pages, self.bytes = self.bytes, np.empty(0, np.uint8)
        if fd >= 0:
            os.close(fd)
        # While the kernel unmaps pages, any thread that allocates waits, with the GIL in its hands.
        # So they go in short runs. A view that outlives this finds its content as it was.
        for start in range(0, len(pages), _UNMAP_BYTES):
            run = pages[start : start + _UNMAP_BYTES]
            _madvise(run.ctypes.data, len(run), mmap.MADV_DONTNEED)


def _is_sealed(fd: int) -> bool:
    try:
        return fcntl.fcntl(fd, _GET_SEALS) & _SEALS == _SEALS
    except OSError:  # Only a memfd has seals.
        return False
