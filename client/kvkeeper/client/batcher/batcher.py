"""First come, first served, within a token budget and the blocks that there are."""

import functools
import itertools
import logging
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvkeeper.client.allocator import Allocator
from kvkeeper.client.batcher.checks import check_request, check_result
from kvkeeper.client.batcher.isolation import MAX_FAILED_TRIALS, Isolation
from kvkeeper.client.batcher.queues import Queues
from kvkeeper.client.batcher.request import LAST_SAMPLE, Output, Request, Work
from kvkeeper.client.step import IndexEntry, Step, StepResult
from kvkeeper.v1.config_pb2 import CacheConfig
from kvkeeper.v1.errors import Aborted, FailedPrecondition, InvalidArgument

logger = logging.getLogger(__name__)

PAUSE_GRACE_STEPS = 16
"""For this many steps, a paused request keeps its place against waiting ones, if others can run."""

Drafter = Callable[[Request, int], Sequence[int]]
"""Proposes at most this many drafts for a request's next decode."""

_Turns = list[tuple[Request, Work]]
_Victim = Callable[[], Request | None]
"""Names the next request that may be preempted."""


class Batch(NamedTuple):
    step: Step
    """It has no attachment yet."""
    work: list[Work]
    """In the order of `step.tokens`."""


@dataclass(slots=True)
class Counts:
    prefix_hit_tokens: int = 0
    """Tokens found in the cache: on arrival, after a preemption or after a failure."""
    recomputed_tokens: int = 0
    """Tokens scheduled again, because a preemption or a failure had lost them."""
    preemptions: int = 0


