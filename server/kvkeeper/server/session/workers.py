"""A cache's workers: the one that gets the frames, a standby, and those that may still write."""

import itertools
import logging
import os
import threading
import time
from dataclasses import dataclass

from kvkeeper.config.limits import check_limit
from kvkeeper.ipc import lease
from kvkeeper.ipc.cuda_lease import share_until_exit
from kvkeeper.ipc.frame_layout import NUM_BUFFERS, NUM_STEP_BUFFERS
from kvkeeper.ipc.signals import dismissal
from kvkeeper.server.peers import SocketPeer
from kvkeeper.server.session.dispatch import Launching
from kvkeeper.server.session.parts import Store
from kvkeeper.server.session.pipeline import Pipeline
from kvkeeper.v1.errors import KvkeeperError, ResourceExhausted
from kvkeeper.v1.local_pb2 import Welcome

logger = logging.getLogger(__name__)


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
    """The caller holds `lock`, which is the cache's."""

    def __init__(self, store: Store, pipeline: Pipeline, lock: threading.Lock) -> None:
        self.members: list[Worker] = []
        """In the order of their turn."""
        self._store, self._pipeline, self._lock = store, pipeline, lock
        self._leases = itertools.count()
        self.unwatched: list[Worker] = []
        """Suspects that no thread could be started for. `poll_leases` looks after them."""

    def admit(self, peer: SocketPeer, pidfd: int | None, has_deadline: bool) -> Worker:
        """Sends the memory's descriptors. With a pidfd, the lease lasts as long as that process."""
        check_limit("the number of the cache's workers", len(self.members) + 1, "MAX_WORKERS")
        buffer_index = min(
            set(range(NUM_STEP_BUFFERS, NUM_BUFFERS))
            - {member.dummy_buffer for member in self.members}
        )
        worker, memory = (
            Worker(peer, next(self._leases), buffer_index, has_deadline),
            self._store.memory,
        )
        welcome = Welcome(lease=worker.lease)
        welcome.MergeFrom(memory.placement)
        fd = lease.grant(memory.host, worker.lease)
        try:
            if pidfd is not None:
                share_until_exit(fd, memory.host, worker.lease, pidfd)
            peer.channel.send_with_fds(welcome.SerializeToString(), [fd, *memory.device_fds])
        except (OSError, RuntimeError) as error:  # Out of descriptors or threads, or it has gone.
            lease.surrender(fd, worker.lease)
            raise ResourceExhausted(f"the server cannot take a worker now: {error}") from None
        finally:
            os.close(fd)
        self._store.frames.forget(buffer_index)
        self.members.append(worker)
        self.resume()
        return worker

    def dismiss(self, worker: Worker, error: KvkeeperError) -> None:
        """A closed socket does not prove that a writer is gone. Only its lease does."""
        self.members.remove(worker)
        worker.peer.send_last(dismissal(error))
        self._store.frames.forget_all()  # It may have written to any of them, however it left.
        if worker.peer is self._pipeline.worker:
            self._pipeline.worker = None
            if not lease.is_free(self._store.memory.host, worker.lease):
                self._pipeline.suspects += 1
                try:
                    threading.Thread(target=self._outwait, args=(worker,), daemon=True).start()
                except RuntimeError as cause:
                    logger.warning("polling for a dismissed worker's lease: %s", cause)
                    self.unwatched.append(worker)

    def _outwait(self, worker: Worker) -> None:
        host = self._store.memory.host
        while host.fd >= 0:
            try:
                lease.wait_until_free(host, worker.lease)
                break
            except OSError:  # Closed just now, or out of descriptors for now.
                time.sleep(0.05)
        with self._lock:
            if host.fd >= 0:
                self._acquit()

    def poll_leases(self) -> None:
        for worker in self.unwatched.copy():
            if lease.is_free(self._store.memory.host, worker.lease):
                self.unwatched.remove(worker)
                self._acquit()

    def _acquit(self) -> None:
        self._pipeline.suspects -= 1
        self._store.frames.forget_all()
        self.resume()

    def resume(self) -> None:
        """Gives the frames to the worker whose turn it is."""
        self._pipeline.worker = None
        for worker in self.members[:1]:
            self._pipeline.worker, self._pipeline.worker_launching = worker.peer, worker.launching
        self._pipeline.advance()
