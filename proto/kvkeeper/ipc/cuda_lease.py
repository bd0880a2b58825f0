"""Keeps a killed worker's lease until its kernels have stopped.

They stop when the driver's files close. A dying process closes those and its lease in no promised
order, but it has closed them all by the time that its pidfd reports its end. So the server shares
the lease until then. A surrender frees it at once, as ever.
"""

import logging
import os
import select
import socket
import threading
from contextlib import suppress

from kvkeeper.ipc import lease
from kvkeeper.ipc.host_memory import HostRegion

logger = logging.getLogger(__name__)

_SO_PEERPIDFD = 77
"""From Linux 6.5 on. It works across process namespaces."""
_POLL_MILLISECONDS = 200


def close_after_exit(fd: int, region: HostRegion, number: int, worker: socket.socket) -> None:
    """Takes `fd`, which holds lease `number`. Does not block."""
    try:
        process = worker.getsockopt(socket.SOL_SOCKET, _SO_PEERPIDFD)
    except OSError as error:
        os.close(fd)
        logger.warning(
            "cannot watch a worker's process (%s; it takes Linux 6.5): "
            "if it is killed, its kernels may overlap with its successor's",
            error.strerror,
        )
        return
    threading.Thread(target=_hold, args=(fd, region, number, process), daemon=True).start()


def _hold(fd: int, region: HostRegion, number: int, process: int) -> None:
    ending = select.poll()
    ending.register(process, select.POLLIN)
    with suppress(OSError, ValueError):  # The region has closed.
        while not ending.poll(_POLL_MILLISECONDS) and not lease.is_free(region, number):
            pass
    os.close(fd)
    os.close(process)
