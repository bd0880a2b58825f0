"""A request that crashes the worker fails, and no other does."""

import itertools
import random

import pytest

from kvkeeper.client import StepResult
from kvkeeper.client.batcher import Batcher
from kvkeeper.client.index import Index
from kvkeeper.v1.errors import Aborted
from tests.support.toy_configs import CROWDED, PER_REQUEST, attention, recurrent, toy_config
from tests.support.toy_loop import ToyLoop

DENSE = toy_config(attention(), num_blocks=2048, max_requests=256, max_batch_tokens=1024)
STATEFUL = toy_config(recurrent(mode=PER_REQUEST), max_batch_tokens=8)
CRASHES_TO_FAIL = 5
"""One more if other isolated requests are waiting for their trials."""


def run(batcher, crashes, ahead=0, keeps_work=True):
    """Without a server. Returns each failed request's id, and how many crashes had come by then."""
    failed, pending, count = {}, [], 0
    for _ in range(20_000):
        while len(pending) <= ahead and (batch := batcher.schedule()):
            pending.append(batch.work)
        if not pending:
            return failed
        if pending[0] and crashes(pending):
            count, pending = count + 1, []
            running = [r for r in batcher.requests.values() if r.allocation and keeps_work]
            for request, _ in batcher.recover({r.id: r.allocation.computed for r in running}, []):
                failed[request.id] = count
        else:
            batcher.complete(StepResult(0, {}, b""), [[7]] * len(pending.pop(0)))
    raise AssertionError("the requests never finish")


def running(*ids):
    return lambda pending: any(work.request_id in ids for work in pending[0])


def crash(batcher, times):
    """Loses that many steps, and returns the requests of each."""
    lost = []
    for _ in range(times):
        lost.append(list(batcher.schedule().step.tokens))
        assert batcher.recover({}, []) == []
    return lost


def batcher_of(count, config=DENSE, new_tokens=6):
    batcher = Batcher(config)
    return batcher, [batcher.add(str(i), [i, 1, 2], new_tokens) for i in range(count)]


@pytest.mark.parametrize("ahead", [0, 2])
@pytest.mark.parametrize("name", ["dense", "hybrid", "per-request"])
def test_the_caller_is_told_and_the_others_get_their_tokens(rig, caplog, name, ahead):
    rig = rig(CROWDED[name])
    batcher = Batcher(rig.scheduler.config, rig.scheduler.index())
    requests = [batcher.add(str(i), [*range(17), i], 12) for i in range(7)]
    poison = requests[2]
    loop = ToyLoop(rig, lambda step: poison.id in step.tokens and len(poison.output) == 3)
    outputs = loop.run(batcher, ahead)
    assert [request for request, tokens in outputs if not tokens] == [poison]
    assert [len(request.output) for request in requests] == [12, 12, 3, 12, 12, 12, 12]
    assert poison.finished
    assert isinstance(poison.error, Aborted)
    assert "request '2' has failed" in caplog.text
    assert loop.crashed <= CRASHES_TO_FAIL + 1
    assert (rig.scheduler.requests(), batcher.requests) == ([], {})


