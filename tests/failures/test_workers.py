"""What survives when a worker dies, hangs or reports nonsense."""

import contextlib
import os
import random
import signal
import time
import uuid
from functools import partial
from pathlib import Path

import pytest

from kvkeeper.client import Client, EpochEnded, Step
from kvkeeper.client.batcher import Batcher, drive
from kvkeeper.demo.server_process import ServerProcess
from kvkeeper.v1.errors import Aborted
from tests.failures.support import DENSE, ending, entry
from tests.support import toy_engine
from tests.support.harness import Rig, both_ways, config, eventually, new_request, recurrent, status
from tests.support.subprocesses import Subprocess, WorkerRole, serve_toy, start, stop
from tests.support.toy_configs import CROWDED
from tests.support.wire import TIMEOUT


@contextlib.contextmanager
def doomed_worker(rig):
    """Runs the rig's frames in another process, with the rig's own worker as its standby."""
    rig.worker.close()
    eventually(lambda: status(rig).workers == 0)
    with Subprocess(WorkerRole, rig.client.address, rig.name) as child:
        rig.worker = rig.client.worker(rig.name)
        yield child


def no_frame_comes(worker):
    with pytest.raises(TimeoutError):
        worker.next_frame(0.1)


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
        dense.scheduler.watch(TIMEOUT)
    assert ended.value.safe_tokens == {"a": 3}
    assert dense.run(new_request("a", 1, [1], computed=3)).number == 2


def test_a_standby_that_dies_or_a_worker_that_leaves_between_steps_ends_nothing(rig, client):
    dense = rig(DENSE)
    dense.run(new_request("a", 3, [1]))
    with Subprocess(WorkerRole, client.address, dense.name):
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
        worker.bind("")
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
        assert dense.worker.next_frame(TIMEOUT).number == 2
        assert not dense.worker.kv["attn"][:, 1].any()


def test_a_child_forked_in_c_holds_the_blocks_while_it_has_the_mapping(rig):
    dense = rig(DENSE)
    with contextlib.ExitStack() as stack:
        with doomed_worker(dense) as worker:
            stack.callback(os.kill, worker.fork(True), signal.SIGKILL)
            pending = dense.scheduler.submit(new_request("a", 3, [1]))
        ending(pending)
        dense.scheduler.submit(new_request("b", 3, [1]))
        eventually(lambda: "a failed worker to release" in status(dense).waiting_for)
        no_frame_comes(dense.worker)
    assert dense.worker.next_frame(TIMEOUT).positions.tolist() == [0, 1, 2]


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
    frame = states.worker.next_frame(TIMEOUT)
    before = states.worker.arena.random_(256).clone()
    frame.done(accepted)
    assert complaint in str(ending(pending))
    assert states.worker.arena.equal(before)
    with pytest.raises(ValueError, match=complaint):
        states.worker.next_frame(TIMEOUT)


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
        with Subprocess(WorkerRole, client.address, name) as worker:
            pending = scheduler.submit(new_request("a", 3, [1]))
            worker.take()
            inode = str(worker.inode())
        ending(pending)
        assert inode in inodes_held()
        client.delete_cache(name)
        eventually(lambda: inode not in inodes_held())


def test_a_worker_without_a_deadline_may_take_its_time():
    with (
        ServerProcess("--worker-timeout", "0.05") as server,
        Client(server.address) as client,
        Rig(client, DENSE, deadline=False) as untimed,
        Rig(client, DENSE) as timed,
        untimed.step(new_request("a", 3, [1])),
    ):
        # This step began later, and has passed the deadline.
        assert "took more than" in str(ending(timed.scheduler.submit(new_request("a", 3, [1]))))
    assert untimed.result.number == 1
