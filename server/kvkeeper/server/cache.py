"""One named cache: who may drive it, and what happens when one of them fails."""

import contextlib
import copy
import hmac
import logging
import secrets
import threading
import time
from collections.abc import Iterator

from kvkeeper.config.limits import MAX_STEPS_AHEAD
from kvkeeper.ipc.cuda_lease import pidfd_of
from kvkeeper.ipc.signals import BOUND, DUMMY_READY, KERNELS, SIGNAL
from kvkeeper.kernels.tables import Records
from kvkeeper.server.peers import Peer, QueuePeer, SocketPeer, hang_up
from kvkeeper.server.session.deadline import Deadline
from kvkeeper.server.session.dispatch import Launching
from kvkeeper.server.session.parts import Store
from kvkeeper.server.session.pipeline import Pipeline
from kvkeeper.server.session.workers import Worker, WorkerSet
from kvkeeper.v1 import cache_pb2
from kvkeeper.v1.config_pb2 import CacheConfig
from kvkeeper.v1.errors import Aborted, FailedPrecondition, KvkeeperError
from kvkeeper.v1.step_pb2 import EpochEnded, Join, Joined, OpenSessionResponse, StreamStepsResponse

logger = logging.getLogger(__name__)

_FENCED = "another scheduler has taken over the cache"
_OTHER_MODEL = "the worker has another model than the one that wrote the cache's blocks"
_STUCK_SECONDS = 2


