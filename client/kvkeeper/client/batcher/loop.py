"""An engine's scheduler loop, recovery included."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakValueDictionary

from kvkeeper.client.batcher.batcher import Batcher
from kvkeeper.client.batcher.request import Output, Work
from kvkeeper.client.scheduler.blocking import Pending, Scheduler
from kvkeeper.client.scheduler.ranks import Ranks, RanksPending
from kvkeeper.client.step import EpochEnded, Step
from kvkeeper.v1.errors import Aborted, InvalidArgument, ResourceExhausted


@dataclass(eq=False)
class _Run:
    """What `drive` knows of one batcher with one scheduler. A later `drive` goes on from it."""

    pending: deque[tuple[Pending | RanksPending, bool]] = field(default_factory=deque)
    """The steps in flight, and whether each reaches the worker."""
    submitted: int = 0
    """How many steps the batcher had scheduled when the last of those was submitted."""
    is_over: bool = False


_run_of_batcher: WeakKeyDictionary[Batcher, _Run] = WeakKeyDictionary()
_run_of_scheduler: WeakValueDictionary[Scheduler | Ranks, _Run] = WeakValueDictionary()


def drive(
    batcher: Batcher,
    scheduler: Scheduler | Ranks,
    encode: Callable[[list[Work]], bytes],
    decode: Callable[[bytes], Sequence[Sequence[int]]],
    *,
    ahead: int = 0,
) -> Iterator[list[Output]]:
    """Runs steps until none is left, and yields what each has added.

    `encode` makes a step's attachment, and `decode` reads the samples from the worker's.
    Up to `ahead` steps queue behind the one that runs. Requests may be added, paused and
    aborted at any yield. A request that fails is yielded with no tokens, and its `error` set.
    After a `break` or an exception, call it again to go on, with this scheduler or another.
    """
    run = None
    while True:
        if run is None or run.is_over:
            run = _resume(batcher, scheduler) or _start(batcher, scheduler)
        pending = run.pending
        try:
            while len(pending) <= ahead and (batch := batcher.schedule()):
                step = batch.step._replace(attachment=encode(batch.work))
                pending.append((scheduler.submit(step), bool(batch.work)))
                run.submitted += 1
            if not pending:
                return
            answer, reaches_worker = pending[0]
            result = answer.result()
        except EpochEnded as ended:
            pending.clear()
            failed = batcher.recover(ended.safe_tokens, scheduler.index())
            run.submitted = batcher.unanswered.stop  # A submit may have raised.
            if failed:
                yield failed
        except (InvalidArgument, ResourceExhausted, Aborted):
            run.is_over = True
            batcher.excuse()
            raise
        else:
            pending.popleft()
            yield batcher.complete(result, decode(result.attachment) if reaches_worker else [])


def _resume(batcher: Batcher, scheduler: Scheduler | Ranks) -> _Run | None:
    """The run of these two, if it can get the result of every step that the batcher awaits."""
    run = _run_of_batcher.get(batcher)
    if run is None or run.is_over or run is not _run_of_scheduler.get(scheduler):
        return None
    awaited = batcher.unanswered
    is_in_step = (len(run.pending), run.submitted) == (len(awaited), awaited.stop)
    return run if is_in_step else None


def _start(batcher: Batcher, scheduler: Scheduler | Ranks) -> _Run:
    for earlier in _run_of_batcher.get(batcher), _run_of_scheduler.get(scheduler):
        if earlier:
            earlier.is_over = True
    _wait_for_earlier_steps(scheduler)
    batcher.adopt(scheduler.index(), scheduler.live)
    run = _Run(submitted=batcher.unanswered.stop)
    _run_of_batcher[batcher] = _run_of_scheduler[scheduler] = run
    return run


def _wait_for_earlier_steps(scheduler: Scheduler | Ranks) -> None:
    """Earlier steps can still change the index. Ending their epoch would dismiss the worker."""
    # The first try may fail behind a refusal that nobody has seen. The second fails only with the
    # epoch or the whole scheduler, and then no step is left.
    for _ in range(2):
        with contextlib.suppress(Aborted):
            scheduler.submit(Step()).result()
            return
