"""One scheduler for several ranks' caches."""

import contextlib
import random
from functools import partial

import pytest

from kvkeeper.client import Client, EpochEnded, IndexEntry, LiveRequest, Ranks, Step
from kvkeeper.client.batcher import Batcher, drive
from kvkeeper.config.limits import MAX_STEPS_AHEAD
from kvkeeper.demo.server_process import ServerProcess
from kvkeeper.v1.errors import (
    Aborted,
    DeadlineExceeded,
    FailedPrecondition,
    InvalidArgument,
    Unavailable,
)
from tests.support import toy_engine
from tests.support.harness import attention, config, new_request, recurrent, status
from tests.support.subprocesses import serve_toy, start
from tests.support.toy_configs import CROWDED
from tests.support.wire import TIMEOUT

DENSE = config(attention(), max_drafts=2)


def entry(block):
    return IndexEntry(0, block, 16 * block, b"%32d" % block)


@pytest.fixture
def pair(rig):
    def make(cache_config=DENSE):
        rigs = rig(cache_config), rig(cache_config, local=False)
        return Ranks([each.scheduler for each in rigs]), *rigs

    return make


def serve(*rigs, accepted=None):
    for each in rigs:
        each.worker.next_frame(TIMEOUT).done(accepted, each.name.encode())


def test_a_step_is_done_when_every_rank_has_done_it(pair):
    ranks, zero, one = pair()
    pending = ranks.submit(new_request("a", 3, [1]))
    serve(zero)
    with pytest.raises(DeadlineExceeded, match="rank "):
        pending.result(0.05)
    serve(one)
    assert [result.attachment.decode() for result in pending.results()] == [zero.name, one.name]


def test_a_refusal_changes_no_rank(pair):
    ranks, zero, one = pair()
    first = ranks.submit(new_request("a", 3, [1], drafts={"a": 2}))
    refused = ranks.submit(new_request("b", 17, [2], release=["a"]))
    behind = ranks.submit(Step(release=["b"]))
    serve(one, accepted=[2])
    with pytest.raises(DeadlineExceeded, match="rank 0"):
        refused.result(0.05)
    serve(zero, accepted=[2])

    assert first.result().accepted == {"a": 2}
    with pytest.raises(InvalidArgument, match="too few blocks"):
        refused.result()
    with pytest.raises(Aborted, match="a step before this one was refused"):
        behind.result()
    assert [result.number for result in ranks.submit(Step()).results()] == [2, 2]
    for each in (zero, one):
        assert each.scheduler.requests() == [LiveRequest("a", 2, [[1]])]
        assert status(each).header.epoch == 1


def test_timing_out_on_one_rank_does_not_let_the_other_run_on_past_a_refusal(pair):
    ranks, zero, one = pair()
    ranks.submit(new_request("a", 3, [1], drafts={"a": 2}))
    refused = ranks.submit(new_request("b", 17, [2]))
    serve(zero, accepted=[1])
    assert refused._parts[0].done(TIMEOUT)
    with pytest.raises(DeadlineExceeded, match="rank 1"):
        refused.result(0)
    behind = ranks.submit(Step(release=["a"]))
    serve(one, accepted=[1])
    with pytest.raises(Aborted, match="a step before this one was refused"):
        behind.result()
    assert zero.scheduler.requests() == one.scheduler.requests() == [LiveRequest("a", 1, [[1]])]


def test_one_ranks_failure_ends_the_epoch_on_all_and_only_what_all_have_counts(pair):
    ranks, zero, one = pair()
    first = ranks.submit(new_request("a", 16, [1, 2, 3], publish=[entry(1)]))
    second = ranks.submit(Step({"a": 16}, publish=[entry(2)]))
    third = ranks.submit(Step({"a": 1}))
    serve(zero, one, zero)
    zero.worker.next_frame(TIMEOUT)  # It would wait for its peer in a collective.
    one.worker.next_frame(TIMEOUT)
    assert second._parts[0].done(TIMEOUT)
    one.worker.close()

    first.result()
    for pending in (second, third):
        with pytest.raises(EpochEnded, match="rank 1: the worker failed") as ended:
            pending.result()
        assert ended.value.safe_tokens == {"a": 16}
    with pytest.raises(Aborted, match="rank 1"):
        zero.worker.next_frame(TIMEOUT)
    assert zero.scheduler.index() == [entry(1), entry(2)]
    assert ranks.index() == [entry(1)]
    assert zero.scheduler.requests() == one.scheduler.requests() == []


