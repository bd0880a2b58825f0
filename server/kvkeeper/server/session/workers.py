"""A session's workers: the active one, which gets the frames, and a standby."""

import os
from dataclasses import dataclass
from enum import IntEnum

from kvkeeper.config.limits import check_limit
from kvkeeper.ipc import lease
from kvkeeper.ipc.cuda_lease import share_until_exit
from kvkeeper.ipc.frame_layout import NUM_BUFFERS, NUM_STEP_BUFFERS
from kvkeeper.ipc.signals import dismissal
from kvkeeper.server.peers import SocketPeer
from kvkeeper.server.session.frame_buffers import FrameBuffers
from kvkeeper.server.store.leases import Leases
from kvkeeper.v1.errors import KvkeeperError, ResourceExhausted
from kvkeeper.v1.local_pb2 import Welcome


class Launching(IntEnum):
    """Which of a step's launches a worker starts itself."""

    NONE = 0
    ALL = 1
    ONE_AT_A_TIME = 2
    """All, and only once its frame before is done. So a step with moves need not wait here."""


@dataclass(eq=False)
class Worker:
    peer: SocketPeer
    lease: int
    dummy_buffer: int
    has_deadline: bool
    model: bytes | None = None
    """Its model's digest: empty for a model without one, and None until the worker has said."""
    launching: Launching = Launching.NONE


class WorkerSet:
    def __init__(self, leases: Leases, buffers: FrameBuffers) -> None:
        self.members: list[Worker] = []
        """In the order in which they become active."""
        self.active: Worker | None = None
        self._leases, self._buffers = leases, buffers

    def admit(self, peer: SocketPeer, pidfd: int | None, has_deadline: bool) -> Worker:
        """Sends the memory's descriptors. With a pidfd, the lease lasts as long as that process."""
        check_limit("the number of the cache's workers", len(self.members) + 1, "MAX_WORKERS")
        number, fd = self._leases.grant()
        welcome = Welcome(lease=number)
        welcome.MergeFrom(self._buffers.placement)
        try:
            if pidfd is not None:
                share_until_exit(fd, self._leases.region, number, pidfd)
            peer.channel.send_with_fds(welcome.SerializeToString(), self._buffers.fds_with(fd))
        except (OSError, RuntimeError) as error:  # Descriptors or threads are short, or it is gone.
            lease.surrender(fd, number)
            raise ResourceExhausted(f"the server cannot take a worker now: {error}") from None
        finally:
            os.close(fd)
        taken = {member.dummy_buffer for member in self.members}
        dummy_buffer = min(set(range(NUM_STEP_BUFFERS, NUM_BUFFERS)) - taken)
        self.members.append(worker := Worker(peer, number, dummy_buffer, has_deadline))
        self.active = self.members[0]
        return worker

    def dismiss(self, worker: Worker, error: KvkeeperError) -> None:
        """A closed socket does not prove that the active worker has stopped. Its lease does."""
        self.members.remove(worker)
        worker.peer.send_last(dismissal(error))
        if worker is self.active:
            self.active = next(iter(self.members), None)
            self._leases.revoke(worker.lease)

    def dismiss_all(self, error: KvkeeperError) -> None:
        for worker in self.members[::-1]:  # So that the standby is never the active one.
            self.dismiss(worker, error)