@pytest.mark.parametrize("ahead", [0, 4])
@pytest.mark.parametrize("count", [1, 2, 256])
def test_finding_it_takes_as_few_crashes_in_any_batch(count, ahead):
    batcher, requests = batcher_of(count)
    poison = requests.pop(count // 2)
    assert run(batcher, running(poison.id), ahead) == {poison.id: CRASHES_TO_FAIL + (count > 2)}
    assert all(len(request.output) == 6 for request in requests)


@pytest.mark.parametrize("poisons", [["1", "2"], ["0", "1", "2", "3"]])
def test_several_are_all_found(poisons):
    batcher, _ = batcher_of(4)
    failed = run(batcher, running(*poisons), ahead=2)
    assert (list(failed), max(failed.values())) == (poisons, 2 + 4 * len(poisons))


def test_a_crash_on_a_later_frame_is_traced_to_its_request():
    batcher, _ = batcher_of(6, toy_config(attention(), max_batch_tokens=6))

    def looks_ahead(pending):
        return any(work.request_id == "3" for step in pending for work in step)

    assert list(run(batcher, looks_ahead, ahead=2)) == ["3"]


def test_recomputing_up_to_the_crash_does_not_clear_a_request():
    batcher = Batcher(STATEFUL)
    batcher.add("poison", [*range(30), 666], 1)
    batcher.add("innocent", range(20), 9)

    def reads_666(pending):
        return any(666 in work.tokens for work in pending[0])

    assert run(batcher, reads_666, keeps_work=False) == {"poison": CRASHES_TO_FAIL + 1}


@pytest.mark.parametrize("ahead", [0, 3])
@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("pattern", ["x.", "xx.", "x..", "xxxx" + "." * 30])
def test_kills_fail_no_request_while_work_gets_done(pattern, count, ahead):
    batcher, _ = batcher_of(count, new_tokens=40)
    frames = itertools.cycle(pattern)
    assert run(batcher, lambda _: next(frames) == "x", ahead) == {}


def test_kills_during_a_long_recomputation_fail_no_request():
    batcher = Batcher(STATEFUL)
    batcher.add("a", range(90), 2)
    frames = iter("".join("." * survived + "x" for survived in range(10, 0, -1)))
    assert run(batcher, lambda _: next(frames, ".") == "x", keeps_work=False) == {}


def test_a_worker_that_can_run_nothing_for_a_while_fails_no_request():
    batcher, _ = batcher_of(8)
    frames = itertools.count()
    assert run(batcher, lambda _: next(frames) < 12) == {}


def test_a_crash_that_takes_a_whole_batch_fails_no_request():
    batcher, _ = batcher_of(4)
    assert run(batcher, lambda pending: len(pending[0]) > 1) == {}


def test_one_crash_changes_no_batch_and_two_cost_a_step_for_each_request():
    batcher, _ = batcher_of(3)
    assert crash(batcher, 2) == [["0", "1", "2"]] * 2
    sizes = []
    run(batcher, lambda pending: sizes.append(len(pending[0])), ahead=2)
    assert sizes == [1, 1, 1, 3, 3, 3, 3, 3]


def test_a_paused_suspect_holds_nobody_up_and_is_tried_when_it_resumes():
    batcher, (poison, aborted, innocent) = batcher_of(3)
    crash(batcher, 2)
    poison.paused = True
    batcher.abort(aborted.id)
    assert (run(batcher, running("0")), innocent.finished) == ({}, True)
    poison.paused = False
    batcher.add("late", [1], 3)
    assert run(batcher, running("0")) == {"0": 3}


@pytest.mark.parametrize("seed", range(20))
def test_a_trial_gets_its_row_and_blocks_in_a_full_cache(seed):
    rng, batcher = random.Random(seed), Batcher(toy_config(attention(), num_blocks=9))
    requests = [batcher.add(str(i), [i] * rng.randint(1, 20), 12) for i in range(9)]
    poison, at = rng.choice(requests), rng.randrange(12)

    def crashes(pending):
        return len(poison.output) == at and running(poison.id)(pending)

    assert list(run(batcher, crashes, rng.randrange(4))) == [poison.id]
    assert (batcher.requests, batcher.allocator.free_blocks) == ({}, 8)


def test_an_epoch_that_a_drop_has_ended_is_no_crash():
    batcher = Batcher(DENSE, Index([], 1))
    for name in "ab":
        batcher.add(name, [1], 1)
    for generation in range(2, 12):
        assert list(batcher.schedule().step.tokens) == ["a", "b"]
        assert batcher.recover({}, Index([], generation)) == []


def test_a_drop_after_each_crash_hides_none():
    batcher, outputs = Batcher(DENSE, Index([], 1)), []
    poison = batcher.add("a", [1], 1)
    for generation in range(2, 2 + CRASHES_TO_FAIL):
        batcher.schedule()
        outputs += batcher.recover({"a": 0}, Index([], generation))
    assert outputs == [(poison, [])]
