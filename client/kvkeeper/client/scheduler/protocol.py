"""A scheduler's side of the step protocol, apart from how it waits."""

import logging
from collections.abc import Callable

from kvkeeper.client.index import Index
from kvkeeper.client.index.reader import IndexReader
from kvkeeper.client.scheduler.encoder import StepEncoder, Undo
from kvkeeper.client.step import EpochEnded, LiveRequest, Step, StepResult
from kvkeeper.client.transport.connection import Connection, persist
from kvkeeper.client.transport.endpoint import Endpoint
from kvkeeper.client.transport.fork import ForkGuard
from kvkeeper.v1 import step_pb2
from kvkeeper.v1.cache_pb2 import Header, ListRequestsRequest
from kvkeeper.v1.config_pb2 import CacheConfig
from kvkeeper.v1.errors import (
    Aborted,
    DeadlineExceeded,
    FailedPrecondition,
    InvalidArgument,
    KvkeeperError,
    NotFound,
    ResourceExhausted,
    error_for,
)

logger = logging.getLogger(__name__)

_ABORTED = Aborted.code.value[0]
_parse = step_pb2.StreamStepsResponse.FromString

LEAST_CATCH_UP = 16_384
"""Fewer changes than this are read so quickly that no read in the background is worth it."""
_CATCH_UPS_PER_CACHE = 16
"""How often the copy of the index is updated while as many entries are published as there are
blocks. It bounds what a recovery has to read, and stays well within the server's log."""


def live_requests(endpoint: Endpoint, cache: str) -> list[LiveRequest]:
    with endpoint.errors():
        response = endpoint.caches.ListRequests(ListRequestsRequest(cache=cache))
    return [
        LiveRequest(each.id, each.num_computed_tokens, [list(blocks.ids) for blocks in each.blocks])
        for each in response.requests
    ]


def _encoded(header: Header) -> bytes:
    return step_pb2.StreamStepsResponse(header=header).SerializeToString()


class Sent:
    """A step, and what has become of it."""

    outcome: StepResult | KvkeeperError | None = None
    message = b""
    undo: Undo
    drafted: tuple[list[str], list[str]] | None = None
    """The ids of all its requests, and of those with drafts."""