def test_a_state_that_the_ranks_hold_at_different_tokens_is_not_safe(pair):
    ranks, zero, one = pair(config(recurrent()))
    ranks.submit(new_request("a", 2, [1]))
    ranks.submit(new_request("b", 2, [2]))
    pending = ranks.submit(Step({"a": 1}))
    serve(zero, one, zero, one, zero)
    assert pending._parts[0].done(TIMEOUT)
    one.worker.next_frame(TIMEOUT)
    one.worker.close()
    with pytest.raises(EpochEnded) as ended:
        pending.result()
    assert ended.value.safe_tokens == {"a": 0, "b": 2}


def test_ranks_that_accept_different_drafts_fail_that_step_and_those_behind_it(pair):
    ranks, zero, one = pair()
    steps = new_request("a", 3, [1], drafts={"a": 2}), Step({"a": 1})
    pending = [ranks.submit(step) for step in steps]
    serve(zero, accepted=[1])
    serve(one, accepted=[3])
    serve(zero, one)
    assert pending[1].done(TIMEOUT)
    for each in pending:
        with pytest.raises(EpochEnded, match="disagree") as ended:
            each.result()
        assert ended.value.safe_tokens == {}


def test_a_full_queue_does_not_hide_a_ranks_failure(pair):
    ranks, _, one = pair()
    for _ in range(MAX_STEPS_AHEAD):
        ranks.submit(new_request("a", 1, [1]))
    one.worker.next_frame(TIMEOUT)
    one.worker.close()
    with pytest.raises(EpochEnded, match="rank 1"):
        ranks.run(Step())


def test_the_scheduler_can_end_the_epoch_on_every_rank(pair):
    ranks, zero, one = pair()
    first = ranks.submit(new_request("a", 3, [1]))
    serve(zero, one)
    first.result()
    second = ranks.submit(Step({"a": 1}))
    serve(zero)
    ended = ranks.end_epoch("a new plan")
    assert ended.safe_tokens == {"a": 3}
    with pytest.raises(EpochEnded, match="a new plan"):
        second.result()
    assert list(ranks.live) == zero.scheduler.requests() == one.scheduler.requests() == []


def test_ranks_that_a_dead_scheduler_left_apart_start_with_clear_rows(rig):
    zero, one = rig(DENSE), rig(DENSE)
    for each in (zero, one):
        each.run(new_request("a", 3, [1]))
    assert list(Ranks([zero.scheduler, one.scheduler]).live) == ["a"]
    zero.run(Step({"a": 1}))
    ranks = Ranks([zero.scheduler, one.scheduler])
    assert list(ranks.live) == zero.scheduler.requests() == one.scheduler.requests() == []


def test_ranks_whose_checks_could_differ_are_refused(rig):
    rigs = rig(DENSE), rig(config(attention(), max_drafts=2, num_blocks=32))
    with pytest.raises(FailedPrecondition, match="rank 1 differs from rank 0 in num_blocks"):
        Ranks([each.scheduler for each in rigs])


def test_generation_outlives_one_ranks_worker_and_then_its_server(server):
    toy, name = CROWDED["hybrid"], "generation-over-ranks"
    batcher = Batcher(toy, drafter=toy_engine.random_drafter(random.Random(0)))
    requests = [batcher.add(str(i), [7] * 9 + [i] * i, 60) for i in range(6)]

    with contextlib.ExitStack() as stack:

        def start_worker(folder):
            worker = start(serve_toy, str(folder), name)
            stack.callback(worker.kill)
            return worker

        def connect():
            clients = [stack.enter_context(Client(str(each.folder))) for each in (server, second)]
            for client in clients:
                client.create_cache(name, toy)
            return stack.enter_context(Ranks([client.scheduler(name) for client in clients]))

        def generate(ranks):
            encode = partial(toy_engine.encode, batcher)
            return drive(batcher, ranks, encode, toy_engine.decode, ahead=1)

        stack.callback(stack.enter_context(Client(server.address)).delete_cache, name)
        second = stack.enter_context(ServerProcess())
        steps = generate(connect())
        _, worker = start_worker(server.folder), start_worker(second.folder)
        for _ in range(8):
            next(steps)
        worker.kill()
        start_worker(second.folder)
        for _ in range(8):
            next(steps)
        assert batcher.counts.recomputed_tokens

        second.process.kill()
        with pytest.raises(Unavailable):
            list(steps)
        second = stack.enter_context(ServerProcess(folder=second.folder))
        ranks = connect()
        assert ranks.index() == []
        batcher.recover({}, ranks.index())
        list(generate(ranks))

    for request in requests:
        prompt = request.tokens[: request.prompt_length]
        assert request.tokens == toy_engine.generate(prompt, 60).tolist()
