"""Proof that a worker can no longer write to a region.

A worker maps the region through its own open file description, which holds a lock on the byte
with the worker's number. The kernel drops that lock with the description's last descriptor and
mapping, in whichever process or namespace they are.
"""

import fcntl
import os
import struct

from kvkeeper.ipc.host_memory import HostRegion
from kvkeeper.v1.errors import FailedPrecondition

_FLOCK = struct.Struct("hhqqi4x")
"""C's `struct flock`: type, whence, start, length, pid."""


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