class SchedulerProtocol:
    """Numbers steps, matches the answers, and resends after a break. For one thread at a time.

    A signal's handler can raise almost anywhere. A send or a receive that it cuts short may leave
    the rows, the numbers or the stream out of step with the server, so the scheduler then fails
    for good.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        indexes: IndexReader,
        cache: str,
        fingerprint: str,
        use_local: bool,
    ) -> None:
        request = step_pb2.OpenSessionRequest(cache=cache, model_fingerprint=fingerprint)
        with endpoint.errors():
            opened = endpoint.steps.OpenSession(request)
        self.endpoint = endpoint
        self.guard = ForkGuard("scheduler")
        self.config: CacheConfig = opened.cache.config
        self.join = step_pb2.Join(cache=cache, session=opened.session, header=opened.header)
        self.encoder = StepEncoder(self.config, {id_: row for row, id_ in opened.rows.items()})
        self.connection = Connection(endpoint, self.join, opened.socket if use_local else None)
        self.index_generation = indexes.generations.note(opened.header)
        """Gives the newest generation that the client has heard of."""
        self._header = _encoded(opened.header)
        self.waiting_for = ""
        self.pending_error: KvkeeperError | None = None
        """A failure that the caller has not seen. Steps built without knowing it must fail too."""
        self.fatal: KvkeeperError | None = None
        self._epoch: int = opened.header.epoch
        self._next_number: int = opened.next_step
        self._max_ahead: int = opened.max_steps_ahead
        self._unanswered: dict[int, Sent] = {}
        self._watcher = Sent()
        self._is_midway = False
        self._indexes = indexes
        self._catch_up_every = max(self.config.num_blocks // _CATCH_UPS_PER_CACHE, LEAST_CATCH_UP)
        self._published = 0
        """Entries sent since the client's copy of the index was last updated."""

    @property
    def is_full(self) -> bool:
        return len(self._unanswered) >= self._max_ahead

    def check(self) -> None:
        """Refuses a forked child, and fails for good if a send or a receive was cut short."""
        if self.guard.is_inherited:
            self.guard.check()
        if self._is_midway:
            self.give_up()

    def give_up(self) -> None:
        self._is_midway = True
        self.fail(
            FailedPrecondition(
                "an exception interrupted this scheduler while it sent a step or took an answer: "
                "open a new one, whose requests() say which steps have applied"
            )
        )
        self._is_midway = False

    def send(self, step: Step, sent: Sent) -> None:
        if self._is_midway or self.guard.is_inherited:  # Most steps are spared the call.
            self.check()
        if self.pending_error or self.fatal:
            sent.outcome = self.fatal or self._behind(self.pending_error)
            return
        number = self._next_number
        self._is_midway = True
        try:
            sent.message, sent.undo = self.encoder.encode(step, number, self._epoch)
        except (InvalidArgument, ResourceExhausted):
            self._is_midway = False
            raise
        self.connection.send(sent.message)
        if step.drafts:
            sent.drafted = list(step.tokens), list(step.drafts)
        self._unanswered[number] = sent
        self._next_number = number + 1
        self._is_midway = False
        if step.publish:
            self._published += len(step.publish)
            if self._published >= self._catch_up_every and self._indexes.catch_up(self.join.cache):
                self._published = 0

    def skip(self) -> None:
        """Notes that a step will never be sent. The next ones may have been built on it."""
        self.pending_error = self.pending_error or Aborted(
            "it was interrupted while the queue was full"
        )

    def take(self, sent: Sent) -> StepResult:
        """The step's result, or its error, which the caller has seen from then on."""
        outcome = sent.outcome
        if isinstance(outcome, StepResult):
            return outcome
        if outcome is None:
            raise self.lateness("the step has no answer yet")
        if self.pending_error in (outcome, outcome.__cause__):
            self.pending_error = None
        raise outcome

    def lateness(self, what: str) -> DeadlineExceeded:
        hint = f": it is waiting for {self.waiting_for}" if self.waiting_for else ""
        return DeadlineExceeded(what + hint)

    def no_room(self) -> DeadlineExceeded:
        return self.lateness("the step has not been sent, since the queue is full")

    def receive(self, next_message: Callable[[], bytes | None]) -> bool:
        """Takes one message from the function, and acts on it. False if there was none."""
        self._is_midway = True
        try:
            message = next_message()
        except KvkeeperError as error:
            message = None
            self.fail(error)
        if message is not None:
            self._handle(message)
        self._is_midway = False
        return message is not None

    def _handle(self, message: bytes) -> None:
        response = _parse(message)
        # The header comes first and seldom changes, and comparing it is cheaper than reading it.
        if not message.startswith(self._header):
            self._indexes.generations.note(response.header)
            self._header = _encoded(response.header)
        match response.WhichOneof("response"):
            case "done":
                self._complete(response.done)
            # Whatever aborts a step is reported by a message of its own.
            case "refused" if response.refused.code != _ABORTED:
                self._roll_back(response.refused)
            case "waiting":
                if self.waiting_for != response.waiting.waiting_for:
                    self.waiting_for = response.waiting.waiting_for
                    logger.warning("steps are waiting for %s", self.waiting_for)
            case "epoch_ended":
                self._end_epoch(response.header.epoch, response.epoch_ended)
            case "joined" if self.connection.resume():
                for sent in self._unanswered.values():
                    self.connection.send(sent.message)
            # A join that a broken link delivers late aborts the stream. The client joins again.
            case "closed" if response.closed.code != _ABORTED:
                self.fail(error_for(response.closed.code, response.closed.message))

    def _complete(self, done: step_pb2.StepDone) -> None:
        # A step stays listed until it has its outcome, so that `fail` can always find it.
        if sent := self._unanswered.get(number := done.number):
            accepted = {}
            if sent.drafted:
                ids, with_drafts = sent.drafted
                accepted = dict(zip(ids, done.accepted or [1] * len(ids), strict=True))
                if with_drafts != ids:
                    accepted = {id_: accepted[id_] for id_ in with_drafts}
            sent.outcome = StepResult(number, accepted, done.attachment)
            self._unanswered.pop(number, None)
            self.waiting_for = ""

    def _roll_back(self, refused: step_pb2.StepRefused) -> None:
        error = self.pending_error = error_for(refused.code, refused.message)
        for number in reversed([n for n in self._unanswered if n >= refused.number]):
            sent = self._unanswered[number]
            self.encoder.undo(sent.undo)
            sent.outcome = error if number == refused.number else self._behind(error)
            del self._unanswered[number]
            self._next_number = number

    @staticmethod
    def _behind(cause: KvkeeperError | None) -> KvkeeperError:
        if isinstance(cause, EpochEnded):
            return cause
        error = Aborted(f"a step before this one was refused: {cause}")
        error.__cause__ = cause
        return error

    def watch(self) -> Sent:
        """Stands for a step that is never answered, so it fails with the epoch or the scheduler."""
        self.check()
        if self.fatal or isinstance(self.pending_error, EpochEnded):
            ended = Sent()
            ended.outcome = self.fatal or self.pending_error
            return ended
        return self._watcher

    def take_ending(self, watcher: Sent) -> EpochEnded:
        """Raises if the scheduler has failed, and not only the epoch."""
        try:
            self.take(watcher)
        except EpochEnded as ended:
            return ended
        raise AssertionError("a watcher has no result")

    def ask_to_end_epoch(self, reason: str) -> None:
        """Asks over gRPC. The last answers and the ending then arrive on the stream."""
        join = self.join
        request = step_pb2.EndEpochRequest(
            cache=join.cache, session=join.session, epoch=join.header.epoch, reason=reason
        )

        def ask() -> None:
            with self.endpoint.errors():
                self.endpoint.steps.EndEpoch(request)

        persist(ask)

    def requests(self) -> list[LiveRequest]:
        return persist(live_requests, self.endpoint, self.join.cache)

    def index(self) -> Index:
        return persist(self._indexes.read, self.join.cache, self.config.num_blocks)

    def _end_epoch(self, new_epoch: int, ended: step_pb2.EpochEnded) -> None:
        if new_epoch <= self._epoch:
            return
        self._epoch = self.join.header.epoch = new_epoch
        self._next_number = ended.next_step
        self.encoder.reset({})
        # If the caller has not seen the last ending, nothing was admitted since, so it still holds.
        if not isinstance(self.pending_error, EpochEnded):
            self.pending_error = EpochEnded(ended.reason, dict(ended.safe_tokens))
        self._fail_unanswered(self.pending_error)

    def close(self) -> None:
        if not self.guard.is_inherited:
            self.fail(Aborted("the scheduler is closed"))

    def fail(self, error: KvkeeperError) -> None:
        """Fails the unanswered steps and all later ones, and closes the connection."""
        self.fatal = self.fatal or error
        self._fail_unanswered(self.fatal)
        self.connection.close()
        if isinstance(error, NotFound):  # The cache has been deleted.
            self._indexes.forget(self.join.cache)

    def _fail_unanswered(self, error: KvkeeperError) -> None:
        for sent in (*self._unanswered.values(), self._watcher):
            sent.outcome = error
        self._unanswered.clear()
        self._watcher = Sent()
        self.waiting_for = ""
