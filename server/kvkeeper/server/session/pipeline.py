"""The life of a step: queued, accepted, signalled, done. The caller holds the cache's lock."""

import logging
import secrets
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

from google.protobuf.message import DecodeError

from kvkeeper.config.limits import MAX_ATTACHMENT_BYTES, MAX_STEPS_AHEAD, check_limit
from kvkeeper.ipc.frame_layout import HEADER_FIELDS, NUM_STEP_BUFFERS
from kvkeeper.kernels.parsed_step import Field
from kvkeeper.kernels.tables import DROPPED, OTHER_MODEL
from kvkeeper.server.observability.stats import Stats
from kvkeeper.server.peers import Peer, refused
from kvkeeper.server.session.dispatch import Dispatcher, Launching, Work
from kvkeeper.server.session.parts import Store
from kvkeeper.server.session.recovery import safe_tokens
from kvkeeper.v1.cache_pb2 import Header
from kvkeeper.v1.codec.wire import sized, tags_of, varint
from kvkeeper.v1.errors import Aborted, FailedPrecondition, InvalidArgument, KvkeeperError
from kvkeeper.v1.step_pb2 import EpochEnded, StepDone, StepRefused, StepWaiting, StreamStepsResponse

logger = logging.getLogger(__name__)

_RESPONSE, _DONE = tags_of(StreamStepsResponse), tags_of(StepDone)
_NUMBER, _EPOCH = Field.NUMBER.value, Field.EPOCH.value
_ATTACHMENT, _PUBLISHED = Field.ATTACHMENT.value, Field.PUBLISHED_BLOCKS.value
_WRITTEN = Field.WRITTEN_BLOCKS.value
_GENERATION, _HITS = Field.INDEX_GENERATION.value, Field.ADMITTED_POSITIONS.value
_NUM_TOKENS, _NUM_DECODE_TOKENS, _NUM_DRAFTS = map(
    HEADER_FIELDS.index, ("num_tokens", "num_decode_tokens", "num_drafts")
)


class Ending(NamedTuple):
    """Why an epoch cannot go on."""

    cause: str
    """A label for the metrics."""
    reason: str


_STALE_HIT = Ending("stale_hit", "a prefix hit rests on an index that has been dropped since")


class _Step(Work):
    # Set when the step is accepted.
    serial: int
    num_tokens: int
    decode_tokens: int
    has_drafts: bool
    writes: bool
    times: tuple[float, float, float]
    waiting_for = ""
    has_stale_hit = False

    def __init__(self, message: bytes, number: int, publishes: bool, peer: Peer) -> None:
        self.message, self.number, self.publishes, self.peer = message, number, publishes, peer


