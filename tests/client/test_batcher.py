"""The batcher's decisions. test_recurrence.py runs them through a server and checks the bytes."""

import random

import pytest

from kvkeeper.client.batcher import LAST_SAMPLE, Batcher, Counts, Work
from kvkeeper.client.batcher.batcher import PAUSE_GRACE_STEPS
from kvkeeper.client.step import StepResult
from kvkeeper.v1.errors import FailedPrecondition, InvalidArgument, ResourceExhausted
from tests.support.toy_configs import attention, recurrent, toy_config

DENSE = toy_config(attention(), max_drafts=3, max_batch_tokens=16)


def answer(batcher, *samples, drafts=(), **accepted):
    outputs = batcher.complete(StepResult(0, accepted, b""), samples, drafts)
    return {output.request.id: output.tokens for output in outputs}


def run_to_the_end(batcher):
    batches = []
    while batch := batcher.schedule():
        batches.append(batch)
        answer(batcher, *[[7]] * len(batch.work))
    return batches


def test_requests_share_the_budget_in_order_of_arrival():
    batcher = Batcher(DENSE)
    for name, start in ("a", 0), ("b", 100), ("c", 200):
        batcher.add(name, range(start, start + 10), 5)
    assert batcher.schedule().work == [
        Work("a", list(range(10)), 0, True),
        Work("b", list(range(100, 106)), 0, False),
    ]
    assert answer(batcher, [7], []) == {"a": [7]}
    assert batcher.schedule(budget=8).step.tokens == {"a": 1, "b": 4, "c": 3}


def test_no_more_than_max_requests_run():
    batcher = Batcher(toy_config(attention(), max_requests=2))
    for name in "abc":
        batcher.add(name, [1], 1)
    steps = [batch.step for batch in run_to_the_end(batcher)]
    assert [(list(step.admit), step.release) for step in steps] == [
        (["a", "b"], []),
        (["c"], ["a", "b"]),
        ([], ["c"]),
    ]


def test_a_decode_that_runs_ahead_says_that_its_input_is_unknown():
    batcher = Batcher(DENSE)
    request = batcher.add("a", [1, 2], 3)
    inputs = [batcher.schedule().work[0].tokens for _ in range(3)]
    assert inputs == [[1, 2], [LAST_SAMPLE], [LAST_SAMPLE]]
    assert batcher.schedule() is None
    for token in 4, 5, 6:
        answer(batcher, [token])
    assert (request.output, request.finished) == ([4, 5, 6], True)


def test_a_stop_token_ends_the_request_and_later_samples_are_dropped():
    batcher = Batcher(DENSE, drafter=lambda _, most: [5] * most)
    request = batcher.add("a", [1], 20, stop={9})
    for _ in range(3):
        batcher.schedule()
    answer(batcher, [4])
    assert answer(batcher, [5, 9, 5], a=3) == {"a": [5, 9]}
    assert answer(batcher, [6], a=1) == {}
    assert (request.output, batcher.schedule().step.release) == ([4, 5, 9], ["a"])


def test_drafts_come_with_results_and_stop_at_the_end_of_the_request():
    batcher = Batcher(DENSE)
    batcher.add("a", [1], 4)
    batcher.schedule()
    answer(batcher, [2], drafts=[[3, 4, 5]])
    assert batcher.schedule().work == [Work("a", [2, 3, 4], 2, True)]


def test_generation_ends_at_max_model_len():
    batcher = Batcher(toy_config(attention(), max_model_len=8))
    request = batcher.add("a", range(6), 100)
    run_to_the_end(batcher)
    assert (len(request.output), request.finished) == (3, True)


def test_the_youngest_is_preempted_and_recomputes_only_what_was_evicted():
    batcher = Batcher(toy_config(attention(), num_blocks=6))
    older, younger = batcher.add("a", range(7), 5), batcher.add("b", range(100, 109), 4)
    run_to_the_end(batcher)
    assert (len(older.output), len(younger.output)) == (5, 4)
    assert batcher.counts == Counts(prefix_hit_tokens=8, recomputed_tokens=2, preemptions=1)
    assert batcher.allocator.free_blocks == 5


