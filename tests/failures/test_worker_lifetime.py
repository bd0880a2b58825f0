"""A worker that is dropped, half built, forked, or slow to hear of its dismissal."""

import contextlib
import gc
import os
import signal
import time

import pytest

from kvkeeper.client import Client, Step
from kvkeeper.demo.server_process import ServerProcess
from kvkeeper.server.session import deadline
from kvkeeper.v1.errors import Aborted, NotFound
from tests.failures.support import DENSE, ending
from tests.support.harness import Rig, eventually, new_request, status
from tests.support.subprocesses import Subprocess, WorkerRole, stop
from tests.support.wire import TIMEOUT


@pytest.fixture
def vacant(rig):
    """A rig without a worker, in which request "a" is live. No cycle is collected meanwhile."""
    made = rig(DENSE)
    made.run(new_request("a", 3, [1]))
    made.worker.close()
    gc.disable()
    yield made
    gc.enable()


def test_a_dropped_worker_leaves_as_a_closed_one_does(vacant, client):
    client.worker(vacant.name).dummy_frame(1, 1)
    eventually(lambda: status(vacant).workers == 0)
    vacant.worker = client.worker(vacant.name)
    assert vacant.run(Step({"a": 1})).number == 2


@pytest.mark.parametrize("reports", ["before the drop", "after it"])
def test_a_frame_that_outlives_its_worker_does_not_keep_it_attached(vacant, client, reports):
    worker, pending = client.worker(vacant.name), vacant.scheduler.submit(Step({"a": 1}))
    frame = worker.next_frame(TIMEOUT)
    if reports == "after it":
        worker = None
    frame.done()
    del worker
    assert pending.result().number == 2
    eventually(lambda: status(vacant).workers == 0)
    vacant.worker = client.worker(vacant.name)
    assert vacant.run(Step({"a": 1})).number == 3


def test_a_dropped_workers_last_tensor_keeps_its_successor_waiting(vacant, client):
    keys = client.worker(vacant.name).kv["attn"][0]
    eventually(lambda: status(vacant).workers == 0)
    vacant.worker = client.worker(vacant.name)
    vacant.scheduler.submit(Step({"a": 1}))
    eventually(lambda: "a failed worker to release" in status(vacant).waiting_for)
    del keys
    assert vacant.worker.next_frame(TIMEOUT).number == 2


@pytest.mark.parametrize(
    "failing", ["torch.zeros_like", "kvkeeper.client.worker.mapping.Mapping._tensor"]
)
def test_a_half_built_worker_lets_go_while_its_error_lives(vacant, client, monkeypatch, failing):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(failing, fail)
    with pytest.raises(MemoryError) as raised:
        client.worker(vacant.name, cuda_graphs=True)
    monkeypatch.undo()
    vacant.worker = client.worker(vacant.name)
    assert vacant.run(Step({"a": 1})).number == 2
    assert raised.value.__traceback__


@pytest.mark.parametrize("error", [Aborted, NotFound])
def test_a_dismissal_gets_past_frames_that_the_socket_could_not_take(client, error):
    dense = Rig(client, DENSE)
    with dense.scheduler, dense.worker:
        dense.scheduler.submit(new_request("a", 3, [1]))
        frame = dense.worker.next_frame(TIMEOUT)
        for _ in range(2):
            dense.scheduler.submit(Step({"a": 1}, attachment=bytes(1 << 20)))
        eventually(lambda: status(dense).queued_steps == 3)
        if error is Aborted:
            dense.scheduler.end_epoch("a test")
        client.delete_cache(dense.name)
        with pytest.raises(error):
            frame.done()


def test_a_paused_server_does_not_blame_its_worker():
    with (
        ServerProcess("--worker-timeout", "0.5") as server,
        Client(server.address) as client,
        Rig(client, DENSE) as dense,
    ):
        pending = dense.scheduler.submit(new_request("a", 3, [1]))
        frame = dense.worker.next_frame(TIMEOUT)
        stop(server.process.pid)
        time.sleep(0.7)
        server.process.send_signal(signal.SIGCONT)
        status(dense)  # The deadline's thread has had its turn.
        frame.done()
        assert pending.result(TIMEOUT).number == 1


@pytest.mark.parametrize(
    ("times", "passed_at"),
    [(range(1, 14), 12), ([1, *range(100, 112)], 109), ([*range(1, 10), 100, 101], 101)],
)
def test_a_deadline_counts_little_of_a_pause_and_never_passes_in_one(monkeypatch, times, passed_at):
    monkeypatch.setattr(deadline, "perf_counter", iter(times).__next__)
    limit = deadline.Deadline()
    assert next(now for now in times if limit.has_passed(0, 10)) == passed_at


def test_a_forked_child_is_refused_and_leaves_its_parent_at_work(vacant, client):
    with Subprocess(WorkerRole, client.address, vacant.name) as parent:
        vacant.worker = standby = client.worker(vacant.name)
        pending = vacant.scheduler.submit(Step({"a": 1}))
        parent.take()
        parent.fill(1, 5)
        assert parent.misbehave_in_a_child() == 0
        assert (standby.kv["attn"][:, 1] == 5).all()
        parent.done()
        assert pending.result(TIMEOUT).number == 2

        vacant.scheduler.submit(Step({"a": 1}))
        parent.take()
        vacant.scheduler.end_epoch("a test")
        vacant.scheduler.submit(new_request("b", 1, [1]))
        eventually(lambda: "a failed worker to release" in status(vacant).waiting_for)


def test_a_forked_child_hides_neither_its_parents_death_nor_its_free_lease(vacant, client):
    with contextlib.ExitStack() as stack:
        with Subprocess(WorkerRole, client.address, vacant.name) as parent:
            stack.callback(os.kill, parent.fork(), signal.SIGKILL)
            pending = vacant.scheduler.submit(Step({"a": 1}))
        ending(pending)
        vacant.worker = client.worker(vacant.name)
        vacant.run(new_request("a", 1, [1], computed=3))
