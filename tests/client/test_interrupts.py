"""A signal's handler raises in a scheduler's call. Later steps run rightly, or fail loudly."""

import asyncio
import contextlib
import itertools
import signal
import sys
from pathlib import Path

import pytest

import kvkeeper.client
import kvkeeper.ipc
from kvkeeper.client import EpochEnded, Ranks, Step
from kvkeeper.config.limits import MAX_STEPS_AHEAD
from kvkeeper.v1.errors import Aborted, FailedPrecondition, InvalidArgument
from tests.support.harness import attention, both_ways, config, new_request
from tests.support.wire import TIMEOUT

OURS = tuple(str(Path(package.__file__).parent) for package in (kvkeeper.client, kvkeeper.ipc))
RESET = Step(release=["old", "new", "bad", "next"], admit={"kept": 0, "old": 0})
SWAP = Step(release=["old"], admit={"new": 0})
REFUSED = Step(release=["kept"], admit={"bad": 0}, blocks={"bad": [[-5]]})
NEXT = Step(admit={"next": 0})


class Alarm(TimeoutError):
    """What an alarm's handler usually raises. It is an OSError, as a broken socket's error is."""


class Interruption:
    """Raises at the client's `point`-th chance to run a handler: as a call starts or ends."""

    def __init__(self, point, kind):
        self._left, self._kind, self.has_come = point, kind, False

    def __enter__(self):
        sys.setprofile(self._watch)

    def _watch(self, frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(OURS):
            self._left -= 1
            if self._left < 0:
                self.has_come = True
                raise self._kind

    def __exit__(self, kind, *_):
        sys.setprofile(None)
        assert self.has_come == (kind is self._kind), "the handler's exception was swallowed"
        return self.has_come


def points(kind, stride):
    """Yields later and later interruptions, until one comes too late."""
    for point in itertools.count(0, stride):
        yield (interruption := Interruption(point, kind))
        if not interruption.has_come:
            assert point > 50
            return


@pytest.fixture
def caches(rig):
    return lambda count: [rig(config(attention())).name for _ in range(count)]


def work(scheduler, pending):
    pending.append(scheduler.submit(SWAP))
    pending.append(scheduler.submit(REFUSED))
    pending[0].done(TIMEOUT)
    pending[0].result(TIMEOUT)
    with contextlib.suppress(InvalidArgument):
        pending[1].result(TIMEOUT)
    scheduler.run(Step(), TIMEOUT)


def go_on(scheduler, pending, ranks):
    """Returns whether the scheduler still works. If it says so, it agrees with every server."""
    try:
        for each in pending:
            with contextlib.suppress(InvalidArgument, Aborted):
                each.result(TIMEOUT)
        try:
            scheduler.run(NEXT, TIMEOUT)
        except Aborted:  # A failure that the interruption has hidden, or the end of the epoch.
            scheduler.run(NEXT, TIMEOUT)
    except FailedPrecondition as error:
        assert "open a new one" in str(error)  # noqa: PT017 (it need not raise)
        return False
    for rank in ranks:
        assert {each.id for each in rank.requests()} == set(scheduler.live) >= {"next"}
    return True


@both_ways
def test_a_scheduler_at_any_point(client, caches, local):
    (name,), outcomes = caches(1), set()
    for interruption in points(Alarm, 1 if local else 3):
        with client.scheduler(name, local=local) as scheduler:
            scheduler.run(RESET)
            pending = []
            with interruption:
                work(scheduler, pending)
            outcomes.add(go_on(scheduler, pending, [scheduler]))
    assert outcomes == {True, False}


def test_ranks_at_any_point(client, caches):
    names = caches(2)
    for interruption in points(KeyboardInterrupt, 7):
        schedulers = [client.scheduler(name) for name in names]
        with Ranks(schedulers) as ranks:
            ranks.run(RESET)
            pending = []
            with interruption:
                work(ranks, pending)
            go_on(ranks, pending, schedulers)


def test_ranks_that_an_interruption_left_apart_end_the_epoch(rig, monkeypatch):
    zero, one = rig(config(attention())), rig(config(attention()))
    ranks = Ranks([zero.scheduler, one.scheduler])
    ranks.run(RESET)
    with monkeypatch.context() as patch:
        patch.setattr(one.scheduler, "submit", lambda _: signal.default_int_handler(0, None))
        with pytest.raises(KeyboardInterrupt):
            ranks.submit(new_request("a", 3, [1]))
    zero.worker.next_frame(TIMEOUT)  # It would wait for its peer in a collective.
    with pytest.raises(EpochEnded, match="interrupted") as ended:
        ranks.run(NEXT)
    assert ended.value.safe_tokens == {}
    with pytest.raises(Aborted, match="interrupted"):
        zero.worker.next_frame(TIMEOUT)


def test_an_async_scheduler_at_any_point(client, caches):
    async def work(scheduler):
        first, second = await scheduler.submit(SWAP), await scheduler.submit(REFUSED)
        await first.result(TIMEOUT)
        with contextlib.suppress(InvalidArgument):
            await second.result(TIMEOUT)

    async def go_on(scheduler):
        try:
            await scheduler.run(NEXT, TIMEOUT)
        except Aborted:
            await scheduler.run(NEXT, TIMEOUT)
        assert {each.id for each in await scheduler.requests()} == set(scheduler.live) >= {"next"}

    (name,) = caches(1)
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        for interruption in points(KeyboardInterrupt, 3):
            with contextlib.closing(loop.run_until_complete(client.async_scheduler(name))) as s:
                loop.run_until_complete(s.run(RESET))
                task = loop.create_task(work(s))
                with interruption:
                    loop.run_until_complete(task)
                task.cancel()
                loop.stop()
                loop.run_forever()  # The interrupted run may have left a stop of its own behind.
                loop.run_until_complete(asyncio.gather(task, return_exceptions=True))
                with contextlib.suppress(FailedPrecondition):
                    loop.run_until_complete(go_on(s))


@pytest.fixture
def alarm():
    """Expects a real signal to end a wait."""

    @contextlib.contextmanager
    def expect():
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(Alarm):
            yield

    def ring(*_):
        raise Alarm

    handler, timer = signal.signal(signal.SIGALRM, ring), signal.getitimer(signal.ITIMER_REAL)
    yield expect
    signal.setitimer(signal.ITIMER_REAL, *timer)
    signal.signal(signal.SIGALRM, handler)


@both_ways
def test_a_signal_that_ends_a_wait_leaves_the_step_pending(rig, alarm, local):
    dense = rig(config(attention()), local=local)
    dense.scheduler.run(Step())
    pending = dense.scheduler.submit(new_request("a", 3, [1]))
    frame = dense.worker.next_frame(TIMEOUT)
    with alarm():
        pending.result(None)
    frame.done(attachment=b"its own")
    assert pending.result(TIMEOUT).attachment == b"its own"


def test_a_step_that_never_got_room_fails_the_next(rig, alarm):
    dense = rig(config(attention()))
    for _ in range(MAX_STEPS_AHEAD):
        dense.scheduler.submit(new_request("a", 1, [1]))
    dense.scheduler.watch(0.05)
    with alarm():
        dense.scheduler.submit(SWAP)
    for _ in range(MAX_STEPS_AHEAD):
        dense.worker.next_frame(TIMEOUT).done()
    with pytest.raises(Aborted, match="interrupted while the queue was full"):
        dense.scheduler.run(NEXT)
    assert dense.scheduler.run(NEXT).number == MAX_STEPS_AHEAD + 1


@pytest.mark.parametrize(
    "fields", [{"tokens": ["a"]}, {"copies": [(1, 2, 3)]}, {"zero": 5}], ids=str
)
def test_a_malformed_step_is_not_taken_for_an_interruption(rig, fields):
    scheduler = rig(config(attention())).scheduler
    with pytest.raises(InvalidArgument, match="wrong form"):
        scheduler.run(Step(admit={"a": 0}, **fields))
    assert (scheduler.run(Step()).number, list(scheduler.live)) == (1, [])
