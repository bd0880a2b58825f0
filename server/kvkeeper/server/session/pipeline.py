"""Takes each step through its stages, in order. The caller holds the store's lock.

queued     `submit` has parsed it, and its number is the next.
prepared   `_prepare` has validated it, applied it to the block tables, and built its frame.
signalled  `_start` has made its moves, and told the worker that the frame is ready.
done       `complete` has taken the worker's report, published its entries, and answered.
"""

import logging
from collections import deque
from time import perf_counter
from typing import NamedTuple

from google.protobuf.message import DecodeError

from kvkeeper.config.limits import MAX_ATTACHMENT_BYTES, MAX_STEPS_AHEAD, check_limit
from kvkeeper.ipc.frame_layout import HEADER_FIELDS, NUM_STEP_BUFFERS
from kvkeeper.server.observability.stats import Stats
from kvkeeper.server.peers import Peer, refused
from kvkeeper.server.session.block_tables import BlockTables
from kvkeeper.server.session.dispatch import Dispatcher
from kvkeeper.server.session.frames import FrameBuilder
from kvkeeper.server.session.responder import Responder
from kvkeeper.server.session.step import USUAL_BYTES, Parser, PendingStep
from kvkeeper.server.session.workers import Worker, WorkerSet
from kvkeeper.server.store.block_store import BlockStore
from kvkeeper.v1.codec.steps import Field
from kvkeeper.v1.errors import Aborted, FailedPrecondition, InvalidArgument, KvkeeperError
from kvkeeper.v1.step_pb2 import StepWaiting

logger = logging.getLogger(__name__)

_EPOCH, _GENERATION = Field.EPOCH.value, Field.INDEX_GENERATION.value
_ATTACHMENT, _WRITTEN = Field.ATTACHMENT.value, Field.WRITTEN_BLOCKS.value
_HITS = Field.ADMITTED_POSITIONS.value
_NUM_TOKENS, _NUM_DECODE_TOKENS, _NUM_DRAFTS = map(
    HEADER_FIELDS.index, ("num_tokens", "num_decode_tokens", "num_drafts")
)


class Failure(NamedTuple):
    """Why an epoch cannot go on."""

    cause: str
    """A label for the metrics."""
    reason: str


_STALE_HIT = Failure("stale_hit", "a prefix hit rests on an index that has been dropped since")


class Parts(NamedTuple):
    """The parts of a session that a step passes through."""

    store: BlockStore
    block_tables: BlockTables
    frames: FrameBuilder
    dispatcher: Dispatcher
    workers: WorkerSet
    responder: Responder
    stats: Stats