def test_a_paused_request_sits_out_and_holds_nobody_up():
    batcher = Batcher(DENSE)
    first, _ = batcher.add("a", [1], 9), batcher.add("b", [2], 9)
    for paused, runs in (True, ["b"]), (False, ["b", "a"]), (True, ["b"]):
        first.paused = paused
        assert list(batcher.schedule().step.tokens) == runs


def test_a_paused_request_gives_up_its_blocks_when_nothing_else_can_run():
    batcher = Batcher(toy_config(attention(4), num_blocks=7))
    older, younger = batcher.add("a", range(12), 2), batcher.add("b", range(20, 28), 12)
    batcher.schedule()
    answer(batcher, [7], [7])
    older.paused = True
    run_to_the_end(batcher)
    assert (younger.finished, older.finished, batcher.counts.preemptions) == (True, False, 1)


@pytest.mark.parametrize("limit", [{"num_blocks": 5}, {"max_requests": 1}])
def test_a_paused_request_gives_way_to_a_waiting_one_and_resumes_later(limit):
    batcher = Batcher(toy_config(attention(), **limit))
    paused = batcher.add("a", range(13), 3)
    batcher.schedule()
    answer(batcher, [7])
    paused.paused = True
    waiting = batcher.add("b", range(20, 25), 2)
    assert (batcher.schedule(budget=0), batcher.counts.preemptions) == (None, 0)
    run_to_the_end(batcher)
    assert (waiting.finished, paused.finished, batcher.counts.preemptions) == (True, False, 1)
    paused.paused = False
    run_to_the_end(batcher)
    assert len(paused.output) == 3


def test_while_others_run_only_a_long_pause_costs_a_request_its_row():
    batcher = Batcher(toy_config(attention(), max_requests=2))
    paused = batcher.add("paused", [1], 9)
    batcher.add("long", [2], 90)
    batcher.add("waiting", [3], 1)
    ran = []
    while "waiting" not in ran:
        work = batcher.schedule().work
        answer(batcher, *[[7]] * len(work))
        ran += [each.request_id for each in work]
        paused.paused = False  # It never gets to run, so its pause goes on.
        paused.paused = True
    assert ran == ["paused", *["long"] * (PAUSE_GRACE_STEPS + 2), "waiting"]


def test_a_running_request_takes_a_paused_ones_blocks_before_the_youngests():
    batcher = Batcher(toy_config(attention(), num_blocks=4))
    paused = batcher.add("a", [1], 2)
    batcher.add("b", range(4), 2)
    batcher.add("c", [2], 2)
    batcher.schedule()
    answer(batcher, [7], [7], [7])
    paused.paused = True
    step = batcher.schedule().step
    assert (list(step.tokens), step.release) == (["b", "c"], ["a"])


def test_one_step_can_preempt_thousands_of_paused_requests():
    limits = {"max_requests": 2048, "max_batch_tokens": 8192, "max_model_len": 8192}
    batcher = Batcher(toy_config(attention(), num_blocks=2001, **limits))
    paused = [batcher.add(str(i), [i], 2) for i in range(1999)]
    batcher.add("long", range(8000), 1)
    answer(batcher, *[[7]] * len(batcher.schedule(budget=2000).work))
    for request in paused:
        request.paused = True
    assert batcher.schedule().step.tokens == {"long": 7999}


@pytest.mark.parametrize("admitted", [False, True])
def test_resumed_requests_keep_their_order(admitted):
    rng, batcher = random.Random(0), Batcher(DENSE)
    requests = [batcher.add(name, [1], 9) for name in "abcdef"]
    if admitted:
        answer(batcher, *[[7]] * len(batcher.schedule().work))
    for paused in [True, False] * 9:
        for request in rng.sample(requests, 6):
            request.paused = paused
        batcher.schedule(budget=0)
    batcher.abort("c")
    assert list(batcher.schedule().step.tokens) == list("abdef")


def test_requests_that_await_their_last_sample_take_none_of_the_budget():
    batcher = Batcher(DENSE)
    for name, count in ("a", 1), ("b", 1), ("c", 2):
        batcher.add(name, [1], count)
    batcher.schedule()
    assert batcher.schedule(budget=1).step.tokens == {"c": 1}


