"""Bad steps, configs and peers crash nothing and change nothing.

KVKEEPER_TEST_STEPS sets how many bad steps there are. There is one bad config for every five.
"""

import collections
import contextlib
import os
import random
import re
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvkeeper.client import CacheConfig, Client, EpochEnded, Step
from kvkeeper.demo.server_process import ServerProcess
from kvkeeper.ipc.addresses import LOCAL_SOCKET
from kvkeeper.ipc.channel import framed
from kvkeeper.ipc.signals import BIND, DONE, DUMMY, DUMMY_SHAPE, READY, SIGNAL
from kvkeeper.v1.cache_pb2 import ListRequestsRequest
from kvkeeper.v1.errors import InvalidArgument, KvkeeperError, ResourceExhausted
from kvkeeper.v1.local_pb2 import Hello
from kvkeeper.v1.step_pb2 import Join
from tests.support.harness import Rig, attention, config, eventually, new_request, recurrent, status
from tests.support.mutations import corrupt, mutate, plausible_step
from tests.support.subprocesses import Subprocess, WorkerRole, channel_of
from tests.support.toy_configs import CROWDED
from tests.support.wire import TIMEOUT, Wire

STEPS = int(os.environ.get("KVKEEPER_TEST_STEPS", "3000"))
pytestmark = pytest.mark.timeout(300 + STEPS // 50)

DENSE = config(attention())
MIXED = config(
    attention(["full"], 8, "flashinfer", kernel_block_size=4),
    attention(["window"], 4, window=6),
    attention(["flex"], 4, "flex"),
    recurrent(["mamba"], 4, "mamba2", drafts=2),
    recurrent(["delta"], 4, "gdn", drafts=2),
    num_blocks=80,
    max_requests=6,
    max_batch_tokens=32,
    max_model_len=96,
    max_drafts=2,
    micro_batching={"parts": 2, "decode_threshold": 4, "prefill_threshold": 4},
)


@pytest.fixture(scope="module")
def server():
    """Small, since a damaged config may well be a good one. It must survive without a traceback."""
    with tempfile.TemporaryFile() as log:
        with ServerProcess("--max-memory", str(32 << 20), log=log) as process:
            yield process
            assert process.process.poll() is None
        log.seek(0)
        assert b"Traceback" not in log.read()


@pytest.fixture(scope="module")
def client(server):
    with Client(server.address) as connected:
        yield connected


def state_of(rig):
    now = status(rig)
    return (
        (now.header.epoch, now.next_step, now.occupancy),
        rig.client.requests(rig.name),
        rig.client.index(rig.name),
        rig.worker.arena.numpy().tobytes(),
    )


def contents(frame):
    """What a model's layers would read."""
    found = [frame.positions, frame.query_start_loc, frame.seq_lens, frame.rows]
    for group, metadata in zip(MIXED.groups, frame.groups, strict=True):
        if group.HasField("attention"):
            found += metadata.slot_mapping, metadata.block_table
        else:
            found += metadata.state_indices, metadata.num_accepted_tokens
    return [tensor.tolist() for tensor in found]


def echo_frames(worker):
    """Answers each frame with its contents, until the cache is deleted."""
    for frame in worker:
        drafts = frame.num_drafts_host.tolist()[: frame.num_requests]
        frame.done([1 + count // 2 for count in drafts], repr(contents(frame)).encode())


def test_bad_steps_leave_a_cache_the_same_as_its_twin_that_never_saw_them(client):
    rng, reasons, number, live_rows = random.Random(0), collections.Counter(), 1, []
    with (
        ThreadPoolExecutor() as threads,
        Rig(client, MIXED) as abused,
        Rig(client, MIXED) as twin,
        Wire(client, abused.name) as wire,
        Wire(client, twin.name) as twin_wire,
    ):
        twin.worker.arena.copy_(abused.worker.arena.random_(256))
        for rig in (abused, twin):
            threads.submit(echo_frames, rig.worker)
        while reasons.total() < STEPS:
            step = plausible_step(rng, len(MIXED.groups), 7, live_rows)
            for _ in range(rng.choice([1, 1, 2, 3]) if rng.random() < 0.95 else 0):
                mutate(rng, step)
            encoded = step.SerializeToString()
            if rng.random() < 0.15:
                encoded = corrupt(rng, encoded)
            wire.send_encoded(encoded)
            kind, answered = wire.hear()
            if kind != "done":
                assert wire.last.HasField("refused"), wire.last
                assert kind != "KvkeeperError", wire.last
                reasons[re.sub(r"'.*'|-?\d+", "", wire.last.refused.message)] += 1
            elif answered == number:
                twin_wire.send_encoded(encoded)
                assert twin_wire.receive().done == wire.last.done
                number += 1
                listed = wire.endpoint.caches.ListRequests(ListRequestsRequest(cache=twin.name))
                live_rows = [request.row for request in listed.requests]
                if number % 50 == 0:
                    assert state_of(abused) == state_of(twin)
        assert state_of(abused) == state_of(twin)
    assert number > STEPS // 10
    assert len(reasons) > 60


def test_bad_configs_are_refused_with_a_reason_and_leave_nothing_behind(client):
    rng, reasons = random.Random(0), collections.Counter()
    resolved = list(CROWDED.values())
    before = client.list_caches()
    while reasons.total() < STEPS // 5:
        damaged = CacheConfig()
        damaged.CopyFrom(rng.choice([MIXED, DENSE, *rng.sample(resolved, 2)]))
        for _ in range(rng.randint(2, 5)):
            mutate(rng, rng.choice([damaged, *damaged.groups]))
        try:
            client.create_cache("damaged", damaged)
        except (InvalidArgument, ResourceExhausted) as error:
            reasons[re.sub(r"'.*'|-?\d+", "", str(error))] += 1
        else:
            client.delete_cache("damaged")
    assert client.list_caches() == before
    assert len(reasons) > 30


def test_garbage_on_the_local_socket_changes_nothing(rig, server):
    rng, dense = random.Random(0), rig(DENSE)
    dense.run(new_request("a", 3, [1]))
    before = state_of(dense)
    hellos = Hello(ticket=bytes(32)), Hello(join=Join(cache=dense.name, session=bytes(16))), Hello()
    for _ in range(STEPS // 10):
        hello, noise = rng.choice(hellos).SerializeToString(), rng.randbytes(rng.randint(0, 40))
        garbage = rng.choice([noise, framed(noise), framed(corrupt(rng, hello)), framed(hello)])
        with socket.socket(socket.AF_UNIX) as peer, contextlib.suppress(ConnectionError):
            peer.connect(str(server.folder / LOCAL_SOCKET))
            peer.settimeout(TIMEOUT)
            peer.sendall(garbage + noise)
            peer.shutdown(socket.SHUT_WR)
            while (reply := socket.recv_fds(peer, 4096, 2))[0]:
                assert reply[1] == []
    assert state_of(dense) == before
    assert dense.run(Step({"a": 1})).number == 2


NONSENSE = {
    "empty": b"",
    "short": b"\4\0\0",
    "unknown kind": SIGNAL.pack(99, 0, 0),
    "the server's kind": SIGNAL.pack(READY, 0, 2),
    "another step": SIGNAL.pack(DONE, 0, 3),
    "missing counts": SIGNAL.pack(DONE, 2**32 - 1, 2),
    "half a dummy": SIGNAL.pack(DUMMY, 0, 0) + b"\1",
    "a huge dummy": SIGNAL.pack(DUMMY, 0, 0) + DUMMY_SHAPE.pack(*[2**32 - 1] * 3),
    "a long digest": SIGNAL.pack(BIND, 0, 0) + bytes(257),
    "an empty dummy": SIGNAL.pack(DUMMY, 0, 0) + DUMMY_SHAPE.pack(0, 0, 0),
}


@pytest.mark.parametrize("nonsense", NONSENSE.values(), ids=NONSENSE)
def test_nonsense_dismisses_a_worker_and_fails_a_step_only_if_it_had_one(rig, client, nonsense):
    dense = rig(DENSE)
    dense.run(new_request("a", 3, [1]))
    pending = dense.scheduler.submit(Step({"a": 1}))
    dense.worker.next_frame(TIMEOUT)
    before = state_of(dense)
    with client.worker(dense.name) as standby:
        channel_of(standby).send(nonsense)
        with pytest.raises(KvkeeperError, match=r"means nothing|no frame|a dummy frame's|digest"):
            standby.next_frame(TIMEOUT)
    assert state_of(dense) == before

    channel_of(dense.worker).send(nonsense)
    with pytest.raises(EpochEnded) as ended:
        pending.result(TIMEOUT)
    assert ended.value.safe_tokens == {"a": 3}


def test_a_standby_cannot_report_the_workers_step(rig, client):
    dense = rig(DENSE)
    with dense.step(new_request("a", 3, [1])), client.worker(dense.name) as standby:
        channel_of(standby).send(SIGNAL.pack(DONE, 0, 1) + b"forged")
        with pytest.raises(KvkeeperError, match="no frame"):
            standby.next_frame(TIMEOUT)
    assert dense.result.attachment == b""


@pytest.mark.parametrize("exit_by", ["kill", "leave"])
def test_a_worker_that_scribbles_harms_only_its_own_cache_and_only_while_it_lives(
    rig, client, exit_by
):
    def steps():
        blocks = [list(range(1 + 12 * group, 13 + 12 * group)) for group in range(5)]
        yield new_request("a", 5, *blocks)
        for tokens in (1, 7, 1, 1, 9, 1, 1, 1):
            yield Step({"a": tokens}, zero=[70], copies=[(1, 71)])

    def whole(frame):
        return contents(frame.padded(MIXED.max_requests, MIXED.max_batch_tokens))

    def frames_of(rig):
        found = [whole(rig.worker.dummy_frame(2, 4, 8))]
        for step in steps():
            with rig.step(step) as frame:
                found.append(whole(frame))
        return found

    victim, neighbour = rig(MIXED), rig(MIXED)
    expected = frames_of(neighbour)
    untouched = neighbour.worker.arena.fill_(7).clone()
    victim.worker.close()
    eventually(lambda: status(victim).workers == 0)
    with Subprocess(WorkerRole, client.address, victim.name) as vandal:
        victim.worker = client.worker(victim.name)
        victim.worker.dummy_frame(2, 4, 8)
        assert not vandal.can_shrink_the_memory()
        vandal.start_scribbling()
        for step in [*steps()] * 3:
            pending = victim.scheduler.submit(step)
            vandal.serve()
            pending.result(TIMEOUT)
        vandal.stop_scribbling()
        assert client.requests(victim.name) == client.requests(neighbour.name)
        getattr(vandal, exit_by)()
    eventually(lambda: status(victim).workers == 1)
    if exit_by == "kill":
        victim.scheduler.end_epoch("the worker is dead")

    assert frames_of(victim) == expected
    assert torch.equal(neighbour.worker.arena, untouched)