class Cache:
    """Any thread may call any method."""

    def __init__(self, name: str, config: CacheConfig, store: Store, memory_bytes: int) -> None:
        self.name, self.config, self.memory_bytes = name, config, memory_bytes
        self._store = store
        self._pipeline = Pipeline(store, self._end_epoch)
        self.header, self.stats = self._pipeline.header, self._pipeline.stats
        self._lock = threading.Lock()
        self._gone: KvkeeperError | None = None
        self._session = b""
        self._scheduler: Peer | None = None
        self._last_ending = EpochEnded()
        self._crew = WorkerSet(store, self._pipeline, self._lock)
        self._deadline = Deadline()
        self.watches_processes = store.memory.placement.device != "cpu"
        """Whether a worker's kernels can outlive its lease, so that its process must be watched."""
        self._model = b""
        """The digest of the model that has written the blocks."""

    @contextlib.contextmanager
    def _open(self) -> Iterator[None]:
        with self._lock:
            if self._gone:
                raise type(self._gone)(*self._gone.args)
            yield

    def check_fingerprint(self, fingerprint: str) -> None:
        if fingerprint and fingerprint != self.config.model_fingerprint:
            raise FailedPrecondition(
                f"model_fingerprint: cache {self.name!r} holds the keys and values of "
                f"{self.config.model_fingerprint!r}, not {fingerprint[:256]!r}"
            )

    # Schedulers

    def open_session(self) -> OpenSessionResponse:
        pipeline, session = self._pipeline, secrets.token_bytes(16)
        with self._open():
            self._session = session
            self._dismiss_scheduler(FailedPrecondition(_FENCED))
            pipeline.drop_queued(_FENCED)
        while True:  # Until the worker has finished, or its deadline has ended the epoch.
            with self._open():
                self._check_session(session)
                if pipeline.waiting_for:
                    self._end_epoch("scheduler", _FENCED)
                if not len(pipeline):
                    pipeline.answers.clear()
                    return OpenSessionResponse(
                        header=self.header,
                        session=session,
                        next_step=pipeline.next_number,
                        max_steps_ahead=MAX_STEPS_AHEAD,
                        rows=self._store.block_tables.request_table.ids,
                    )
            time.sleep(0.001)

    def join(self, request: Join, peer: Peer) -> None:
        with self._open():
            if request.header.incarnation not in (0, self.header.incarnation):
                raise FailedPrecondition(f"cache {self.name!r} is a new one: its content is gone")
            self._check_session(request.session)
            self._dismiss_scheduler(Aborted("the session has joined on another stream"))
            self._scheduler = peer
            peer.send(StreamStepsResponse(header=self.header, joined=Joined()).SerializeToString())
            if 0 < request.header.epoch < self.header.epoch:
                self._announce_ending(peer)

    def leave(self, peer: Peer) -> None:
        with self._lock:
            if self._scheduler is peer:
                self._scheduler = None

    def wait_for_answers(self, peer: QueuePeer) -> None:
        while not peer.is_closed:
            with self._lock:
                if not self._pipeline.owes(peer):
                    return
            time.sleep(0.01)

    def submit(self, request: bytes, peer: Peer) -> None:
        with self._lock:
            if peer is self._scheduler:
                self._pipeline.submit(request, peer)

    def submit_without_session(self, request: bytes, peer: Peer) -> None:
        with self._open():
            if self._scheduler is not None:
                raise FailedPrecondition(f"a scheduler's stream drives cache {self.name!r}")
            number = self._pipeline.next_number
            self._pipeline.submit(request, peer)
            if self._pipeline.next_number != number:  # A session's rows would now be out of date.
                self._session = b""

    def end_epoch(self, session: bytes, epoch: int, reason: str) -> EpochEnded:
        with self._open():
            self._check_session(session)
            if epoch == self.header.epoch:
                self._end_epoch("scheduler", f"the scheduler ended the epoch: {reason[:1024]!r}")
            return self._last_ending

    def _check_session(self, session: bytes) -> None:
        if not self._session or not hmac.compare_digest(session, self._session):
            raise FailedPrecondition(_FENCED)

    def _dismiss_scheduler(self, error: KvkeeperError) -> None:
        peer, self._scheduler = self._scheduler, None
        if peer is not None:
            hang_up(peer, error)

    # Workers

    def attach(self, peer: SocketPeer, has_deadline: bool) -> Worker:
        process = pidfd_of(peer.channel) if self.watches_processes else contextlib.nullcontext()
        with process as pidfd, self._open():
            worker = self._crew.admit(peer, pidfd, has_deadline)
        logger.info("a worker has attached to cache %r", self.name)
        return worker

    def complete(self, worker: Worker, number: int, counts: bytes, attachment: bytes) -> None:
        with self._lock:
            if worker.peer is not self._pipeline.worker:
                raise Aborted("this worker has no frame")
            if worker.model is None:
                raise FailedPrecondition("it has not named its model: run the same version")
            self._pipeline.complete(number, counts, attachment)

    def bind_model(self, worker: Worker, digest: bytes, last_taken: int) -> None:
        """`last_taken` is the number of the last step whose frame the worker has started on."""
        pipeline = self._pipeline
        with self._lock:
            if worker not in self._crew.members:
                return
            has_turn = worker.peer is pipeline.worker
            is_at_work = has_turn and pipeline.has_signalled(last_taken)
            has_written = is_at_work and bool(worker.model)
            worker.model = digest
            must_end = has_turn and self._follow_model(has_written)
            if has_turn and not is_at_work:
                pipeline.restart_worker(voids_frames=must_end)
            if not (must_end and is_at_work):
                worker.peer.send(SIGNAL.pack(BOUND, must_end, 0))
            if must_end:
                self._end_epoch("model_changed", _OTHER_MODEL)

    def _follow_model(self, has_written: bool = False) -> bool:
        """Starts cold if the worker whose turn it is has another model than wrote the blocks.

        Returns whether the epoch must end, since requests or steps may rest on those blocks.
        """
        members = self._crew.members
        if not members or (model := members[0].model) is None or model == self._model:
            return False
        has_written |= self._pipeline.has_written or bool(self._store.index.indexed().any())
        self._model, self._pipeline.has_written = model, False
        if has_written:
            logger.warning("cache %r starts cold: %s", self.name, _OTHER_MODEL)
            self._pipeline.drop_index(for_other_model=True)
        return has_written and self._pipeline.is_in_use

    def send_kernels(self, worker: Worker, takes_turns: bool) -> None:
        """Lets a worker launch its own frames and moves, where the kernels are Triton's."""
        with self._lock:
            if worker in self._crew.members:
                kernels = self._store.launcher.kernels
                worker.peer.send(SIGNAL.pack(KERNELS, 0, 0) + kernels)
                if kernels:
                    worker.launching = Launching.IN_TURN if takes_turns else Launching.ALL
                    self._crew.resume()

    def build_dummy(self, worker: Worker, *shape: int) -> None:
        with self._lock:
            if worker in self._crew.members:
                self._store.frames.build_dummy(worker.dummy_buffer, *shape)
                worker.peer.send(SIGNAL.pack(DUMMY_READY, worker.dummy_buffer, 0))
                if worker.peer is self._pipeline.worker:  # It is warming up, not hung.
                    self._pipeline.worker_since = time.perf_counter()

    def detach(self, worker: Worker, error: KvkeeperError | None) -> None:
        """Without an error, and with no frame in its hands, a worker leaves the epoch as it is."""
        with self._lock:
            if worker not in self._crew.members:
                return
            failed = worker.peer is self._pipeline.worker and (error or self._pipeline.signalled)
            error = error or Aborted("it has left")
            self._crew.dismiss(worker, error)
            if failed:
                self._end_epoch("worker_failed", f"the worker failed: {error}")
            elif self._follow_model():
                self._end_epoch("model_changed", _OTHER_MODEL)
            self._crew.resume()

    def enforce_deadline(self, seconds: float) -> None:
        """For one thread, which calls it regularly. It takes the lock only when it has work, so
        that a busy cache delays no other's.
        """
        pipeline, since = self._pipeline, self._pipeline.worker_since
        is_timed = all(worker.has_deadline for worker in self._crew.members[:1])
        if pipeline.signalled and is_timed and self._deadline.has_passed(since, seconds):
            with self._lock:
                if pipeline.signalled and pipeline.worker_since == since:
                    reason = f"the worker took more than {seconds:g} s for a step"
                    self._end_epoch("worker_hung", reason)
        if self._crew.unwatched:
            with self._lock:
                if not self._gone:
                    self._crew.poll_leases()

    def _end_epoch(self, cause: str, reason: str) -> None:
        if self._pipeline.signalled and self._pipeline.worker:
            self._crew.dismiss(self._crew.members[0], Aborted(reason))
        self._follow_model()  # What was safe for one worker may not be for its successor.
        self._last_ending, senders = self._pipeline.end_epoch(reason)
        self.stats.recoveries[cause] += 1
        for peer in senders | ({self._scheduler} if self._scheduler else set()):
            self._announce_ending(peer)
        self._crew.resume()
        logger.warning("cache %r is in epoch %d: %s", self.name, self.header.epoch, reason)

    def _announce_ending(self, peer: Peer) -> None:
        if peer is self._scheduler:
            self._pipeline.catch_up(peer)  # The safe tokens count every step that is done.
        response = StreamStepsResponse(header=self.header, epoch_ended=self._last_ending)
        peer.send(response.SerializeToString())

    # Everyone

    def describe(self) -> cache_pb2.Cache:
        """Never older than an answer that the caller has had, unless the cache is stuck."""
        if self._lock.acquire(timeout=_STUCK_SECONDS):  # Whoever sent it may still be at work.
            self._lock.release()
        return cache_pb2.Cache(name=self.name, config=self.config, status=self.status())

    def status(self) -> cache_pb2.CacheStatus:
        """Read without the lock, so that watching never stalls a step."""
        pipeline, occupancy = self._pipeline, self._store.surveyor.survey()
        return cache_pb2.CacheStatus(
            header=self.header,
            device=self._store.memory.placement.device,
            memory_bytes=self.memory_bytes,
            live_requests=len(self._store.block_tables.request_table.ids),
            blocks_in_use=occupancy.in_use,
            blocks_indexed=occupancy.indexed,
            occupancy=occupancy.picture,
            queued_steps=len(pipeline),
            next_step=pipeline.next_number,
            workers=len(self._crew.members),
            has_scheduler=self._scheduler is not None,
            waiting_for=pipeline.waiting_for,
        )

    @property
    def prefix_hit_tokens(self) -> int:
        return self._store.block_tables.request_table.prefix_hit_tokens

    def live_requests(self) -> list[cache_pb2.LiveRequest]:
        with self._open():
            return self._store.block_tables.live_requests()

    def index_entries(self) -> tuple[cache_pb2.Header, Records]:
        """With the header of that moment, which has the entries' generation."""
        with self._open():
            return copy.copy(self.header), self._store.index.entries()

    def drop_index(self) -> None:
        with self._open():
            self._pipeline.drop_index()
            self._pipeline.advance()

    def close(self, error: KvkeeperError) -> None:
        """Tells everyone why, and lets go of the memory."""
        with self._open():
            self._gone = error
            self._dismiss_scheduler(error)
            for worker in list(self._crew.members):
                self._crew.dismiss(worker, error)
            for peer in self._pipeline.end_epoch(str(error))[1]:
                hang_up(peer, error)
            self._store.close()
            # Without this cycle, the tables go with the cache and wait for no garbage collection.
            self._pipeline.on_ending = lambda cause, reason: None
