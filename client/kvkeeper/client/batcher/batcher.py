"""First come, first served, within a token budget and the blocks that there are."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvkeeper.client.allocator import Allocator
from kvkeeper.client.batcher.checks import check_request, check_result
from kvkeeper.client.batcher.request import LAST_SAMPLE, Output, Request, Work
from kvkeeper.client.step import IndexEntry, Step, StepResult
from kvkeeper.v1.config_pb2 import CacheConfig
from kvkeeper.v1.errors import FailedPrecondition, InvalidArgument

Drafter = Callable[[Request, int], Sequence[int]]
"""Proposes at most this many drafts for a request's next decode."""


class Batch(NamedTuple):
    step: Step
    """Still without an attachment."""
    work: list[Work]
    """In the order of `step.tokens`."""


@dataclass(slots=True)
class Counts:
    prefix_hit_tokens: int = 0
    """Found in the cache: on arrival, after a preemption or after a failure."""
    recomputed_tokens: int = 0
    """Scheduled again, since a preemption or a failure had lost them."""
    preemptions: int = 0


class Batcher:
    """Turns token lists into steps. It does no I/O and is not thread-safe.

    Submit each batch that `schedule` gives. Hand each result to `complete`, in order,
    and each `EpochEnded` to `recover`.
    """

    def __init__(
        self,
        config: CacheConfig,
        index: Iterable[IndexEntry] = (),
        live: Iterable[str] = (),
        *,
        drafter: Drafter | None = None,
        lookahead: int = 0,
    ) -> None:
        """Starts warm from a resolved config's `index`. The first step releases `live`."""
        self.allocator = Allocator(config, index, live, lookahead=lookahead)
        self.counts = Counts()
        self.requests: dict[str, Request] = {}
        """The unfinished ones. Read only."""
        self._config = config
        self._drafter = drafter
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        self._in_flight: deque[list[tuple[Request, Work]]] = deque()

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
        request = Request(request_id, prefix, len(tokens), max_new_tokens, stop, final)
        if request_id in self.requests:
            raise InvalidArgument(f"request {request_id!r} has been added already")
        check_request(request, self._config, self.allocator)
        self.requests[request_id] = request
        self._waiting.append(request)
        return request

    def abort(self, request_id: str) -> None:
        """Drops a request, if it is unfinished. Its id is free at once."""
        if request := self.requests.get(request_id):
            request.finished = True
            self._retire(request)

    def schedule(self, budget: int | None = None) -> Batch | None:
        """The next step, of at most `budget` tokens. None until a result or a request comes."""
        most = self._config.max_batch_tokens
        left = most if budget is None else min(budget, most)
        turns: list[tuple[Request, Work]] = []
        crowded = False
        # Preemption takes from the end of this list, which the loop has yet to reach.
        for request in self._running:
            if left > 0 and (work := self._plan(request, left)):
                while (
                    not (fits := self._reserve(request, work)) and self._running[-1] is not request
                ):
                    self._preempt(self._running[-1])
                    crowded = True
                if not fits:
                    crowded = True
                    break
                turns.append((request, work))
                left -= len(work.tokens)
        if not crowded:
            self._admit_waiting(turns, left)
        elif not turns and (paused := [request for request in self._running if request.paused]):
            self._preempt(paused[-1])  # Or its blocks would hold up every younger request.
            return self.schedule(budget)
        if not self.allocator.has_news:
            return None
        self._in_flight.append(turns)
        return Batch(self.allocator.step(), [work for _, work in turns])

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
        outputs = []
        for i, (request, work) in enumerate(self._in_flight.popleft()):
            if work.samples and not request.finished:
                request.awaited -= 1
                request.drafts = drafts[i] if drafts and not request.awaited else ()
                outputs.append(Output(request, request.extend(samples[i])))
                if work.drafts:
                    request.furthest = max(request.furthest, len(request.tokens) - 1)
        self.allocator.complete(result)
        for request, _ in outputs:
            if request.finished:
                self._retire(request)
        return outputs

    def recover(self, safe_tokens: Mapping[str, int], index: Iterable[IndexEntry]) -> None:
        """Fails every unanswered step. Give it the index as read after the epoch ended."""
        for allocation in self.allocator.recover(safe_tokens, index):
            self.counts.prefix_hit_tokens += allocation.hit
        self._in_flight.clear()
        for request in self.requests.values():
            request.awaited = 0

    def _plan(self, request: Request, budget: int) -> Work | None:
        allocation, tokens = request.allocation, request.prefix.tokens
        assert allocation is not None
        room = request.final_position - allocation.high
        if request.paused or room < 1:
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

    def _admit_waiting(self, turns: list[tuple[Request, Work]], left: int) -> None:
        paused = []
        while self._waiting and left > 0 and len(self._running) < self._config.max_requests:
            request = self._waiting[0]
            if request.paused:
                paused.append(self._waiting.popleft())
                continue
            if request.awaited:  # It was preempted, and its last tokens are still on their way.
                break
            request.allocation = allocation = self.allocator.open(request.id, request.prefix)
            work = self._plan(request, left)
            if work is None or not self._reserve(request, work):
                self._release(request)
                break
            self.counts.prefix_hit_tokens += allocation.hit
            self._running.append(self._waiting.popleft())
            turns.append((request, work))
            left -= len(work.tokens)
        self._waiting.extendleft(reversed(paused))

    def _preempt(self, request: Request) -> None:
        self._running.remove(request)
        self._release(request)
        self._waiting.appendleft(request)
        self.counts.preemptions += 1

    def _retire(self, request: Request) -> None:
        del self.requests[request.id]
        (self._running if request.allocation else self._waiting).remove(request)
        self._release(request)

    def _release(self, request: Request) -> None:
        if request.allocation:
            self.allocator.release(request.allocation)
            request.allocation = None
