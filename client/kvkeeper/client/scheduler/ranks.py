"""One scheduler for the caches of all of a model's ranks.

All ranks check the same steps against the same limits, so one refuses a step only if all do, and
they need not agree on it first. Any other failure ends the epoch on every rank.
"""

import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import NoReturn, Self

from kvkeeper.client.index.snapshot import Index, shared_entries
from kvkeeper.client.scheduler.blocking import TIMEOUT_SECONDS, Pending, Scheduler
from kvkeeper.client.step import EpochEnded, LiveRequest, Step, StepResult
from kvkeeper.client.transport.fork import ForkGuard
from kvkeeper.config.geometry import cp_world, is_attention, row_width, tokens_per_block
from kvkeeper.config.limits import MAX_STEPS_AHEAD
from kvkeeper.v1.config_pb2 import CacheConfig
from kvkeeper.v1.errors import (
    Aborted,
    FailedPrecondition,
    InvalidArgument,
    KvkeeperError,
    ResourceExhausted,
)

_WAIT_FOR_ONE_SECONDS = 0.01
"""How long to wait for one rank before checking the others, whose failure may be what holds it."""


@dataclass
class _Epoch:
    """What the steps sent since the last recovery share."""

    steps: int = 0
    failure: KvkeeperError | None = None
    first_failed: int = 0


class RanksPending:
    def __init__(self, ranks: "Ranks", parts: list[Pending]) -> None:
        self._ranks, self._parts = ranks, parts
        self._epoch, self._ordinal = ranks._epoch, ranks._epoch.steps
        self._epoch.steps += 1

    def done(self, timeout: float | None = 0) -> bool:
        """Whether every rank has answered, or one has failed."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while waiting := [part for part in self._parts if not part.done()]:
            if any(map(_is_failure, self._parts)):
                break
            if (left := deadline - time.monotonic()) <= 0:
                return False
            waiting[0].done(min(left, _WAIT_FOR_ONE_SECONDS))
        return True

    def results(self, timeout: float | None = TIMEOUT_SECONDS) -> list[StepResult]:
        """Each rank's result."""
        ranks, epoch = self._ranks, self._epoch
        ranks._guard.check()
        if epoch.failure and self._ordinal >= epoch.first_failed:
            raise epoch.failure
        if not self.done(timeout):
            # Only the late rank is asked: taking another's refusal would let that rank run on.
            rank = [part.outcome for part in self._parts].index(None)
            raise ranks._schedulers[rank]._protocol.lateness(f"rank {rank} has not answered")
        outcomes = [part.outcome for part in self._parts]
        results = [outcome for outcome in outcomes if isinstance(outcome, StepResult)]
        if len(results) == len(outcomes) and all(
            r.accepted == results[0].accepted for r in results
        ):
            return results
        ranks._check()
        if not results and not any(map(_is_failure, self._parts)):
            self._raise_refusal()
        if not epoch.failure:
            ranks._is_midway = True
            epoch.failure, epoch.first_failed = ranks._recover(self._parts), self._ordinal
            ranks._is_midway = False
        raise epoch.failure

    def _raise_refusal(self) -> NoReturn:
        """Every rank's scheduler must know that the caller has seen it."""
        refusals = []
        self._ranks._is_midway = True
        for part in self._parts:
            try:
                part.result(0)
            except KvkeeperError as refusal:
                refusals.append(refusal)
        self._ranks._is_midway = False
        raise refusals[0]

    def result(self, timeout: float | None = TIMEOUT_SECONDS) -> StepResult:
        """The first rank's result, once all have finished."""
        return self.results(timeout)[0]


def _is_failure(part: Pending) -> bool:
    """Whether the step has ended in an error. A refusal changes nothing, so it does not count."""
    is_refusal = type(part.outcome) in (InvalidArgument, ResourceExhausted, Aborted)
    return isinstance(part.outcome, KvkeeperError) and not is_refusal


def _joint_generation(generations: Iterable[int]) -> int:
    """The ranks' joint generation starts at 1, and grows with a drop on any of them."""
    return 1 + sum(generation - 1 for generation in generations if generation)


