"""Who launches the Triton kernels: the server, or a worker that has asked to."""

import signal

import pytest

from benchmarks.gpu.inline import InlineServer
from kvkeeper.client import Client, EpochEnded
from kvkeeper.client.worker.worker import LAUNCHERS
from kvkeeper.config.resolve import resolve
from kvkeeper.ipc.signals import LAUNCH, READY, SIGNAL
from kvkeeper.server.session import dispatch
from kvkeeper.v1.errors import InvalidArgument
from tests.replay.stage import start_server
from tests.support.harness import Rig, attention, config, eventually, new_request, status

DENSE = config(attention(), max_requests=2, max_batch_tokens=32, max_model_len=32, num_blocks=8)
FIRST = new_request("a", 4, [1])
WITH_A_COPY = new_request("b", 1, [2], computed=4, copies=[(1, 2)])


@pytest.fixture(scope="module")
def server():
    with start_server("triton") as process:
        yield process


@pytest.fixture(scope="module")
def client(server):
    with Client(server.address) as connected:
        yield connected


def test_a_worker_with_fixed_frames_goes_on_to_a_step_with_moves_without_the_server(server, rig):
    cache = rig(DENSE, launcher="worker", cuda_graphs=True)
    keys, pending = cache.worker.kv["attn"], cache.scheduler.submit(FIRST)
    frame = cache.worker.next_frame(60)
    following = cache.scheduler.submit(WITH_A_COPY)
    eventually(lambda: status(cache).queued_steps == 2)
    server.process.send_signal(signal.SIGSTOP)
    try:
        keys[:, 1] = 7  # The copy must see what the first step writes.
        frame.done()
        frame = cache.worker.next_frame(60)
        assert frame["attn"].slot_mapping.tolist() == [36]
        assert keys[:, 2].unique().tolist() == [7]
        frame.done()
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert [pending.result().number, following.result().number] == [1, 2]


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_no_move_starts_while_the_worker_holds_the_frame_before(rig, launcher):
    cache = rig(DENSE, launcher=launcher)
    keys = cache.worker.kv["attn"]
    cache.scheduler.submit(FIRST)
    pending, frame = cache.scheduler.submit(WITH_A_COPY), cache.worker.next_frame(60)
    eventually(lambda: status(cache).queued_steps == 2)
    with pytest.raises(TimeoutError):
        cache.worker.next_frame(0.05)
    keys[:, 1] = 7
    frame.done()
    frame = cache.worker.next_frame(60)
    assert keys[:, 2].unique().tolist() == [7]
    frame.done()
    pending.result()


@pytest.mark.parametrize("successor", LAUNCHERS)
def test_launches_that_a_worker_never_ran_leave_no_trace_in_later_frames(client, rig, successor):
    cache, short = rig(DENSE, launcher="worker"), new_request("b", 1, [2], padded_tokens=4)
    cache.run(FIRST)
    pending = cache.scheduler.submit(short)
    eventually(lambda: status(cache).queued_steps == 1)
    cache.worker.close()
    with pytest.raises(EpochEnded):
        pending.result()
    cache.worker = client.worker(cache.name, launcher=successor)
    with cache.step(short) as frame:
        assert frame["attn"].slot_mapping.tolist() == [32, -1, -1, -1]


def test_launches_that_waited_for_a_worker_in_vain_leave_no_trace_either(client, rig):
    cache, short = rig(DENSE), new_request("b", 1, [2], padded_tokens=4)
    cache.run(FIRST)
    cache.worker.close()
    cache.scheduler.submit(short)
    eventually(lambda: status(cache).queued_steps == 1)
    cache.scheduler.end_epoch("no worker has come")
    cache.worker = client.worker(cache.name)
    with cache.step(short) as frame:
        assert frame["attn"].slot_mapping.tolist() == [32, -1, -1, -1]


def test_the_standby_has_its_own_way(client, rig):
    cache = rig(DENSE, launcher="worker")
    standby = client.worker(cache.name, launcher="server")
    cache.run(FIRST)
    cache.worker.kv["attn"][:, 1] = 7
    cache.worker.close()
    cache.worker = standby
    with cache.step(WITH_A_COPY) as frame:
        assert frame.positions.tolist() == [4]
        assert standby.kv["attn"][:, 2].unique().tolist() == [7]


@pytest.mark.parametrize(("most", "kind"), [(1 << 20, LAUNCH), (64, READY)])
def test_the_server_runs_launches_that_are_too_long_to_hand_over(monkeypatch, most, kind):
    monkeypatch.setattr(dispatch, "_MOST_HANDED_OVER", most)
    signals = []
    server = InlineServer(resolve(DENSE), "cpu", on_frame=signals.append)
    server.launch_in_the_worker()
    signals.clear()
    server.run(FIRST)
    assert [SIGNAL.unpack_from(message)[0] for message in signals] == [kind]
    assert (server.first_frame()["slot_mapping"][4].tolist() == [16, 17, 18, 19]) == (kind == READY)
    server.close()


def test_the_variable_chooses_and_an_unknown_way_is_refused(client, monkeypatch):
    monkeypatch.setenv("KVKEEPER_LAUNCHER", "both")
    with pytest.raises(InvalidArgument, match="launcher must be 'server' or 'worker', not 'both'"):
        client.worker("any")


def test_a_server_with_numbas_kernels_launches_them_itself():
    with (
        start_server("auto", "cpu") as numba,
        Client(numba.address) as client,
        Rig(client, DENSE, launcher="worker") as cache,
        cache.step(FIRST) as frame,
    ):
        assert frame["attn"].slot_mapping.tolist() == [16, 17, 18, 19]
