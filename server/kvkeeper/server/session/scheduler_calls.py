"""What a scheduler can ask of a session. Any thread may call, and each method takes the lock."""

from kvkeeper.config.limits import MAX_STEPS_AHEAD
from kvkeeper.server.peers import Peer
from kvkeeper.server.session.epochs import Epochs
from kvkeeper.server.session.pipeline import Failure, Parts
from kvkeeper.server.session.scheduler_link import FENCED, SchedulerLink
from kvkeeper.v1.errors import Aborted, FailedPrecondition
from kvkeeper.v1.step_pb2 import EndEpochResponse, Join, Joined, OpenSessionResponse


class SchedulerCalls:
    def __init__(self, name: str, parts: Parts, link: SchedulerLink, epochs: Epochs) -> None:
        self._name, self._parts, self._link, self._epochs = name, parts, link, epochs
        self._lock = parts.store.lock

    def open(self) -> OpenSessionResponse:
        """Makes the caller the scheduler, once the validated steps of the last one are over."""
        epochs, responder = self._epochs, self._parts.responder
        with self._lock:
            epochs.check_open()
            key = self._link.replace()
            epochs.pipeline.drop_queued(FENCED)
            epochs.react()
            while len(epochs.pipeline):  # The worker finishes them, or its deadline passes.
                if epochs.pipeline.waiting_for:
                    epochs.end(Failure("scheduler", FENCED))
                else:
                    epochs.wait_for_progress()
                    self._link.check(key)
            responder.forget_answers()
            return OpenSessionResponse(
                header=responder.header,
                session=key,
                next_step=epochs.pipeline.next_number,
                max_steps_ahead=MAX_STEPS_AHEAD,
                rows=self._parts.block_tables.requests.ids,
            )

    def join(self, request: Join, peer: Peer) -> None:
        with self._lock:
            self._epochs.check_open()
            if request.header.incarnation not in (0, self._parts.store.incarnation):
                raise FailedPrecondition(f"cache {self._name!r} is a new one: its content is gone")
            self._link.check(request.session)
            self._link.connect(peer, Aborted("the scheduler has joined on another stream"))
            self._parts.responder.tell(peer, joined=Joined())
            if 0 < request.header.epoch < self._epochs.pipeline.epoch:
                self._epochs.announce_ending(peer)

    def submit(self, request: bytes, peer: Peer) -> None:
        with self._lock:
            if peer is self._link.peer:
                self._epochs.pipeline.submit(request, peer)
                self._epochs.react()

    def submit_alone(self, request: bytes, peer: Peer) -> None:
        """For a caller that has not opened the session."""
        with self._lock:
            self._epochs.check_open()
            if self._link.peer is not None:
                raise FailedPrecondition(f"a scheduler's stream drives cache {self._name!r}")
            pipeline = self._epochs.pipeline
            number = pipeline.next_number
            pipeline.submit(request, peer)
            if pipeline.next_number != number:  # A scheduler's rows are now out of date.
                self._link.fence()
            self._epochs.react()

    def leave(self, peer: Peer) -> None:
        """The stream has stopped sending. It is closed once it has had the answers that are due."""
        with self._lock:
            self._link.forget(peer)
            self._epochs.close_when_answered(peer)

    def end_epoch(self, key: bytes, epoch: int, reason: str) -> EndEpochResponse:
        epochs = self._epochs
        with self._lock:
            epochs.check_open()
            self._link.check(key)
            if epoch == epochs.pipeline.epoch:
                epochs.end(
                    Failure("scheduler", f"the scheduler ended the epoch: {reason[:1024]!r}")
                )
            return EndEpochResponse(header=self._parts.responder.header, ended=epochs.last_ending)
