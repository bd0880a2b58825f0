"""What survives when a worker, a scheduler, a link or the server fails."""

import contextlib
import os
import random
import signal
import time
import uuid
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

import pytest

from kvkeeper.cli.server_process import ServerProcess
from kvkeeper.client import Client, EpochEnded, IndexEntry, LiveRequest, Step
from kvkeeper.client.batcher import Batcher, drive
from kvkeeper.v1.config_pb2 import STATE_MODE_PER_REQUEST
from kvkeeper.v1.errors import Aborted, FailedPrecondition, Unavailable
from kvkeeper.v1.step_pb2 import StreamStepsRequest
from tests import toy_engine
from tests.harness import Rig, attention, config, eventually, new_request, recurrent
from tests.puppets import Puppet, SchedulerRole, WorkerRole, serve_toy, start, stop
from tests.toy_configs import CROWDED
from tests.wire import FIRST, PATIENCE, Proxy, Wire

DENSE = config(attention(), max_drafts=2)
HYBRID = config(attention(block_size=4), recurrent(block_size=4))
both_ways = pytest.mark.parametrize("local", [True, False], ids=["local", "grpc"])


def entry(block, tokens, group=0):
    return IndexEntry(group, block, tokens, b"%32d" % tokens)


def status(rig):
    return rig.client.get_cache(rig.name).status


def ending(pending):
    with pytest.raises(EpochEnded) as ended:
        pending.result(PATIENCE)
    return ended.value


@contextlib.contextmanager
def doomed_worker(rig):
    """Runs the rig's frames in another process, with the rig's own worker as its standby."""
    rig.worker.close()
    eventually(lambda: status(rig).workers == 0)
    with Puppet(WorkerRole, rig.client.address, rig.name) as puppet:
        rig.worker = rig.client.worker(rig.name)
        yield puppet


def safe_tokens_after(rig, *steps):
    """Of a worker that leaves while these steps are unanswered."""
    pending = [rig.scheduler.submit(step) for step in steps]
    eventually(lambda: status(rig).queued_steps == len(steps))
    rig.worker.close()
    return ending(pending[0]).safe_tokens


def no_frame_comes(worker):
    with pytest.raises(TimeoutError):
        worker.next_frame(0.1)


# Workers


@both_ways
@pytest.mark.parametrize("moment", ["idle", "signalled", "writing", "reported"])
def test_a_killed_worker_costs_only_its_step_and_the_standby_takes_over(rig, local, moment):
    dense = rig(DENSE, local=local)
    scheduler, decode = dense.scheduler, Step({"a": 1})
    with doomed_worker(dense) as worker:
        first = scheduler.submit(new_request("a", 20, [1, 2], publish=[entry(1, 16)]))
        worker.take()
        worker.fill(1, 5)
        worker.done()
        first.result()
        if moment == "idle":
            worker.kill()
        second, third = scheduler.submit(decode), scheduler.submit(decode)
        if moment in ("writing", "reported"):
            worker.take()
            worker.fill(2, 6)
        if moment == "reported":
            worker.done()

    safe = 21 if moment == "reported" else 20
    ended = ending(third)
    assert ended.safe_tokens == {"a": safe}
    assert "its connection has closed" in str(ended)
    assert second.result().number == 2 if moment == "reported" else ending(second) is ended
    assert (list(scheduler.live), scheduler.requests()) == ([], [])
    assert scheduler.index() == [entry(1, 16)]
    with dense.step(new_request("a", 1, [1, 2], computed=safe)) as frame:
        assert frame.positions.tolist() == [safe]
        assert (dense.worker.kv["attn"][:, 1] == 5).all()
    assert status(dense).header.epoch == 2


def test_an_idle_scheduler_can_watch_for_a_failure(rig):
    dense = rig(DENSE)
    dense.run(new_request("a", 3, [1]))
    with doomed_worker(dense):
        dense.scheduler.watch(0.01)
    with pytest.raises(EpochEnded) as ended:
        dense.scheduler.watch(PATIENCE)
    assert ended.value.safe_tokens == {"a": 3}
    assert dense.run(new_request("a", 1, [1], computed=3)).number == 2


def test_a_standby_that_dies_or_a_worker_that_leaves_between_steps_ends_nothing(rig, client):
    dense = rig(DENSE)
    dense.run(new_request("a", 3, [1]))
    with Puppet(WorkerRole, client.address, dense.name):
        pass
    eventually(lambda: status(dense).workers == 1)
    with doomed_worker(dense) as successor:
        pending = dense.scheduler.submit(Step({"a": 1}))
        successor.serve()
        assert pending.result().number == 2
        assert status(dense).header.epoch == 1