class Batcher:
    """Turns token lists into steps. It does no I/O and is not thread-safe.

    Submit each batch that `schedule` gives. Hand each result to `complete`, in order,
    and each `EpochEnded` to `recover`. Once an exception has cut a change short, as one from a
    signal's handler can, it refuses every call.
    """

    def __init__(
        self,
        config: CacheConfig,
        index: Iterable[IndexEntry] = (),
        live: Iterable[str] = (),
        *,
        drafter: Drafter | None = None,
        lookahead: int = 0,
        reads_ahead: bool | None = None,
    ) -> None:
        """Every argument but `drafter` is passed on to the `Allocator`."""
        self._new_allocator = functools.partial(
            Allocator, config, lookahead=lookahead, reads_ahead=reads_ahead
        )
        self.allocator = self._new_allocator(index, live)
        self.counts = Counts()
        self.requests: dict[str, Request] = {}
        """The unfinished requests, by id. Read only."""
        self._config = config
        self._drafter = drafter
        self._queues = Queues()
        self._paused_or_resumed: deque[Request] = deque()
        self._isolation = Isolation()
        self._in_flight: deque[_Turns] = deque()
        self._excused = 0
        """A failure is no crash while the oldest unanswered step's number is below this."""
        self._counter = itertools.count()
        self._is_midway = False

    @property
    def unanswered(self) -> range:
        """The steps that wait for a result, numbered by how many were scheduled before each."""
        return range(self._queues.steps - len(self._in_flight), self._queues.steps)

    def add(
        self,
        request_id: str,
        prompt: Iterable[int],
        max_new_tokens: int,
        *,
        stop: Collection[int] = (),
        salt: bytes = b"",
    ) -> Request:
        """Queues a request. It ends at a `stop` token, `max_new_tokens` or `max_model_len`."""
        tokens = list(prompt)
        final = min(len(tokens) + max(max_new_tokens - 1, 0), self._config.max_model_len)
        prefix = self.allocator.prefix(tokens, salt)
        arrival, report_pause = next(self._counter), self._paused_or_resumed.append
        request = Request(
            request_id, prefix, len(tokens), max_new_tokens, stop, final, arrival, report_pause
        )
        if request_id in self.requests:
            raise InvalidArgument(f"request {request_id!r} has been added already")
        check_request(request, self._config, self.allocator)
        self._begin_change()
        self.requests[request_id] = request
        self._queues.waiting.add(request)
        self._is_midway = False
        return request

    def abort(self, request_id: str) -> None:
        """Drops a request, if it is unfinished. Its id is free at once."""
        if request := self.requests.get(request_id):
            self._begin_change()
            self._retire(request)
            self._is_midway = False

    def schedule(self, budget: int | None = None) -> Batch | None:
        """The next step, of at most `budget` tokens. None until a result or a request comes."""
        most = self._config.max_batch_tokens
        left = most if budget is None else min(budget, most)
        self._begin_change()
        self._apply_pauses()
        turns: _Turns = []
        if isolated := self._isolation.next_to_try():
            if self._in_flight:
                self._is_midway = False
                return None
            self._serve_alone(isolated, turns, left)
        elif left > 0:
            left = self._serve_running(turns, left)
            if self._queues.waiting.first():
                self._serve_waiting(turns, left)
        batch = None
        if self.allocator.has_step:
            self._in_flight.append(turns)
            self._queues.steps += 1
            batch = Batch(self.allocator.step(), [work for _, work in turns])
        self._is_midway = False
        return batch

    def complete(
        self,
        result: StepResult,
        samples: Sequence[Sequence[int]],
        drafts: Sequence[Sequence[int]] = (),
    ) -> list[Output]:
        """Takes the oldest unanswered step's result. Both lists run parallel to its work.

        A request's samples are its accepted drafts and one more token. Its drafts are for
        its next decode, unless that is in flight already.
        """
        if not self._in_flight:
            raise FailedPrecondition("no step is waiting for a result")
        check_result(self._in_flight[0], result, samples, drafts)
        self._begin_change()
        outputs = []
        turns = self._in_flight.popleft()
        for i, (request, work) in enumerate(turns):
            if work.samples and not request.finished:
                request.awaited -= 1
                request.drafts = drafts[i] if drafts and not request.awaited else ()
                outputs.append(Output(request, request.extend(samples[i])))
                if work.drafts:
                    request.furthest = max(request.furthest, len(request.tokens) - 1)
        self.allocator.complete(result)
        if self._isolation.crash_records:
            self._isolation.clear_those_past(request for request, _ in turns)
        for request, _ in outputs:
            if request.finished:
                self._retire(request)
        self._is_midway = False
        return outputs

    def recover(self, safe_tokens: Mapping[str, int], index: Iterable[IndexEntry]) -> list[Output]:
        """Fails every unanswered step. Give it the index as read after the epoch ended.

        Returns an output for a request that has failed, because it keeps crashing the worker.
        """
        self._begin_change()
        in_flight = dict.fromkeys(request for turns in self._in_flight for request, _ in turns)
        is_excused = self.unanswered.start < self._excused
        is_crash = not (is_excused or self.allocator.drop_explains(safe_tokens, index))
        culprit = self._isolation.blame(in_flight) if is_crash else None
        for allocation in self.allocator.recover(safe_tokens, index):
            self.counts.prefix_hit_tokens += allocation.hit
        self._forget_steps()
        failed = [self._fail(culprit)] if culprit else []
        self._is_midway = False
        return failed

    def excuse(self) -> None:
        """Says that a step was refused, so that the `recover` which follows blames no request."""
        self._excused = self._queues.steps

    def adopt(self, index: Iterable[IndexEntry], live: Iterable[str]) -> None:
        """Goes on with a scheduler that has no step in flight, and trusts nothing but its index.

        The unanswered steps are forgotten, and blamed on no request. Each request goes on from
        its prefix hit. The next step releases `live`.
        """
        allocator = self._new_allocator(index, live)
        self._begin_change()
        self.allocator = allocator
        self._forget_steps()
        for request in self.requests.values():
            if request.allocation:
                request.allocation = None
                self._queues.place(request)
        self._is_midway = False

    def _begin_change(self) -> None:
        if self._is_midway:
            raise FailedPrecondition(
                "an exception interrupted this batcher in the middle of a change: "
                "make a new one, and add the unfinished requests to it"
            )
        self._is_midway = True

    def _forget_steps(self) -> None:
        while self._in_flight:
            for request, _ in self._in_flight.pop():
                request.awaited = 0

    def _apply_pauses(self) -> None:
        while self._paused_or_resumed:
            request = self._paused_or_resumed.popleft()
            if not request.finished:
                self._queues.place(request)
                self._isolation.resume(request)

    def _serve_running(self, turns: _Turns, left: int) -> int:
        """Returns the tokens that are left for waiting requests: none if blocks have run out."""
        queues, crowded = self._queues, False
        # Each request takes a token, unless its last step is in flight.
        for request in queues.running.oldest(left + sum(map(len, self._in_flight))):
            if left < 1 or request.allocation is None:  # It is preempted, as are all after it.
                break
            if work := self._plan(request, left):
                while not self._reserve(request, work):
                    crowded = True
                    victim = queues.longest_paused() or queues.running.youngest()
                    if victim is None or victim is request:
                        return 0
                    self._preempt(victim)
                turns.append((request, work))
                left -= len(work.tokens)
        return 0 if crowded else left

    def _serve_waiting(self, turns: _Turns, left: int) -> None:
        def victim() -> Request | None:
            return self._queues.longest_paused(PAUSE_GRACE_STEPS if turns or self._in_flight else 0)

        # A preempted request may have to wait for its last samples.
        while left > 0 and (request := self._queues.waiting.first()) and not request.awaited:
            if not (work := self._admit(request, left, victim)):
                break
            turns.append((request, work))
            left -= len(work.tokens)

    def _serve_alone(self, request: Request, turns: _Turns, budget: int) -> None:
        def victim() -> Request | None:
            return self._queues.longest_paused() or self._queues.running.youngest(but=request)

        serve = self._claim if request.allocation else self._admit
        if budget > 0 and (work := serve(request, budget, victim)):
            turns.append((request, work))

    def _admit(self, request: Request, budget: int, victim: _Victim) -> Work | None:
        """Gives a waiting request a row and its first turn, or neither."""
        if self._queues.num_admitted >= self._config.max_requests:
            if not (other := victim()):
                return None
            self._preempt(other)
        request.allocation = allocation = self.allocator.open(request.id, request.prefix)
        if work := self._claim(request, budget, victim):
            self.counts.prefix_hit_tokens += allocation.hit
            request.admission = next(self._counter)
            self._queues.place(request)
        else:
            self._release(request)
        return work

    def _claim(self, request: Request, budget: int, victim: _Victim) -> Work | None:
        """Gives a request its turn, and preempts others for as long as blocks are short."""
        work = self._plan(request, budget)
        while work and not self._reserve(request, work):
            if not (other := victim()):
                return None
            self._preempt(other)
        return work

    def _plan(self, request: Request, budget: int) -> Work | None:
        allocation, tokens = request.allocation, request.prefix.tokens
        assert allocation is not None
        room = request.final_position - allocation.high
        if room < 1:
            return None
        start = allocation.low
        if request.awaited or start == len(tokens) - 1 >= request.prompt_length:
            inputs = [LAST_SAMPLE if request.awaited else tokens[-1]]
            if (most := min(self._config.max_drafts, budget - 1, room - 1)) > 0:
                drafts = self._drafter(request, most) if self._drafter else request.drafts
                inputs += drafts[:most]
            return Work(request.id, inputs, len(inputs) - 1, True)
        end = start + self.allocator.chunk(allocation, budget)
        if end < len(tokens) and not self._config.groups:
            return None  # Nothing would carry one chunk over to the next.
        return Work(request.id, tokens[start:end], 0, end == len(tokens))

    def _reserve(self, request: Request, work: Work) -> bool:
        allocation = request.allocation
        assert allocation is not None
        start = allocation.low
        if not self.allocator.schedule(allocation, len(work.tokens), work.drafts):
            return False
        if start < request.furthest:
            self.counts.recomputed_tokens += min(allocation.low, request.furthest) - start
        request.furthest = max(request.furthest, allocation.low)
        request.awaited += work.samples
        request.drafts = ()
        return True

    def _preempt(self, request: Request) -> None:
        self._release(request)
        self._queues.place(request)
        self.counts.preemptions += 1

    def _fail(self, request: Request) -> Output:
        request.error = Aborted(
            f"request {request.id!r} has failed: the epoch ended {MAX_FAILED_TRIALS} times in a "
            "row while it ran alone, so it probably crashes the worker"
        )
        logger.error("%s", request.error)
        self._retire(request)
        return Output(request, [])

    def _retire(self, request: Request) -> None:
        request.finished = True
        del self.requests[request.id]
        self._isolation.forget(request)
        self._queues.remove(request)
        self._release(request)

    def _release(self, request: Request) -> None:
        if request.allocation:
            self.allocator.release(request.allocation)
            request.allocation = None
