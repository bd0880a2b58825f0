"""What a worker can ask of a session. Any thread may call, and each method takes the lock."""

import contextlib
import logging

from kvkeeper.ipc.cuda_lease import pidfd_of
from kvkeeper.ipc.signals import BOUND, DUMMY_READY, KERNELS, SIGNAL
from kvkeeper.server.peers import SocketPeer
from kvkeeper.server.session.deadline import Deadline
from kvkeeper.server.session.epochs import MODEL_CHANGED, Epochs
from kvkeeper.server.session.pipeline import Failure, Parts
from kvkeeper.server.session.workers import Launching, Worker
from kvkeeper.v1.errors import Aborted, FailedPrecondition, KvkeeperError

logger = logging.getLogger(__name__)


class WorkerCalls:
    def __init__(self, name: str, parts: Parts, epochs: Epochs) -> None:
        self.watches_processes = parts.store.device.is_cuda
        """Whether a worker's kernels can outlive its lease, so that its process must be watched."""
        self._name, self._parts, self._epochs = name, parts, epochs
        self._lock, self._workers, self._deadline = parts.store.lock, parts.workers, Deadline()

    def attach(self, peer: SocketPeer, has_deadline: bool) -> Worker:
        process = pidfd_of(peer.channel) if self.watches_processes else contextlib.nullcontext()
        with process as pidfd, self._lock:
            self._epochs.check_open()
            worker = self._workers.admit(peer, pidfd, has_deadline)
            self._parts.frames.forget(worker.dummy_buffer)
            self._epochs.advance()
        logger.info("a worker has attached to cache %r", self._name)
        return worker

    def complete(self, worker: Worker, number: int, counts: bytes, attachment: bytes) -> None:
        with self._lock:
            if worker is not self._workers.active:
                raise Aborted("this worker has no frame")
            if worker.model is None:
                raise FailedPrecondition("it has not named its model: run the same version")
            self._epochs.pipeline.complete(number, counts, attachment)
            self._epochs.react()

    def bind_model(self, worker: Worker, digest: bytes, last_taken: int) -> None:
        """`last_taken` is the number of the last step whose frame the worker has started on."""
        with self._lock:
            if worker not in self._workers.members:
                return
            pipeline, is_active = self._epochs.pipeline, worker is self._workers.active
            is_at_work = is_active and pipeline.has_signalled(last_taken)
            if is_at_work and worker.model and worker.model != digest:
                self._parts.store.note_write()
            worker.model = digest
            must_end = is_active and self._epochs.follow_model()
            if is_active and not is_at_work:
                pipeline.restart_clock()
                if must_end:  # It can then stay when the epoch ends.
                    pipeline.recall_frames()
            if not (must_end and is_at_work):
                worker.peer.send(SIGNAL.pack(BOUND, must_end, 0))
            if must_end:
                self._epochs.end(MODEL_CHANGED)

    def send_kernels(self, worker: Worker, one_at_a_time: bool) -> None:
        """Lets a worker launch its own frames and moves, where the kernels are Triton's."""
        with self._lock:
            if worker in self._workers.members:
                kernels = self._parts.dispatcher.kernels
                worker.peer.send(SIGNAL.pack(KERNELS, 0, 0) + kernels)
                if kernels:
                    worker.launching = Launching.ONE_AT_A_TIME if one_at_a_time else Launching.ALL
                    self._epochs.advance()

    def build_dummy(self, worker: Worker, *shape: int) -> None:
        with self._lock:
            if worker in self._workers.members:
                self._parts.frames.build_dummy(worker.dummy_buffer, *shape)
                worker.peer.send(SIGNAL.pack(DUMMY_READY, worker.dummy_buffer, 0))
                if worker is self._workers.active:
                    self._epochs.pipeline.restart_clock()

    def detach(self, worker: Worker, error: KvkeeperError | None) -> None:
        """A worker that leaves without an error, and owes no report, leaves the epoch as it is."""
        epochs = self._epochs
        with self._lock:
            if worker not in self._workers.members:
                return
            has_failed = worker is self._workers.active and (error or epochs.pipeline.signalled)
            error = error or Aborted("it has left")
            epochs.dismiss(worker, error)
            if has_failed:
                epochs.end(Failure("worker_failed", f"the worker failed: {error}"))
            elif epochs.follow_model():
                epochs.end(MODEL_CHANGED)
            epochs.advance()

    def enforce_deadline(self, seconds: float) -> None:
        """For one thread, which calls it regularly.

        It takes the lock only when it has work, so that a busy cache delays no other's deadline.
        """
        epochs, leases = self._epochs, self._parts.store.leases
        worker, since = epochs.pipeline.signalled_worker, epochs.pipeline.worker_since
        is_timed = epochs.pipeline.signalled and worker and worker.has_deadline
        if is_timed and self._deadline.has_passed(since, seconds):
            with self._lock:
                if epochs.pipeline.signalled and epochs.pipeline.worker_since == since:
                    reason = f"the worker took more than {seconds:g} s for a step"
                    epochs.end(Failure("worker_hung", reason))
        if leases.unwatched:
            with self._lock:
                if not epochs.final_error:
                    leases.poll()