def test_a_hung_worker_is_reported_and_its_blocks_go_to_nobody_until_it_lets_go():
    with (
        ServerProcess("--worker-timeout", "0.3") as server,
        Client(server.address) as client,
        Rig(client, DENSE) as dense,
        doomed_worker(dense) as worker,
    ):
        stop(worker.process.pid)
        ended = ending(dense.scheduler.submit(new_request("a", 3, [1])))
        assert "took more than 0.3 s" in str(ended)
        dense.scheduler.submit(new_request("b", 3, [1], zero=[1]))
        eventually(lambda: "a failed worker to release" in status(dense).waiting_for)

        os.kill(worker.process.pid, signal.SIGCONT)
        worker.take()
        worker.fill(1, 5)
        for call in (worker.done, worker.take):
            with pytest.raises(Aborted, match="took more than"):
                call()
        no_frame_comes(dense.worker)

        worker.leave()
        assert dense.worker.next_frame(PATIENCE).number == 2
        assert not dense.worker.kv["attn"][:, 1].any()


def test_a_dead_workers_child_holds_the_blocks_while_it_has_the_mapping(rig):
    dense = rig(DENSE)
    with contextlib.ExitStack() as stack:
        with doomed_worker(dense) as worker:
            stack.callback(os.kill, worker.fork(), signal.SIGKILL)
            pending = dense.scheduler.submit(new_request("a", 3, [1]))
        ending(pending)
        dense.scheduler.submit(new_request("b", 3, [1]))
        eventually(lambda: "a failed worker to release" in status(dense).waiting_for)
        no_frame_comes(dense.worker)
    assert dense.worker.next_frame(PATIENCE).positions.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("accepted", "complaint"),
    [
        ([0], "0 is outside 1 to 3"),
        ([4], "4 is outside 1 to 3"),
        ([-(2**31)], "is outside 1 to 3"),
        ([1, 1], "2 accepted counts for 1 requests"),
        (None, "0 accepted counts for 1 requests"),
    ],
)
def test_a_wrong_accepted_count_fails_the_worker_and_moves_nothing(rig, accepted, complaint):
    states = rig(config(recurrent(drafts=2), max_drafts=2))
    states.run(new_request("a", 3, [1, 2, 3, 4]))
    pending = states.scheduler.submit(Step({"a": 3}, drafts={"a": 2}))
    frame = states.worker.next_frame(PATIENCE)
    before = states.worker.arena.random_(256).clone()
    frame.done(accepted)
    assert complaint in str(ending(pending))
    assert states.worker.arena.equal(before)
    with pytest.raises(ValueError, match=complaint):
        states.worker.next_frame(PATIENCE)


def test_attention_is_safe_up_to_the_first_failed_token(rig):
    dense = rig(DENSE)
    for block, id_ in enumerate(["runs", "rewinds", "sits out", "released", "replaced"], 1):
        dense.run(new_request(id_, 10, [block]))
    dense.run(Step({"runs": 3}, drafts={"runs": 2}), accepted=[2])
    safe = safe_tokens_after(
        dense,
        Step({"runs": 1, "rewinds": 2}, positions={"rewinds": 4}, release=["released"]),
        new_request("replaced", 16, [8]),
        new_request("hits a failed block", 1, [8, 9], computed=16),
        Step({"runs": 1}),
    )
    assert safe == {
        "runs": 12,
        "rewinds": 4,
        "sits out": 10,
        "replaced": 0,
        "hits a failed block": 0,
    }


@pytest.mark.parametrize("filling", [{"copies": [(1, 2)]}, {"writes": [2]}, {"zero": [2]}])
def test_tokens_in_a_block_that_a_failed_step_was_to_fill_are_not_safe(rig, filling):
    windows = rig(config(attention(window=8)))
    admit = {"needs it": 10, "has passed it": 26, "has not reached it": 16}
    blocks = {"needs it": [[2]], "has passed it": [[2, 3]], "has not reached it": [[1, 2]]}
    windows.run(Step(admit=admit, blocks=blocks))
    safe = safe_tokens_after(windows, Step({"has passed it": 1}, **filling))
    assert safe == admit | {"needs it": 0}