class Pipeline:
    """The steps of one epoch. The session makes a new pipeline for the next.

    Nothing is tried twice. If the server's own work on a step raises, `failure` is set and no
    further step starts. The session ends the epoch once the worker has reported its frames.
    """

    def __init__(self, parts: Parts, epoch: int, next_number: int) -> None:
        self.epoch, self.next_number = epoch, next_number
        self.failure: Failure | None = None
        self.done_serial = parts.store.serial
        """The serial of the last step that is done. The writes of later ones are not certain."""
        self.signalled = 0
        """How many of the prepared steps, the oldest ones, a worker has been given."""
        self.signalled_worker: Worker | None = None
        self.worker_since = 0.0
        """When that worker could start on its oldest frame."""
        self._store, self._block_tables, self._frames, self._dispatcher = parts[:4]
        self._workers, self._responder, self._stats = parts[4:]
        self._unfenced = parts.store.leases.unfenced
        self._queued: deque[PendingStep] = deque()
        self._prepared: deque[PendingStep] = deque()
        self._lost: list[PendingStep] = []
        """Steps that the worker has finished, but which failed here and have no answer."""
        self._parsers: list[Parser] = []
        """Those that no step has."""
        # This is a stack, since the buffer that was just freed is the one in the CPU's caches.
        self._free_buffers = list(reversed(range(NUM_STEP_BUFFERS)))

    def __len__(self) -> int:
        return len(self._queued) + len(self._prepared) + len(self._lost)

    def validated(self) -> tuple[PendingStep, ...]:
        """The steps that the block tables include and that have no answer, oldest first."""
        return *self._lost, *self._prepared

    def unanswered(self) -> tuple[PendingStep, ...]:
        return *self._lost, *self._prepared, *self._queued

    @property
    def waiting_for(self) -> str:
        if self._unfenced and len(self):
            return "a failed worker to release the cache's memory"
        return "a worker to attach" if self._workers.active is None and len(self) else ""

    def submit(self, message: bytes, peer: Peer) -> None:
        step = PendingStep(message, peer, self.next_number)
        try:
            step.parse(self._parsers.pop() if self._parsers else Parser())
            if (epoch := step.sizes[_EPOCH]) and epoch != self.epoch:
                raise Aborted(f"step {step.number} is for epoch {epoch}, not {self.epoch}")
            if step.number != self.next_number:
                self._take_resent(step.number, peer)
                return
            if len(self._queued) + len(self._prepared) >= MAX_STEPS_AHEAD:
                check_limit("the number of unanswered steps", len(self) + 1, "MAX_STEPS_AHEAD")
            if (size := step.sizes[_ATTACHMENT]) > MAX_ATTACHMENT_BYTES:
                check_limit("the attachment's size", size, "MAX_ATTACHMENT_BYTES")
        except KvkeeperError as error:
            self._responder.refuse(peer, step.number if step.is_parsed else 0, error)
            return
        except DecodeError:
            raise
        except Exception as error:
            self._fail(error)
        self._queued.append(step)
        self.next_number += 1
        self.advance()

    def _take_resent(self, number: int, peer: Peer) -> None:
        if number > self.next_number:
            raise Aborted(f"step {number} is out of turn: the next is {self.next_number}")
        if self._responder.replay(peer, number):
            return
        step = next((each for each in self.unanswered() if each.number == number), None)
        if step is None:
            raise FailedPrecondition(f"step {number} is too old: the next is {self.next_number}")
        if step.peer is not peer:
            self._responder.tell(step.peer, refused=refused(Aborted("it was sent again"), number))
        step.peer, step.waiting_for = peer, ""
        self._tell_waiting()

    def advance(self, may_answer: bool = True) -> None:
        """Takes every step as far as it can go. Without `may_answer`, stops short of any answer."""
        queued, prepared = self._queued, self._prepared
        try:
            while not (self._unfenced or self.failure):
                if self.signalled < len(prepared):
                    step = prepared[self.signalled]
                    if (step.num_tokens or may_answer) and (self._start(step) or self.failure):
                        continue
                # The positions after a step with drafts depend on how many are accepted.
                if not queued or not self._free_buffers or (prepared and prepared[-1].has_drafts):
                    break
                if not self._prepare(queued[0], may_answer):
                    break
        except Exception as error:
            self._fail(error)
        if not self.failure and (self._workers.active is None or self._unfenced):
            self._tell_waiting()

    def _prepare(self, step: PendingStep, may_answer: bool) -> bool:
        """This overlaps with the forward passes of the steps before. False if it is refused."""
        block_tables, buffer_index, began = (
            self._block_tables,
            self._free_buffers[-1],
            perf_counter(),
        )
        try:
            step.moves = block_tables.apply(step, buffer_index)
        except KvkeeperError as error:
            if may_answer:
                self._responder.refuse(step.peer, self._queued.popleft().number, error)
                self.drop_queued(f"step {step.number}, before it, was refused")
                self.next_number = step.number
            return False
        validated = perf_counter()
        step.launches = self._frames.build(buffer_index)
        header = block_tables.headers[buffer_index]
        step.buffer_index, step.serial = self._free_buffers.pop(), self._store.serial
        step.num_tokens, step.has_drafts = header[_NUM_TOKENS], header[_NUM_DRAFTS] > 0
        step.decode_tokens = header[_NUM_DECODE_TOKENS]
        step.times = began, validated, perf_counter()
        if self._store.generation > 1:
            self._check_generation(step)
            step.has_stale_hit |= block_tables.hits_other_model
        self._prepared.append(self._queued.popleft())
        return True

    def _check_generation(self, step: PendingStep) -> None:
        if 0 < step.sizes[_GENERATION] < self._store.generation:
            step.publishes = False
            step.has_stale_hit |= bool(step.values(_HITS).any())

    def _start(self, step: PendingStep) -> bool:
        """Hands the step to the worker, or finishes it if it is empty. False if it must wait."""
        if step.has_stale_hit:
            self.failure = _STALE_HIT
            return False
        if not step.num_tokens:
            if self.signalled:
                return False
            if step.moves:
                self._dispatcher.move(step.moves)
            self._finish(self._retire(), b"", b"")
            return True
        if (worker := self._workers.active) is None:
            return False
        signal = self._dispatcher.start(step, worker.launching, self.signalled > 0)
        if signal is None:
            return False
        worker.peer.send(signal)
        if not self.signalled:
            self.signalled_worker, self.worker_since = worker, perf_counter()
        self.signalled += 1
        return True

    def complete(self, number: int, counts: bytes, attachment: bytes) -> None:
        """Takes the worker's report on its oldest frame. Raises if the report cannot be right."""
        if not self.signalled or number != self._prepared[0].number:
            raise InvalidArgument(f"step {number} was reported done out of turn")
        if len(attachment) > MAX_ATTACHMENT_BYTES:
            check_limit("the attachment's size", len(attachment), "MAX_ATTACHMENT_BYTES")
        step, accepted, is_sound = self._prepared[0], b"", True
        if step.has_drafts or counts:
            try:
                accepted, moves = self._block_tables.apply_accepted(step.buffer_index, counts)
                if moves:
                    self._dispatcher.move(moves)
            except InvalidArgument:
                raise
            except Exception as error:
                self._fail(error)
                is_sound = False
        self.signalled -= 1
        self._retire()
        since, self.worker_since = self.worker_since, perf_counter()
        self._stats.worker.add(self.worker_since - since)
        # The worker is idle until its next frame, so that goes before the answer.
        self.advance(may_answer=False)
        if is_sound and not self._lost:  # No answer may overtake a step that has none.
            self._finish(step, accepted if step.has_drafts else b"", attachment)
        else:
            self._lost.append(step)
        self.advance()

    def _retire(self) -> PendingStep:
        step = self._prepared.popleft()
        self._free_buffers.append(step.buffer_index)
        return step

    def _finish(self, step: PendingStep, accepted: bytes, attachment: bytes) -> None:
        try:
            if step.publishes:
                self._publish(step)
            if not self._store.is_written and (step.num_tokens or step.sizes[_WRITTEN]):
                self._store.note_write()
            hits = sum(step.values(_HITS).tolist()) if step.sizes[_HITS] else 0
            self._stats.count_step(step.num_tokens, step.decode_tokens, hits, step.times)
            self._responder.done(step.peer, step.number, accepted, attachment)
            self.done_serial = step.serial
            if step.parser.capacity == USUAL_BYTES:
                self._parsers.append(step.parser)
        except Exception as error:
            self._fail(error)
            self._lost.append(step)

    def _publish(self, step: PendingStep) -> None:
        try:
            untrue = self._store.index.add(step.published(), step.serial)
        except Exception:  # The step itself is sound, and an entry less is only a miss.
            logger.exception("could not publish the entries of step %d", step.number)
            return
        if untrue:
            self._stats.count_untrue_entries(untrue)
            logger.warning(
                "step %d published %d entries that their blocks do not hold", step.number, untrue
            )

    def _fail(self, error: Exception) -> None:
        logger.error("the server failed on a step", exc_info=error)
        self.failure = Failure("server_failed", f"the server failed on a step: {error!r:.1024}")

    def _tell_waiting(self) -> None:
        reason = self.waiting_for
        for step in (*self._prepared, *self._queued) if reason else ():
            if step.waiting_for != reason:
                step.waiting_for = reason
                waiting = StepWaiting(number=step.number, waiting_for=reason)
                self._responder.tell(step.peer, waiting=waiting)

    def drop_queued(self, reason: str) -> None:
        """Refuses the steps that have not been validated yet."""
        self.next_number -= len(self._queued)
        while self._queued:
            step = self._queued.popleft()
            self._responder.refuse(step.peer, step.number, Aborted(reason))

    def notice_drop(self) -> None:
        """The index has been dropped, so no step from before may add to it or rest on it."""
        for step in self.unanswered():
            step.publishes = False
        for step in list(self._prepared)[self.signalled :]:
            self._check_generation(step)

    def has_signalled(self, number: int) -> bool:
        """Whether the worker owes a report on a step up to this one."""
        return bool(self.signalled) and self._prepared[0].number <= number

    def restart_clock(self) -> None:
        """The worker has shown that it is loading or warming up, and is not hung."""
        self.worker_since = perf_counter()

    def recall_frames(self) -> None:
        """The worker will skip the frames that it has been sent, so it owes no report."""
        self.signalled = 0
