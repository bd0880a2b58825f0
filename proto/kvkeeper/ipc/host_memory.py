"""Host memory that processes share through a file descriptor."""

import fcntl
import mmap
import os
from typing import Self

import numpy as np
from numpy.typing import NDArray

from kvkeeper.ipc.free_memory import host_free_bytes
from kvkeeper.v1.errors import InvalidArgument, ResourceExhausted

_SEALS = fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL


class HostRegion:
    """A mapped memfd whose size nobody can change, so that no holder can make another fault.

    No seal stops a writer from punching holes. That is one more way to write zeros: the pages come
    back on the next touch.

    `bytes` and every view of it keep the mapping, also after `close`.
    """

    def __init__(self, fd: int, nbytes: int, flags: int = 0) -> None:
        mapping = mmap.mmap(fd, nbytes, mmap.MAP_SHARED | flags)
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
        fd = -1
        try:
            fd = os.memfd_create("kvkeeper", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            os.posix_fallocate(fd, 0, nbytes)
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, _SEALS)
            return cls(fd, nbytes, mmap.MAP_POPULATE)
        except OSError as error:
            if fd >= 0:
                os.close(fd)
            raise ResourceExhausted(f"{shortage}, but: {error.strerror}") from error

    @classmethod
    def open(cls, fd: int, nbytes: int) -> Self:
        """Maps another process's region without touching a page. Takes `fd`, also if it fails."""
        try:
            if not _is_sealed(fd) or not 0 < nbytes <= os.fstat(fd).st_size:
                raise InvalidArgument(f"the descriptor is not a sealed region of {nbytes} bytes")
            try:
                return cls(fd, nbytes)
            except OSError as error:
                raise ResourceExhausted(f"cannot map {nbytes} bytes: {error.strerror}") from error
        except BaseException:
            os.close(fd)
            raise

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        self.bytes = np.empty(0, np.uint8)
        if fd >= 0:
            os.close(fd)


def _is_sealed(fd: int) -> bool:
    try:
        return fcntl.fcntl(fd, fcntl.F_GET_SEALS) & _SEALS == _SEALS
    except OSError:  # Only a memfd has seals.
        return False