class Pipeline:
    """Nothing is tried twice. If the server's own work on a step raises, no further step starts.
    Once the worker has reported the frames that it has, `on_ending` must end the epoch.
    """

    def __init__(
        self, store: Store, on_ending: Callable[[str, str], None] = lambda cause, reason: None
    ) -> None:
        self.header = Header(incarnation=secrets.randbits(64) or 1)
        self.stats = Stats()
        self.next_number = 1
        self.worker: Peer | None = None
        self.worker_launching = Launching.NONE
        self.suspects = 0
        """Dismissed workers that could still write. Nothing moves while there is one."""
        self.worker_since = 0.0
        """When the worker could start on its oldest frame."""
        self.signalled = 0
        """How many of the accepted steps, the oldest ones, the worker has."""
        self.has_written = False
        """Whether a worker has written in a finished step. The cache resets it for each model."""
        self.answers: dict[int, tuple[Peer, bytes]] = {}
        """To the last steps done, and where each went, for a scheduler whose stream broke."""
        self._store, self.on_ending = store, on_ending
        self._dispatcher = Dispatcher(store, self.stats)
        self._epoch = self._generation = 1
        self._update_header()
        self._ending: Ending | None = None
        self._lost: list[_Step] = []
        """Steps that the worker has finished, but which failed here and have no answer."""
        self._queued: deque[_Step] = deque()
        self._accepted: deque[_Step] = deque()
        # A stack: the slot just freed is the one that the CPU's caches hold.
        self._free_slots = list(reversed(range(NUM_STEP_BUFFERS)))

    def _update_header(self) -> None:
        self.header.epoch, self.header.index_generation = self._epoch, self._generation
        self._encoded_header = StreamStepsResponse(header=self.header).SerializeToString()

    def __len__(self) -> int:
        return len(self._queued) + len(self._accepted) + len(self._lost)

    def _unanswered(self) -> tuple[_Step, ...]:
        return *self._lost, *self._accepted, *self._queued

    @property
    def is_in_use(self) -> bool:
        """Whether a request is live, or a checked step is unanswered."""
        return bool(self._store.block_tables.request_table.ids or self._accepted or self._lost)

    def restart_worker(self, voids_frames: bool) -> None:
        """For a worker that has taken none of its frames: it was loading, not hung."""
        self.worker_since = perf_counter()
        if voids_frames:  # It will skip them, so it can stay when the epoch ends.
            self.signalled = 0

    def has_signalled(self, number: int) -> bool:
        """Whether the worker owes a report on a step up to this one."""
        return bool(self.signalled) and self._accepted[0].number <= number

    @property
    def waiting_for(self) -> str:
        if self.suspects and len(self):
            return "a failed worker to release the cache's memory"
        return "a worker to attach" if self.worker is None and len(self) else ""

    def owes(self, peer: Peer) -> bool:
        return any(step.peer is peer for step in self._unanswered())

    def submit(self, message: bytes, peer: Peer) -> None:
        scanner, number = self._store.scanner, 0
        try:
            scanner.scan(message)
            sizes = scanner.sizes
            number = sizes[_NUMBER] or self.next_number
            if sizes[_EPOCH] and sizes[_EPOCH] != self._epoch:
                raise Aborted(f"step {number} is for epoch {sizes[_EPOCH]}, not {self._epoch}")
            if number != self.next_number:
                self._repeat(number, peer)
                return
            if len(self._queued) + len(self._accepted) >= MAX_STEPS_AHEAD:
                check_limit("the number of unanswered steps", len(self) + 1, "MAX_STEPS_AHEAD")
            if sizes[_ATTACHMENT] > MAX_ATTACHMENT_BYTES:
                check_limit("the attachment's size", sizes[_ATTACHMENT], "MAX_ATTACHMENT_BYTES")
        except KvkeeperError as error:
            self._refuse(number, peer, error)
            return
        except DecodeError:
            raise
        except Exception as error:
            self._fail(error)
            self._queued.append(_Step(message, self.next_number, False, peer))
        else:
            self._queued.append(_Step(message, number, sizes[_PUBLISHED] > 0, peer))
        self.next_number += 1
        self.advance()

    def _repeat(self, number: int, peer: Peer) -> None:
        if number > self.next_number:
            raise Aborted(f"step {number} is out of turn: the next is {self.next_number}")
        if number in self.answers:
            self._answer_again(number, peer)
            return
        for step in self._unanswered():
            if step.number == number:
                if step.peer is not peer:
                    self._tell(step.peer, refused=refused(Aborted("it was sent again"), number))
                step.peer, step.waiting_for = peer, ""
                self._tell_waiting()
                return
        raise FailedPrecondition(f"step {number} is too old: the next is {self.next_number}")

    def _answer_again(self, number: int, peer: Peer) -> None:
        _, answer = self.answers[number]
        self.answers[number] = peer, answer
        peer.send(answer)

    def catch_up(self, peer: Peer) -> None:
        """Sends the answers that went to an earlier stream, and may have been lost with it."""
        for number in [number for number, (to, _) in self.answers.items() if to is not peer]:
            self._answer_again(number, peer)

    def advance(self, may_answer: bool = True) -> None:
        """Takes every step as far as it can go. Without `may_answer`, stops short of any answer."""
        queued, accepted = self._queued, self._accepted
        try:
            while not (self.suspects or self._ending):
                if self.signalled < len(accepted):
                    step = accepted[self.signalled]
                    if (step.num_tokens or may_answer) and (self._start(step) or self._ending):
                        continue
                # Positions after a step with drafts depend on how many are accepted.
                if not queued or not self._free_slots or (accepted and accepted[-1].has_drafts):
                    break
                if not self._accept(queued[0], may_answer):
                    break
        except Exception as error:
            self._fail(error)
        if self._ending and may_answer and not self.signalled:
            self.on_ending(*self._ending)
        elif self.worker is None or self.suspects:
            self._tell_waiting()

    def _accept(self, step: _Step, may_answer: bool) -> bool:
        """Checks a step and builds its frame, which may overlap with the steps before it."""
        store, buffer_index, began = self._store, self._free_slots[-1], perf_counter()
        scanner = store.scanner
        scanner.scan(step.message)
        try:
            step.moves = store.block_tables.apply(step.message, buffer_index)
        except KvkeeperError as error:
            if may_answer:
                self._refuse(self._queued.popleft().number, step.peer, error)
                self.drop_queued(f"step {step.number}, before it, was refused")
                self.next_number = step.number
            return False
        checked = perf_counter()
        step.launches = store.frames.build(buffer_index)
        header, start = store.block_tables.headers[buffer_index], scanner.starts[_ATTACHMENT]
        step.attachment = step.message[start : start + scanner.sizes[_ATTACHMENT]]
        step.buffer_index, step.serial = self._free_slots.pop(), store.block_tables.serial
        step.num_tokens, step.has_drafts = header[_NUM_TOKENS], header[_NUM_DRAFTS] > 0
        step.writes = step.num_tokens > 0 or scanner.sizes[_WRITTEN] > 0
        step.decode_tokens = header[_NUM_DECODE_TOKENS]
        step.times = began, checked, perf_counter()
        if self._generation > 1:
            self._check_generation(step)
            step.has_stale_hit |= store.block_tables.hits_other_model
        self._accepted.append(self._queued.popleft())
        return True

    def _check_generation(self, step: _Step) -> None:
        scanner = self._store.scanner
        scanner.scan(step.message)
        if 0 < scanner.sizes[_GENERATION] < self._generation:
            step.publishes = False
            step.has_stale_hit |= any(scanner.column(_HITS))

    def _start(self, step: _Step) -> bool:
        """Hands the step to the worker, or finishes it if it is empty. False if it must wait."""
        if step.has_stale_hit:
            self._ending = _STALE_HIT
            return False
        if not step.num_tokens:
            if self.signalled:
                return False
            if step.moves:
                self._dispatcher.move(step.moves)
            self._finish(self._retire(), b"", b"")
            return True
        if self.worker is None:
            return False
        signal = self._dispatcher.start(step, self.worker_launching, self.signalled > 0)
        if signal is None:
            return False
        self.worker.send(signal)
        if not self.signalled:
            self.worker_since = perf_counter()
        self.signalled += 1
        return True

    def complete(self, number: int, counts: bytes, attachment: bytes) -> None:
        """Takes the worker's report on its oldest frame. Raises if the report cannot be right."""
        if not self.signalled or number != self._accepted[0].number:
            raise InvalidArgument(f"step {number} was reported done out of turn")
        if len(attachment) > MAX_ATTACHMENT_BYTES:
            check_limit("the attachment's size", len(attachment), "MAX_ATTACHMENT_BYTES")
        step = self._accepted[0]
        accepted = b""
        is_sound = True
        if step.has_drafts or counts:
            try:
                accepted, moves = self._store.block_tables.settle(step.buffer_index, counts)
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
        self.stats.worker.add(self.worker_since - since)
        # The worker is idle until its next frame, so that goes before the answer.
        self.advance(may_answer=False)
        if is_sound and not self._lost:  # No answer may overtake a step that has none.
            self._finish(step, accepted if step.has_drafts else b"", attachment)
        else:
            self._lost.append(step)
        self.advance()

    def _retire(self) -> _Step:
        step = self._accepted.popleft()
        self._free_slots.append(step.buffer_index)
        return step

    def _finish(self, step: _Step, accepted: bytes, attachment: bytes) -> None:
        try:
            self._answer(step, accepted, attachment)
        except Exception as error:
            self._fail(error)
            self._lost.append(step)

    def _answer(self, step: _Step, accepted: bytes, attachment: bytes) -> None:
        stats = self.stats
        if step.publishes:
            self._publish(step)
        began, checked, built = step.times
        stats.steps += 1
        self.has_written |= step.writes
        stats.decode_tokens += step.decode_tokens
        stats.prefill_tokens += step.num_tokens - step.decode_tokens
        stats.check.add(checked - began)
        stats.frame.add(built - checked)

        done = _DONE["number"] + varint(step.number)
        if accepted:
            done += sized(_DONE["accepted"], accepted)
        if attachment:
            done += sized(_DONE["attachment"], attachment)
        answer = self._encoded_header + sized(_RESPONSE["done"], done)
        step.peer.send(answer)
        self.answers[step.number] = step.peer, answer
        if len(self.answers) > MAX_STEPS_AHEAD:
            del self.answers[next(iter(self.answers))]

    def _publish(self, step: _Step) -> None:
        try:
            untrue = self._store.index.publish(step.message, step.serial)
        except Exception:  # The step itself is sound, and an entry less is only a miss.
            logger.exception("could not publish the entries of step %d", step.number)
            return
        if untrue:
            self.stats.untrue_entries += untrue
            logger.warning(
                "step %d published %d entries that their blocks do not hold", step.number, untrue
            )

    def _fail(self, error: Exception) -> None:
        logger.error("the server failed on a step", exc_info=error)
        self._ending = Ending("server_failed", f"the server failed on a step: {error!r:.1024}")

    def drop_queued(self, reason: str) -> None:
        """Refuses the steps that have not been checked yet."""
        self.next_number -= len(self._queued)
        while self._queued:
            step = self._queued.popleft()
            self._refuse(step.number, step.peer, Aborted(reason))

    def drop_index(self, for_other_model: bool = False) -> None:
        """Starts a generation. Nothing computed from older bytes is indexed or counts as safe."""
        self._store.index.clear()
        self._store.block_tables.outdate(OTHER_MODEL if for_other_model else DROPPED)
        self._generation += 1
        self._update_header()
        for step in self._unanswered():
            step.publishes = False
        for step in list(self._accepted)[self.signalled :]:
            self._check_generation(step)

    def end_epoch(self, reason: str) -> tuple[EpochEnded, set[Peer]]:
        """Fails every unanswered step and clears the rows. Returns those steps' senders too."""
        store, failed = self._store, [*self._lost, *self._accepted]
        # A check that raised has a serial, and may have committed a part of its step.
        first_serial = (
            failed[0].serial if failed else store.block_tables.serial + (not self._ending)
        )
        safe = {} if self._ending else self._safe_tokens(failed, first_serial)
        senders = {step.peer for step in self._unanswered()}
        store.block_tables.clear(first_serial)
        store.frames.forget_all()  # One may be half built, or its launches may never have run.
        self._free_slots = list(reversed(range(NUM_STEP_BUFFERS)))
        for steps in self._lost, self._accepted, self._queued:
            steps.clear()
        self.signalled, self._ending = 0, None
        self._epoch += 1
        self._update_header()
        return EpochEnded(reason=reason, next_step=self.next_number, safe_tokens=safe), senders

    def _safe_tokens(self, failed: list[_Step], first_serial: int) -> dict[str, int]:
        try:
            return safe_tokens(
                self._store, [(s.buffer_index, s.message) for s in failed], first_serial
            )
        except Exception:  # The epoch must end all the same.
            logger.exception("could not work out the safe tokens")
            return {}

    def _tell_waiting(self) -> None:
        if reason := self.waiting_for:
            for step in (*self._accepted, *self._queued):
                if step.waiting_for != reason:
                    step.waiting_for = reason
                    self._tell(
                        step.peer, waiting=StepWaiting(number=step.number, waiting_for=reason)
                    )

    def _refuse(self, number: int, peer: Peer, error: KvkeeperError) -> None:
        self.stats.refusals[error.code.name] += 1
        self._tell(peer, refused=refused(error, number))

    def _tell(self, peer: Peer, **response: StepRefused | StepWaiting) -> None:
        peer.send(StreamStepsResponse(header=self.header, **response).SerializeToString())  # type: ignore[arg-type]
