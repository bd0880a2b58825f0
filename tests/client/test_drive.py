"""`drive` goes on rightly after it was left early, and with another scheduler or batcher."""

import contextlib
import itertools
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from kvkeeper.client import Ranks
from kvkeeper.client.batcher import Batcher, drive
from kvkeeper.client.scheduler.blocking import Pending
from kvkeeper.v1.errors import FailedPrecondition, InvalidArgument
from tests.client.test_allocator import DENSE, HYBRID, text
from tests.support import toy_engine
from tests.support.subprocesses import channel_of
from tests.support.toy_configs import attention, toy_config
from tests.support.toy_loop import ToyLoop, is_right


@contextlib.contextmanager
def serving(made):
    """The toy worker, which checks every read, must stay attached."""
    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(toy_engine.serve, made.worker)
        try:
            yield
            assert not worker.done()
        finally:
            channel_of(made.worker).shut_down(socket.SHUT_RD)


def steps(batcher, scheduler, ahead=0):
    encode = partial(toy_engine.encode, batcher)
    return drive(batcher, scheduler, encode, toy_engine.decode, ahead=ahead)


def interrupt(monkeypatch, owner, name, after_the_call=False):
    """The third call raises."""
    function, calls = getattr(owner, name), itertools.count()

    def interrupted(*args):
        if next(calls) != 2:
            return function(*args)
        if after_the_call:
            function(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(owner, name, interrupted)


@pytest.mark.parametrize(("config", "ahead"), [(DENSE, 0), (DENSE, 2), (HYBRID, 2)])
@pytest.mark.parametrize("place", ["encode", "submit", "submitted", "result", "decode"])
def test_a_second_drive_goes_on_after_an_exception(rig, monkeypatch, config, ahead, place):
    made, batcher, tokens = rig(config), Batcher(config), {"a": [], "b": []}
    owner, name = {
        "submit": (made.scheduler, "submit"),
        "submitted": (made.scheduler, "submit"),
        "result": (Pending, "result"),
    }.get(place, (toy_engine, place))
    interrupt(monkeypatch, owner, name, after_the_call=place == "submitted")

    def read():
        for request, new in itertools.chain.from_iterable(steps(batcher, made.scheduler, ahead)):
            tokens[request.id] += new

    with serving(made):
        first = batcher.add("a", text(9), 6)
        with pytest.raises(KeyboardInterrupt):
            read()
        second = batcher.add("b", text(14), 3)
        read()
    assert all(map(is_right, (first, second)))
    assert tokens == {"a": first.output, "b": second.output}
    assert not made.scheduler.live


def test_a_break_costs_no_step(rig):
    loop, batcher = ToyLoop(rig(DENSE)), Batcher(DENSE)
    request = batcher.add("a", text(9), 6)
    while not request.finished:
        next(loop.drive(batcher, ahead=2))
    assert is_right(request)
    assert batcher.counts.recomputed_tokens == 0


def test_a_batcher_that_was_interrupted_itself_refuses_to_go_on(rig):
    def drafter(request, most):
        raise KeyboardInterrupt

    made = rig(toy_config(attention(), max_drafts=1))
    loop, batcher = ToyLoop(made), Batcher(made.scheduler.config, drafter=drafter)
    batcher.add("a", text(9), 6)
    with pytest.raises(KeyboardInterrupt):
        loop.run(batcher)
    with pytest.raises(FailedPrecondition, match="interrupted this batcher"):
        loop.run(batcher)


@pytest.mark.parametrize("recovers", [False, True])
@pytest.mark.parametrize("wrap", [lambda scheduler: scheduler, lambda s: Ranks([s])])
def test_a_refused_step_is_no_crash(rig, recovers, wrap):
    made, batcher = rig(DENSE), Batcher(DENSE)
    scheduler, request = wrap(made.scheduler), batcher.add("a", text(9), 3)
    schedule = batcher.schedule

    def spoiled():
        batch = schedule()
        return batch and batch._replace(step=batch.step._replace(zero=[DENSE.num_blocks]))

    batcher.schedule = spoiled
    with serving(made):
        for _ in range(7):
            with pytest.raises(InvalidArgument):
                list(steps(batcher, scheduler, ahead=1))
            if recovers:
                assert not batcher.recover(scheduler.end_epoch("x").safe_tokens, scheduler.index())
        batcher.schedule = schedule
        list(steps(batcher, scheduler))
    assert is_right(request)


def test_a_batcher_hits_nothing_in_a_new_cache(rig):
    batcher = Batcher(DENSE)
    unfinished = batcher.add("a", text(9), 6)
    next(ToyLoop(rig(DENSE)).drive(batcher, ahead=1))
    ToyLoop(rig(DENSE)).run(batcher)
    assert is_right(unfinished)
    assert batcher.counts.prefix_hit_tokens == 0


@pytest.mark.parametrize("has_own_scheduler", [False, True])
def test_a_batcher_goes_on_after_another_has_used_the_cache(rig, has_own_scheduler):
    made, ours, theirs = rig(DENSE), Batcher(DENSE), Batcher(DENSE)
    with serving(made):
        for batcher, first in (ours, 0), (theirs, 100):
            batcher.add(str(first), range(first, first + 9), 6)
            next(steps(batcher, made.scheduler, ahead=1))
            if has_own_scheduler:
                made.scheduler.close()
                made.scheduler = made.client.scheduler(made.name)
        requests = [ours.requests["0"], ours.add("warm", range(100, 109), 2)]
        list(steps(ours, made.scheduler))
    assert all(map(is_right, requests))
    assert ours.counts.prefix_hit_tokens == 16
    assert not made.scheduler.live
