"""Keeps a killed worker's lease until its kernels have stopped.

They stop when the driver's files close. A dying process closes those and its lease in no promised
order, but it has closed them all by the time that its pidfd reports its end. So the worker sends
its pidfd, and the server shares the lease until then. A surrender frees it at once, as ever.
"""

import ctypes
import logging
import os
import re
import select
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kvkeeper.ipc import lease
from kvkeeper.ipc.channel import Channel
from kvkeeper.ipc.host_memory import HostRegion
from kvkeeper.ipc.users import peer_ids
from kvkeeper.v1.errors import InvalidArgument
from kvkeeper.v1.local_pb2 import Welcome

logger = logging.getLogger(__name__)

_PIDFD_OPEN = 434
"""The system call of Linux 5.3. Pythons that were built for older systems lack `os.pidfd_open`."""
_ANSWER_SECONDS = 5
_POLL_MILLISECONDS = 200


def send_own_pidfd(channel: Channel) -> None:
    """Answers `Welcome.wants_pidfd`, without a descriptor where the kernel has none to give."""
    pidfd = ctypes.CDLL(None).syscall(_PIDFD_OPEN, os.getpid(), 0)
    if pidfd < 0:
        channel.send(b"")
        return
    try:
        channel.send_with_fds(b"", [pidfd])
    finally:
        os.close(pidfd)


@contextmanager
def pidfd_of(worker: Channel) -> Iterator[int | None]:
    """Asks a worker for its pidfd, and closes it afterwards."""
    worker.socket.settimeout(_ANSWER_SECONDS)
    worker.send(Welcome(wants_pidfd=True).SerializeToString())
    message, fds = worker.receive_with_fds(1)
    worker.socket.settimeout(None)
    try:
        if message or not all(_is_peers_pidfd(fd, worker.socket) for fd in fds):
            raise InvalidArgument("the worker was asked for its own pidfd, and sent something else")
        if not fds:
            logger.warning(
                "a worker cannot open its pidfd (it takes Linux 5.3): "
                "if it is killed, its kernels may overlap with its successor's"
            )
        yield fds[0] if fds else None
    finally:
        for fd in fds:
            os.close(fd)


def _is_peers_pidfd(fd: int, peer: socket.socket) -> bool:
    """For a process outside the server's namespace, the kernel gives both ids as 0."""
    info = Path(f"/proc/self/fdinfo/{fd}").read_text()
    ids = " ".join(re.findall(r"^(?:Pid|NSpid):(.*)", info, re.MULTILINE)).split()
    return str(peer_ids(peer)[0]) in ids


def share_until_exit(fd: int, region: HostRegion, number: int, pidfd: int) -> None:
    """Keeps a copy of `fd`, which holds lease `number`, while that process lives."""
    with ExitStack() as undo:
        undo.callback(os.close, fd := os.dup(fd))
        undo.callback(os.close, pidfd := os.dup(pidfd))
        threading.Thread(target=_hold, args=(fd, region, number, pidfd), daemon=True).start()
        undo.pop_all()


def _hold(fd: int, region: HostRegion, number: int, pidfd: int) -> None:
    ending = select.poll()
    ending.register(pidfd, select.POLLIN)
    with suppress(OSError, ValueError):  # The region has closed.
        while not ending.poll(_POLL_MILLISECONDS) and not lease.is_free(region, number):
            pass
    os.close(fd)
    os.close(pidfd)