def test_a_state_that_may_be_half_written_goes_back_to_its_last_cached_boundary(rig):
    hybrid = rig(HYBRID)
    for first, id_ in ((1, "cached"), (11, "uncached"), (21, "sits out")):
        pages, states = [first, first + 1, first + 2], [first + 3, first + 4, first + 5]
        published = [entry(states[1], 8, group=1)] if id_ == "cached" else []
        hybrid.run(new_request(id_, 8, pages, states, publish=published))
        hybrid.run(Step({id_: 2}))
    safe = safe_tokens_after(hybrid, Step({"cached": 1, "uncached": 1}))
    assert safe == {"cached": 8, "uncached": 0, "sits out": 10}


def test_a_boundary_whose_block_has_gone_to_another_request_is_not_safe(rig):
    states = rig(config(recurrent(block_size=4)))
    states.run(new_request("a", 4, [1, 2], publish=[entry(1, 4)]))
    states.run(Step({"a": 1}))
    states.run(new_request("b", 4, [1], publish=[IndexEntry(0, 1, 4, bytes(32))]))
    assert safe_tokens_after(states, Step({"a": 1})) == {"a": 0, "b": 4}


def test_a_cache_without_groups_recovers_from_a_step_that_names_blocks(rig):
    encoder = rig(config(num_blocks=0))
    pending = encoder.scheduler.submit(new_request("a", 4, zero=[3], copies=[(1, 2)]))
    encoder.worker.next_frame(PATIENCE)
    encoder.worker.close()
    with pytest.raises(EpochEnded, match="the worker failed"):
        pending.result(PATIENCE)


def test_a_boundary_block_that_became_anothers_copy_is_not_safe(rig):
    cache = rig(config(recurrent()))
    cache.run(new_request("a", 4, [1]))
    cache.run(Step({"a": 1}, blocks={"a": [[2]]}))
    cache.run(new_request("b", 4, [3]))
    cache.run(Step(copies=[(3, 1)], publish=[IndexEntry(0, 1, 4, bytes(32))]))
    cache.scheduler.submit(Step({"a": 1}))
    cache.worker.next_frame(PATIENCE)
    assert cache.scheduler.end_epoch("a test").safe_tokens == {"a": 0, "b": 4}


def test_a_state_that_is_updated_in_place_starts_again(rig):
    states = rig(config(recurrent(mode=STATE_MODE_PER_REQUEST)))
    states.run(new_request("runs", 9, [1]))
    states.run(new_request("sits out", 9, [2]))
    assert safe_tokens_after(states, Step({"runs": 1})) == {"runs": 0, "sits out": 9}


@pytest.mark.parametrize("name", ["windows", "hybrid"])
def test_workers_killed_at_random_moments_leave_the_right_tokens(rig, client, name):
    made, rng = rig(CROWDED[name]), random.Random(name)
    made.worker.close()
    batcher = Batcher(made.scheduler.config, drafter=toy_engine.random_drafter(rng))
    requests = [batcher.add(str(i), [7] * 9 + [i] * i, 40) for i in range(6)]
    encode, kills = partial(toy_engine.encode, batcher), 0
    worker = start(serve_toy, client.address, made.name)
    try:
        for step, _ in enumerate(
            drive(batcher, made.scheduler, encode, toy_engine.decode, ahead=2)
        ):
            if step % 6 == 5 and kills < 6:
                time.sleep(rng.random() / 1000)
                worker.kill()
                worker, kills = start(serve_toy, client.address, made.name), kills + 1
        assert status(made).header.epoch > 2
    finally:
        worker.kill()
    for request in requests:
        prompt = request.tokens[: request.prompt_length]
        assert request.tokens == toy_engine.generate(prompt, 40).tolist()


