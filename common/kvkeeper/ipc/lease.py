"""Proof that a worker can no longer write to a region.

A worker maps the region through its own open file description, which holds a lock on the byte
with the worker's number. The kernel drops that lock with the description's last descriptor and
mapping, in whichever process or namespace they are.
"""

import ctypes
import fcntl
import mmap
import os
import struct
from contextlib import suppress

from kvkeeper.ipc.host_memory import HostRegion
from kvkeeper.v1.errors import FailedPrecondition

_FLOCK = struct.Struct("hhqqi4x")
"""C's `struct flock`: type, whence, start, length, pid."""
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000

_mmap = ctypes.CDLL(None).mmap
_mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long


def grant(region: HostRegion, number: int) -> int:
    """A descriptor that holds lease `number`. Send it to the worker, then close it."""
    fd = _reopen(region)
    try:
        _lock(fd, fcntl.F_OFD_SETLK, fcntl.F_WRLCK, number)
    except BlockingIOError:
        os.close(fd)
        raise FailedPrecondition(f"lease {number} is still held") from None
    return fd


def surrender(fd: int, number: int) -> None:
    """The holder's word that it will not write again, though it may keep its mapping."""
    _lock(fd, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, number)


def disinherit(region: HostRegion) -> None:
    """Takes a forked child's share in its parent's lease, and its means to write to the region.

    The child's mapping becomes copy-on-write. If any of this fails, the child keeps its share.
    """
    with suppress(OSError), open(_reopen(region), "rb") as unlocked:
        own, memory = unlocked.fileno(), os.fstat(region.fd)
        flags = mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
        access = mmap.PROT_READ | mmap.PROT_WRITE
        _mmap(region.bytes.ctypes.data, region.nbytes, access, flags, own, 0)
        # Python's mmap object has a descriptor too, and does not say which.
        for fd in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):
                if fd != own and os.path.samestat(os.fstat(fd), memory):
                    os.dup2(own, fd, inheritable=False)


def is_free(region: HostRegion, number: int) -> bool:
    return _lock(region.fd, fcntl.F_OFD_GETLK, fcntl.F_RDLCK, number) == fcntl.F_UNLCK


def wait_until_free(region: HostRegion, number: int) -> None:
    """Blocks, without the GIL, for as long as the holder lives. The region may close meanwhile."""
    fd = _reopen(region)
    try:
        _lock(fd, fcntl.F_OFD_SETLKW, fcntl.F_RDLCK, number)
    finally:
        os.close(fd)


def _reopen(region: HostRegion) -> int:
    """A new description of the same memory; `dup` would share the old one, and its locks."""
    return os.open(f"/proc/self/fd/{region.fd}", os.O_RDWR)


def _lock(fd: int, command: int, kind: int, number: int) -> int:
    answer = fcntl.fcntl(fd, command, _FLOCK.pack(kind, os.SEEK_SET, number, 1, 0))
    return int(_FLOCK.unpack(answer)[0])