class Ranks:
    """Stands in for a `Scheduler`. If a rank's server dies, open a new one when it is back."""

    def __init__(self, schedulers: Sequence[Scheduler]) -> None:
        self._schedulers = list(schedulers)
        self.config = self._schedulers[0].config
        self._guard = ForkGuard("scheduler")
        self._is_midway = False
        """Set while the ranks are told something in turn. An exception leaves it set."""
        self._epoch = _Epoch()
        self._recent: list[RanksPending] = []
        _check_alike([scheduler.config for scheduler in schedulers])
        # A scheduler before this one may have died between two ranks.
        first, *others = (sorted(s.requests(), key=lambda r: r.id) for s in schedulers)
        if any(requests != first for requests in others):
            self._end_epochs("the ranks had taken different steps")

    @property
    def live(self) -> Collection[str]:
        return self._schedulers[0].live

    def submit(self, step: Step) -> RanksPending:
        self._check()
        if len(self._recent) == MAX_STEPS_AHEAD:
            # Wait here, where all ranks are watched: one may be stuck because another has failed.
            oldest = self._recent[0]
            self._is_midway = True  # The next step may be built on this one.
            is_done = oldest.done(TIMEOUT_SECONDS)
            self._is_midway = False
            if not is_done:
                oldest.results(0)
            if any(map(_is_failure, oldest._parts)):
                return oldest  # Its failure is this step's too.
            del self._recent[0]
        steps, parts = self._for_each_rank(step), []
        self._is_midway = True
        try:
            for scheduler, own in zip(self._schedulers, steps, strict=False):
                parts.append(scheduler.submit(own))
        except (InvalidArgument, ResourceExhausted):
            self._is_midway = bool(parts)
            raise
        pending = RanksPending(self, parts)
        self._recent.append(pending)
        self._is_midway = False
        return pending

    def _check(self) -> None:
        """Refuses a forked child, and ends the epoch if the ranks may have been left apart."""
        self._guard.check()
        if self._is_midway:
            raise self.end_epoch("an exception interrupted the scheduler between two ranks")

    def _for_each_rank(self, step: Step) -> Iterable[Step]:
        """Puts the step's index generation in each rank's own terms."""
        if not step.index_generation:
            return repeat(step)
        newest = self._generations()
        current = _joint_generation(newest)
        if step.index_generation == current:
            return [
                step if own == current else step._replace(index_generation=own) for own in newest
            ]
        if step.index_generation not in range(1, current):
            raise InvalidArgument(
                f"index_generation: {step.index_generation!r} is not from these ranks' index(), "
                f"which is at {current}"
            )
        # Some rank has dropped its index, so for that one the first generation is an older one.
        return repeat(step._replace(index_generation=1, publish=()))

    def _generations(self) -> list[int]:
        return [scheduler._protocol.index_generation() for scheduler in self._schedulers]

    def run(self, step: Step, timeout: float | None = TIMEOUT_SECONDS) -> StepResult:
        return self.submit(step).result(timeout)

    def end_epoch(self, reason: str) -> EpochEnded:
        """Fails the unanswered steps and clears the rows, on every rank."""
        self._guard.check()
        epoch, are_apart = self._epoch, self._is_midway
        self._is_midway = True
        endings = self._end_epochs(reason)
        # Ranks that have had different steps may hold one request in different blocks.
        ended = EpochEnded(reason, {} if are_apart else self._safe_everywhere(endings))
        epoch.failure, epoch.first_failed = ended, epoch.steps
        self._is_midway = False
        return ended

    def requests(self) -> list[LiveRequest]:
        return self._schedulers[0].requests()

    def index(self) -> Index:
        """The entries that every rank has. A drop on any rank starts a new generation."""
        indexes = [scheduler.index() for scheduler in self._schedulers]
        return Index(
            shared_entries(indexes),
            _joint_generation(index.generation for index in indexes),
            lambda: _joint_generation(self._generations()),
        )

    def _recover(self, parts: Sequence[Pending]) -> KvkeeperError:
        causes = [f"rank {rank}: {p.outcome}" for rank, p in enumerate(parts) if _is_failure(p)]
        reason = causes[0] if causes else "the ranks disagree on a step's accepted counts"
        try:
            endings = self._end_epochs(reason)
        except KvkeeperError as error:
            return error
        return EpochEnded(reason, self._safe_everywhere(endings) if causes else {})

    def _safe_everywhere(self, endings: Sequence[EpochEnded]) -> dict[str, int]:
        first, *others = endings
        # Attention can start again from any earlier token; a recurrent state only where it is.
        can_rewind = all(map(is_attention, self.config.groups))
        safe = {}
        for id_, tokens in first.safe_tokens.items():
            counts = {tokens, *(other.safe_tokens.get(id_, 0) for other in others)}
            safe[id_] = min(counts) if can_rewind or len(counts) == 1 else 0
        return safe

    def _end_epochs(self, reason: str) -> list[EpochEnded]:
        endings, errors = [], []
        for scheduler in self._schedulers:
            try:
                endings.append(scheduler.end_epoch(reason))
            except KvkeeperError as error:
                errors.append(error)
        self._recent.clear()
        self._epoch = _Epoch()
        if errors:
            self.close()
            raise errors[0]
        return endings

    def close(self) -> None:
        for scheduler in self._schedulers:
            scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _check_alike(configs: Sequence[CacheConfig]) -> None:
    def rules(config: CacheConfig) -> dict[str, object]:
        """Everything that the validation of a step depends on."""
        limits = "num_blocks", "max_requests", "max_batch_tokens", "max_model_len", "max_drafts"
        groups = [
            (group.recurrent.mode, tokens_per_block(config, group), row_width(config, group))
            for group in config.groups
        ]
        return {name: getattr(config, name) for name in limits} | {
            "groups": groups,
            "micro_batching": config.micro_batching,
            "context_parallel": (cp_world(config), config.context_parallel.interleave),
        }

    expected = rules(configs[0])
    for rank, config in enumerate(configs):
        if names := [name for name, value in rules(config).items() if value != expected[name]]:
            raise FailedPrecondition(f"rank {rank} differs from rank 0 in {', '.join(names)}")
    missing = set(range(cp_world(configs[0]))) - {c.context_parallel.rank for c in configs}
    if missing:
        raise FailedPrecondition(f"no cache is context-parallel rank {min(missing)}")
