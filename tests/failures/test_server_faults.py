"""Whatever raises in the server, a step applies at most once, and nobody waits for ever."""

import contextlib
import os
import random
import signal
import socket
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from kvkeeper.client import Client, KvkeeperError, Step
from kvkeeper.client.batcher import Batcher, drive
from kvkeeper.demo.server_process import ServerProcess
from kvkeeper.v1.cache_pb2 import AttachWorkerRequest
from kvkeeper.v1.errors import ResourceExhausted, Unavailable
from kvkeeper.v1.local_pb2 import Hello, Welcome
from tests.failures.support import DENSE, ending, entry
from tests.support import toy_engine
from tests.support.harness import both_ways, config, eventually, new_request, recurrent, status
from tests.support.subprocesses import Subprocess, WorkerRole, channel_of
from tests.support.toy_configs import CROWDED
from tests.support.wire import TIMEOUT

STAGES = (
    "parse",
    "validate",
    "commit",
    "frame",
    "launch",
    "move",
    "wait",
    "apply_accepted",
    "publish",
    "answer",
)


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def client(faults):
    command = sys.executable, str(Path(__file__).with_name("faulty_server.py")), "serve"
    with (
        ServerProcess(command=command, env={"FAULTS": str(faults)}) as server,
        Client(server.address) as connected,
    ):
        yield connected


@pytest.fixture
def arm(faults):
    yield lambda name: (faults / name).touch()
    unstruck = list(faults.iterdir())
    for fault in unstruck:
        fault.unlink()
    assert not unstruck


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("stage", STAGES)
def test_a_failure_at_any_stage_costs_no_token_and_no_worker(rig, arm, stage, when):
    made, rng = rig(CROWDED["hybrid"]), random.Random(f"{when} {stage}")
    batcher = Batcher(made.scheduler.config, drafter=toy_engine.random_drafter(rng))
    requests = [batcher.add(str(i), [7] * 9 + [i] * i, 16) for i in range(3)]
    encode, moment = partial(toy_engine.encode, batcher), rng.randrange(3)
    steps = drive(batcher, made.scheduler, encode, toy_engine.decode, ahead=2)
    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(toy_engine.serve, made.worker)
        try:
            for step, _ in enumerate(steps):
                if step == moment:
                    arm(f"{when} {stage}")
            assert not serving.done()
        finally:
            channel_of(made.worker).shut_down(socket.SHUT_RD)
    for request in requests:
        prompt = request.tokens[: request.prompt_length]
        assert request.tokens == toy_engine.generate(prompt, 16).tolist()


@both_ways
@pytest.mark.parametrize("stage", ["parse", "validate", "commit", "frame", "launch", "wait"])
def test_the_step_before_a_failed_one_finishes_and_none_after_it_runs(rig, arm, local, stage):
    dense = rig(DENSE, local=local)
    with dense.step(new_request("a", 16, [1], publish=[entry(1, 16)])):
        arm(f"after {stage}")
        failed = dense.scheduler.submit(Step({"a": 16}, blocks={"a": [[2, 3]]}))
        dense.scheduler.submit(Step({"a": 1}))
        eventually(lambda: status(dense).queued_steps == 3)
    ended = ending(failed)
    assert f"injected: after {stage}" in str(ended)
    assert (ended.safe_tokens, dense.scheduler.requests()) == ({}, [])
    assert dense.scheduler.index() == [entry(1, 16)]
    for first in (16, 17, 18):
        step = new_request("a", 1, [1, 2], computed=first)
        with dense.step(step) as frame:
            assert frame.positions.tolist() == [first]
            assert frame["attn"].block_table[0, :2].tolist() == [1, 2]


def test_a_frame_that_was_never_launched_leaves_no_old_slot_in_the_padding(rig, arm):
    dense, short = rig(DENSE), new_request("b", 1, [2], padded_tokens=4)
    dense.run(new_request("a", 4, [1]))
    arm("before launch")
    ending(dense.scheduler.submit(short))
    with dense.step(short) as frame:
        assert frame["attn"].slot_mapping.tolist() == [32, -1, -1, -1]


def test_a_write_still_cancels_a_pending_entry_after_a_failed_check(rig, arm):
    dense = rig(DENSE)
    arm("before validate")
    ending(dense.scheduler.submit(Step()))
    with dense.step(new_request("a", 16, [1], publish=[entry(1, 16)])):
        dense.scheduler.submit(new_request("b", 16, [1]))
        eventually(lambda: status(dense).queued_steps == 2)
    assert dense.scheduler.index() == []


def test_a_state_whose_post_copy_failed_is_not_indexed(rig, arm):
    states = rig(config(recurrent(drafts=2), max_drafts=2))
    states.run(new_request("a", 3, [1, 2, 3, 4]))
    pending = states.scheduler.submit(Step({"a": 3}, drafts={"a": 2}, publish=[entry(1, 4)]))
    frame = states.worker.next_frame(TIMEOUT)
    arm("before move")
    frame.done([3])
    assert ending(pending).safe_tokens == {}
    states.run(Step(publish=[entry(1, 4)]))
    assert states.scheduler.index() == []