def test_a_deleted_caches_memory_returns_though_its_worker_was_killed(server, client):
    name, proc = uuid.uuid4().hex, Path(f"/proc/{server.process.pid}")

    def inodes_held():
        held = {line.split()[4] for line in (proc / "maps").read_text().splitlines()}
        for descriptor in (proc / "fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                held.add(str(descriptor.stat().st_ino))
        return held

    client.create_cache(name, DENSE)
    with client.scheduler(name) as scheduler:
        with Puppet(WorkerRole, client.address, name) as worker:
            pending = scheduler.submit(new_request("a", 3, [1]))
            worker.take()
            inode = str(worker.inode())
        ending(pending)
        assert inode in inodes_held()
        client.delete_cache(name)
        eventually(lambda: inode not in inodes_held())


# Schedulers


@both_ways
def test_a_killed_schedulers_successor_finds_its_requests_and_its_last_work(rig, client, local):
    dense = rig(DENSE)
    with Puppet(SchedulerRole, client.address, dense.name, local) as dead:
        dead.submit({"tokens": {"a": 16}, "admit": {"a": 0}, "blocks": {"a": [[1, 2]]}})
        dead.submit({"tokens": {"a": 3}, "drafts": {"a": 2}, "publish": [entry(1, 16)]})
        dead.submit({"release": ["a"]})  # Waits behind the drafts, unchecked.
        eventually(lambda: status(dense).queued_steps == 3)
    with ThreadPoolExecutor() as threads:
        opening = threads.submit(client.scheduler, dense.name, local=local)
        eventually(lambda: status(dense).queued_steps == 2)
        assert not opening.done()
        for accepted in (None, [2]):
            dense.worker.next_frame(PATIENCE).done(accepted)
        dense.scheduler.close()
        dense.scheduler = opening.result()
    assert dense.scheduler.requests() == [LiveRequest("a", 18, [[1, 2]])]
    assert dense.scheduler.index() == [entry(1, 16)]
    with dense.step(Step({"a": 1})) as frame:
        assert (frame.number, frame.positions.tolist()) == (3, [18])
    assert status(dense).header.epoch == 1


@both_ways
def test_a_new_scheduler_fences_the_old_one_out_even_without_a_worker(rig, client, local):
    dense = rig(DENSE, local=local)
    dense.worker.close()
    eventually(lambda: status(dense).workers == 0)
    stranded = dense.scheduler.submit(new_request("a", 3, [1]))
    eventually(lambda: status(dense).queued_steps == 1)
    with client.scheduler(dense.name, local=local) as successor:
        old = dense.scheduler
        for call in (stranded.result, lambda: old.run(Step()), lambda: old.end_epoch("no")):
            with pytest.raises(FailedPrecondition, match="another scheduler has taken over"):
                call()
        assert list(successor.live) == []
        assert successor.run(Step()).number == 2


@pytest.fixture
def proxied(rig, server, local):
    """A rig whose scheduler goes through its `proxy`, and has admitted "a" with 3 tokens."""
    made = rig(DENSE)
    with Proxy(server.folder) as made.proxy, Client(str(made.proxy.folder)) as client:
        made.scheduler.close()
        with client.scheduler(made.name, local=local) as made.scheduler:
            made.run(new_request("a", 3, [1]))
            assert made.scheduler.is_local == local
            yield made


@both_ways
@pytest.mark.parametrize(("lost", "run_before"), [("steps", 0), ("answers", 2), (None, 1)])
def test_after_a_cut_every_step_applies_once(proxied, lost, run_before):
    positions = []

    def serve(count):
        for _ in range(count):
            frame = proxied.worker.next_frame(PATIENCE)
            positions.extend(frame.positions.tolist())
            frame.done(attachment=b"%d" % positions[-1])

    proxied.proxy.loses = lost
    pending = [proxied.scheduler.submit(Step({"a": 1})) for _ in range(3)]
    serve(run_before)
    proxied.proxy.cut()
    pending.append(proxied.scheduler.submit(Step({"a": 1})))
    with ThreadPoolExecutor() as threads:
        threads.submit(serve, 4 - run_before)
        assert [each.result(PATIENCE).attachment for each in pending] == [b"3", b"4", b"5", b"6"]
    assert proxied.client.requests(proxied.name) == [LiveRequest("a", 7, [[1]])]


@pytest.mark.parametrize("local", [True])
def test_a_cut_does_not_fail_the_calls_that_recovery_makes(proxied):
    scheduler = proxied.scheduler
    with ThreadPoolExecutor() as threads:
        for call, expected in (
            (scheduler.index, []),
            (scheduler.requests, [LiveRequest("a", 3, [[1]])]),
            (lambda: scheduler.end_epoch("a new plan").safe_tokens, {"a": 3}),
        ):
            proxied.proxy.loses = "answers"
            answer = threads.submit(call)
            assert not wait([answer], 0.05).done
            proxied.proxy.cut()
            assert answer.result() == expected


@both_ways
def test_a_refusal_that_a_cut_has_lost_is_heard_again(proxied):
    proxied.proxy.loses = "answers"
    refused = proxied.scheduler.submit(new_request("b", 17, [2]))
    behind = proxied.scheduler.submit(Step(release=["a"]))
    assert not refused.done(0.05)
    proxied.proxy.cut()
    with pytest.raises(Aborted, match="too few blocks"):
        behind.result(PATIENCE)
    assert proxied.run(Step({"a": 1})).number == 2


@both_ways
def test_a_failure_during_a_cut_is_heard_after_the_answers_before_it(proxied):
    proxied.proxy.loses = "answers"
    done, failed = (proxied.scheduler.submit(Step({"a": 1})) for _ in range(2))
    proxied.worker.next_frame(PATIENCE).done()
    proxied.worker.next_frame(PATIENCE)
    proxied.worker.close()
    eventually(lambda: status(proxied).header.epoch == 2)
    proxied.proxy.cut()
    assert ending(failed).safe_tokens == {"a": 4}
    assert done.result(0).number == 2


@both_ways
def test_a_failure_just_after_a_reconnection_loses_no_answer(rig, client, local):
    dense = rig(DENSE)
    with Wire(client, dense.name, local) as wire:
        wire.send(1, **FIRST)
        wire.send(2, rows=[0])
        frame, _ = dense.worker.next_frame(PATIENCE), dense.worker.next_frame(PATIENCE)
        wire.join()
        frame.done()
        dense.worker.close()
        assert [wire.hear(), wire.hear()] == [("done", 1), ("epoch_ended", None)]
        assert wire.last.epoch_ended.safe_tokens == {"a": 3}


@both_ways
def test_a_join_that_a_broken_link_delivers_late_does_not_end_the_session(rig, client, local):
    dense = rig(DENSE, local=local)
    dense.scheduler.run(Step())
    late = StreamStepsRequest(join=dense.scheduler._session.join)
    (answer,) = client._endpoint.steps.StreamSteps(iter([late]))
    assert answer.HasField("joined")
    assert dense.scheduler.run(Step(), PATIENCE).number == 2


@both_ways
def test_a_scheduler_whose_client_is_closed_says_so_when_it_must_reconnect(rig, server, local):
    dense = rig(DENSE)
    with Proxy(server.folder) as proxy, Client(str(proxy.folder)) as client:
        scheduler = client.scheduler(dense.name, local=local)
        scheduler.run(Step())
    with pytest.raises(FailedPrecondition, match="client has been closed"):
        scheduler.run(Step(), PATIENCE)


# The server


def test_a_dead_server_is_reported_to_all_and_its_successor_is_a_new_incarnation():
    def end(server, how, message):
        """Returns the cache's incarnation."""
        with contextlib.ExitStack() as stack:
            client = stack.enter_context(Client(server.address))
            threads = stack.enter_context(ThreadPoolExecutor(8))
            waits, workers = [], []
            for name, local in (("local", True), ("grpc", False)):
                header = client.create_cache(name, DENSE).status.header
                scheduler = stack.enter_context(client.scheduler(name, local=local))
                busy, standby = (stack.enter_context(client.worker(name)) for _ in range(2))
                assert not busy.arena.any()
                busy.arena.fill_(7)
                pending = scheduler.submit(new_request("a", 3, [1]))
                workers.append((busy, busy.next_frame(PATIENCE)))
                waits += [threads.submit(w, PATIENCE) for w in (pending.result, standby.next_frame)]

            server.process.send_signal(how)
            server.process.wait()
            for each in waits:
                assert isinstance(each.exception(), Unavailable)
            assert message in str(waits[0].exception())
            for worker, frame in workers:
                assert frame.positions.tolist() == [0, 1, 2]
                assert (worker.arena.add_(1) == 8).all()
                with pytest.raises(Unavailable, match=message):
                    frame.done()
            return header.incarnation

    with ServerProcess() as first:
        incarnation = end(first, signal.SIGKILL, "the server is gone")
        assert list(first.folder.iterdir()), "the sockets are left behind"
        with ServerProcess(folder=first.folder) as second:
            assert end(second, signal.SIGTERM, "the server is stopping") != incarnation
            assert second.process.returncode == 0


@both_ways
def test_a_scheduler_that_reconnects_to_a_new_incarnation_is_told(proxied, client):
    proxied.proxy.cut()  # A blocking scheduler reconnects only when it next waits.
    eventually(lambda: not status(proxied).has_scheduler)
    client.delete_cache(proxied.name)
    client.create_cache(proxied.name, DENSE)
    with pytest.raises(FailedPrecondition, match="is a new one: its content is gone"):
        proxied.scheduler.run(Step({"a": 1}), PATIENCE)
    assert status(proxied).next_step == 1
