"""What happens to a session when something fails, or when its blocks go out of date.

A failure ends the *epoch*. All unanswered steps fail and all rows are cleared, but the store keeps
its blocks, and the scheduler learns how many tokens of each request are still sound.
"""

import logging
import threading

from kvkeeper.kernels.tables import OTHER_MODEL
from kvkeeper.server.peers import Peer, hang_up
from kvkeeper.server.session.pipeline import Failure, Parts, Pipeline
from kvkeeper.server.session.recovery import roll_back
from kvkeeper.server.session.scheduler_link import SchedulerLink
from kvkeeper.server.session.workers import Worker
from kvkeeper.v1.cache_pb2 import Header
from kvkeeper.v1.errors import Aborted, KvkeeperError
from kvkeeper.v1.step_pb2 import EpochEnded

logger = logging.getLogger(__name__)

MODEL_CHANGED = Failure(
    "model_changed", "the worker has another model than the one that wrote the cache's blocks"
)


class Epochs:
    """Owns the current epoch's pipeline. The caller holds the store's lock."""

    def __init__(self, name: str, parts: Parts, scheduler: SchedulerLink) -> None:
        self.pipeline = Pipeline(parts, epoch=0, next_number=1)
        self.last_ending = EpochEnded()
        self.final_error: KvkeeperError | None = None
        """Why the session has ended, if it has."""
        self._name, self._parts, self._scheduler = name, parts, scheduler
        self._progress, self._num_waiters = threading.Condition(parts.store.lock), 0
        self._closing: set[Peer] = set()

    def check_open(self) -> None:
        if self.final_error:
            raise type(self.final_error)(*self.final_error.args)

    def start_after(self, last: Pipeline) -> None:
        self.pipeline = Pipeline(self._parts, last.epoch + 1, last.next_number)
        self._update_header()

    def advance(self) -> None:
        self.pipeline.advance()
        self.react()

    def react(self) -> None:
        """Call it whenever the pipeline may have moved."""
        if self.pipeline.failure and not self.pipeline.signalled:
            self.end(self.pipeline.failure)
        if self._num_waiters:
            self._progress.notify_all()
        if self._closing:
            for peer in self._closing - _senders(self.pipeline):
                self._closing.remove(peer)
                peer.close()

    def wait_for_progress(self) -> None:
        """Releases the lock until the pipeline may have moved."""
        self._num_waiters += 1
        self._progress.wait()
        self._num_waiters -= 1
        self.check_open()

    def close_when_answered(self, peer: Peer) -> None:
        self._closing.add(peer)
        self.react()

    def end(self, failure: Failure) -> None:
        parts, pipeline, worker = self._parts, self.pipeline, self._parts.workers.active
        if pipeline.signalled and worker is not None and worker is pipeline.signalled_worker:
            self.dismiss(worker, Aborted(failure.reason))
        self.follow_model()  # What was safe for one worker may not be for its successor.
        safe_tokens = roll_back(parts.store, parts.block_tables, pipeline)
        parts.frames.forget_all()  # One may be half built, or its launches may never have run.
        self.start_after(pipeline)
        self.last_ending = EpochEnded(
            reason=failure.reason, next_step=pipeline.next_number, safe_tokens=safe_tokens
        )
        parts.stats.count_recovery(failure.cause)
        for peer in _senders(pipeline) | {self._scheduler.peer}:
            if peer is not None:
                self.announce_ending(peer)
        logger.warning(
            "cache %r is in epoch %d: %s", self._name, pipeline.epoch + 1, failure.reason
        )
        self.react()

    def announce_ending(self, peer: Peer) -> None:
        if peer is self._scheduler.peer:
            self._parts.responder.catch_up(peer)  # The safe tokens count every step that is done.
        self._parts.responder.tell(peer, epoch_ended=self.last_ending)

    def end_last(self, error: KvkeeperError) -> None:
        """Ends the session, and disconnects the scheduler and the workers."""
        parts, pipeline, self.final_error = self._parts, self.pipeline, error
        parts.workers.dismiss_all(error)
        roll_back(parts.store, parts.block_tables, pipeline)
        self._scheduler.disconnect(error)
        for peer in _senders(pipeline):
            hang_up(peer, error)
        self.pipeline = Pipeline(parts, pipeline.epoch, pipeline.next_number)
        self.react()

    def dismiss(self, worker: Worker, error: KvkeeperError) -> None:
        self._parts.workers.dismiss(worker, error)
        self._parts.frames.forget_all()  # It may have written to any of them, however it left.

    def follow_model(self) -> bool:
        """Starts cold if the active worker has another model than the one that wrote the blocks.

        Returns whether the epoch must end, since requests or steps may rest on those blocks.
        """
        store, worker = self._parts.store, self._parts.workers.active
        if worker is None or worker.model is None or worker.model == store.model:
            return False
        if not store.change_model(worker.model):
            return False
        logger.warning("cache %r starts cold: %s", self._name, MODEL_CHANGED.reason)
        self.drop_index(OTHER_MODEL)
        return bool(self._parts.block_tables.requests.ids or self.pipeline.validated())

    def drop_index(self, origin: int) -> None:
        """Nothing that is computed from older bytes is indexed again, or counts as safe."""
        self._parts.store.drop_index(origin)
        self._parts.block_tables.outdate(origin)
        self.pipeline.notice_drop()
        self._update_header()

    def _update_header(self) -> None:
        store, epoch = self._parts.store, self.pipeline.epoch
        self._parts.responder.set_header(
            Header(incarnation=store.incarnation, epoch=epoch, index_generation=store.generation)
        )


def _senders(pipeline: Pipeline) -> set[Peer]:
    return {step.peer for step in pipeline.unanswered()}