def test_no_answer_overtakes_one_that_failed(rig, arm):
    dense = rig(DENSE)
    pending = [dense.scheduler.submit(s) for s in (new_request("a", 3, [1]), Step({"a": 1}))]
    frames = [dense.worker.next_frame(TIMEOUT) for _ in pending]
    arm("before answer")
    for frame in frames:
        frame.done()
    assert ending(pending[0]) is ending(pending[1])


def test_an_epoch_ends_even_if_its_safe_tokens_cannot_be_found(rig, arm):
    dense = rig(DENSE)
    dense.run(new_request("a", 3, [1]))
    arm("before recovery")
    assert dense.scheduler.end_epoch("a test").safe_tokens == {}


@pytest.mark.parametrize("stage", ["frame", "launch", "wait"])
def test_a_failed_dummy_frame_tells_its_worker_why_and_spoils_no_later_one(rig, client, arm, stage):
    dense = rig(DENSE)
    dense.run(new_request("a", 3, [1]))
    with client.worker(dense.name) as standby:
        arm(f"before {stage}")
        with pytest.raises(KvkeeperError, match="injected"):
            standby.dummy_frame(2, 4)
    with client.worker(dense.name) as standby:
        assert standby.dummy_frame(2, 4)["attn"].slot_mapping.tolist() == [-1] * 4
    assert dense.run(Step({"a": 1})).number == 2


# Threads that cannot start


def test_a_dismissed_workers_lease_is_awaited_without_a_thread(rig, client, arm):
    dense = rig(DENSE)
    dense.scheduler.submit(new_request("a", 3, [1]))
    dense.worker.next_frame(TIMEOUT)
    arm("thread from leases")
    dense.scheduler.end_epoch("a test")
    with client.worker(dense.name) as successor:
        dense.scheduler.submit(new_request("b", 2, [1]))
        eventually(lambda: "a failed worker to release" in status(dense).waiting_for)
        dense.worker.close()
        assert successor.next_frame(TIMEOUT).num_tokens == 2


def test_a_long_answer_that_finds_no_thread_comes_on_a_new_stream(rig, arm, faults):
    dense, attachment = rig(DENSE), bytes(1 << 20)
    pending = dense.scheduler.submit(new_request("a", 3, [1]))
    arm("thread from peers")
    dense.worker.next_frame(TIMEOUT).done(attachment=attachment)
    eventually(lambda: not any(faults.iterdir()))
    assert pending.result(TIMEOUT).attachment == attachment
    assert dense.run(Step({"a": 1})).number == 2


def test_a_long_frame_that_finds_no_thread_fails_its_worker(rig, arm):
    dense = rig(DENSE)
    arm("thread from peers")
    ending(dense.scheduler.submit(new_request("a", 3, [1], attachment=bytes(1 << 20))))
    with pytest.raises(Unavailable):
        dense.worker.next_frame(TIMEOUT)


def test_a_stream_that_finds_no_thread_is_opened_again(rig, arm):
    arm("thread from services")
    assert rig(DENSE, local=False).run(new_request("a", 3, [1])).number == 1


# Workers whose processes are watched, as on a GPU


@pytest.fixture
def watched(client):
    name = f"watched-{uuid.uuid4().hex}"
    client.create_cache(name, DENSE)
    yield name
    client.delete_cache(name)


def test_a_worker_that_cannot_be_watched_is_refused_and_may_try_again(client, watched, arm):
    arm("thread from cuda_lease")
    with pytest.raises(ResourceExhausted, match="cannot take a worker now"):
        client.worker(watched)
    with client.worker(watched) as worker, client.scheduler(watched) as scheduler:
        scheduler.submit(new_request("a", 3, [1]))
        assert worker.next_frame(TIMEOUT).num_tokens == 3


def test_a_successor_waits_for_the_end_of_a_process_that_has_closed_all(client, watched):
    with (
        Subprocess(WorkerRole, client.address, watched) as dying,
        client.worker(watched) as successor,
        client.scheduler(watched) as scheduler,
    ):
        pending = scheduler.submit(new_request("a", 3, [1]))
        dying.take()
        dying.close_files()
        ending(pending)
        scheduler.submit(new_request("b", 2, [1]))
        with pytest.raises(TimeoutError):
            successor.next_frame(0.1)
        os.kill(dying.process.pid, signal.SIGKILL)
        assert successor.next_frame(TIMEOUT).num_tokens == 2


@pytest.mark.parametrize("answer", ["a file", "another process", "words"])
def test_a_worker_that_sends_anything_but_its_pidfd_gets_no_memory(client, watched, answer):
    attached = client._endpoint.caches.AttachWorker(AttachWorkerRequest(cache=watched))
    pid = os.getppid() if answer == "another process" else os.getpid()
    fd = os.open(__file__, os.O_RDONLY) if answer == "a file" else os.pidfd_open(pid)
    with contextlib.closing(client._endpoint.connect_local(attached.socket)) as channel:
        channel.send(Hello(ticket=attached.ticket).SerializeToString())
        assert Welcome.FromString(channel.receive()).wants_pidfd
        channel.send_with_fds(b"words" if answer == "words" else b"", [fd])
        os.close(fd)
        message, fds = channel.receive_with_fds(2)
    assert "its own pidfd" in Welcome.FromString(message).refused.message
    assert (fds, client.get_cache(watched).status.workers) == ([], 0)