@pytest.mark.parametrize("seed", range(20))
def test_there_is_a_step_whenever_a_request_is_not_paused(seed):
    rng = random.Random(seed)
    batcher = Batcher(toy_config(recurrent(), attention(), num_blocks=16, max_requests=3))
    for i in range(12):
        batcher.add(str(i), [i % 3] * rng.randint(1, 30), rng.randint(1, 12))
    while requests := list(batcher.requests.values()):
        rng.choice(requests).paused = rng.random() < 0.6
        batch = batcher.schedule()
        assert bool(batch and batch.work) == any(not request.paused for request in requests)
        if batch:
            answer(batcher, *[[7]] * len(batch.work))


def test_an_aborted_id_can_return_while_its_step_is_in_flight():
    batcher = Batcher(DENSE)
    aborted = batcher.add("a", [1], 9)
    batcher.schedule()
    batcher.abort("a")
    batcher.abort("unknown")
    again = batcher.add("a", [2], 9)
    step = batcher.schedule().step
    assert (step.release, step.admit) == (["a"], {"a": 0})
    answer(batcher, [5])
    answer(batcher, [6])
    assert (aborted.output, again.output) == ([], [6])


@pytest.mark.parametrize(
    ("groups", "safe", "recomputed"), [([attention()], 10, 2), ([recurrent(), attention()], 8, 4)]
)
def test_a_failure_costs_the_failed_steps_and_the_way_back_to_a_state(groups, safe, recomputed):
    batcher, index = Batcher(toy_config(*groups)), []
    request = batcher.add("a", range(10), 6)
    while not request.output:
        index += batcher.schedule().step.publish
        answer(batcher, [7])
    batcher.schedule()
    batcher.schedule()
    batcher.recover({"a": safe}, index)
    assert run_to_the_end(batcher)[0].step.admit == {"a": safe}
    assert (len(request.output), batcher.counts.recomputed_tokens) == (6, recomputed)


def test_an_encoder_runs_whole_prompts():
    batcher = Batcher(toy_config(max_batch_tokens=16))
    requests = [batcher.add(name, range(10), 0) for name in "ab"]
    assert [batch.step.tokens for batch in run_to_the_end(batcher)] == [{"a": 10}, {"b": 10}, {}]
    assert [(request.finished, request.output) for request in requests] == [(True, [])] * 2
    with pytest.raises(InvalidArgument, match="outside 1 to 16"):
        batcher.add("c", range(17), 0)
    with pytest.raises(InvalidArgument, match="no groups"):
        batcher.add("c", range(3), 2)


@pytest.mark.parametrize(
    ("request_id", "prompt", "new_tokens", "error", "message"),
    [
        ("a", [1], 1, InvalidArgument, "added already"),
        ("", [1], 1, InvalidArgument, "needs an id"),
        ("b" * 257, [1], 1, ResourceExhausted, "MAX_NAME_BYTES"),
        ("b", [], 1, InvalidArgument, "prompt of 0 tokens"),
        ("b", [1] * 97, 1, InvalidArgument, "prompt of 97 tokens"),
        ("b", [-1], 1, InvalidArgument, "tokens must be integers"),
        ("b", [1], -1, InvalidArgument, "max_new_tokens"),
        ("b", [1], 13, ResourceExhausted, "4 blocks at once; the cache has 3"),
    ],
)
def test_a_request_that_cannot_run_is_refused(request_id, prompt, new_tokens, error, message):
    batcher = Batcher(toy_config(attention(), num_blocks=4))
    request = batcher.add("a", [1], 12)
    with pytest.raises(error, match=message):
        batcher.add(request_id, prompt, new_tokens)
    run_to_the_end(batcher)
    assert len(request.output) == 12


def test_a_bad_result_is_refused_and_can_be_given_again():
    batcher = Batcher(DENSE)
    with pytest.raises(FailedPrecondition, match="no step"):
        answer(batcher)
    batcher.add("a", [1], 3)
    batcher.schedule()
    for samples, message in (
        ([], "one list for each"),
        ([[1, 2]], "2 samples"),
        ([[-1]], "integers"),
    ):
        with pytest.raises(InvalidArgument, match=message):
            answer(batcher, *samples)
    assert answer(batcher, [4]) == {"a": [4]}
