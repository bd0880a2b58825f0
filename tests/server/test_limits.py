"""Input past a stated limit is refused by the limit's name, and costs nothing."""

import contextlib
import itertools
import os
import re
import resource
import socket
from pathlib import Path

import pytest

from kvkeeper.client import Client, EpochEnded, Step
from kvkeeper.config import limits
from kvkeeper.demo.server_process import ServerProcess
from kvkeeper.ipc.addresses import LOCAL_SOCKET
from kvkeeper.ipc.channel import LENGTH
from kvkeeper.v1.errors import ResourceExhausted
from tests.support.harness import (
    attention,
    both_ways,
    config,
    eventually,
    new_request,
    recurrent,
    status,
)
from tests.support.wire import FIRST, TIMEOUT, Wire

DENSE = config(attention())
MOST_MEMORY = 32 << 20


def refused_for(limit, error=ResourceExhausted):
    return pytest.raises(error, match=f"{limit} = {getattr(limits, limit)}")


def sizes_in(error):
    asked, free = re.search(r"asks for (\d+) bytes, and (\d+) bytes are free", str(error)).groups()
    return int(asked), int(free)


def names(count):
    return [f"layer{i}" for i in range(count)]


def with_states(count):
    group = recurrent()
    group.recurrent.states.extend([group.recurrent.states[1]] * (count - 2))
    return group


PAST = {
    "MAX_GROUPS": lambda n: config(*(attention([name]) for name in names(n))),
    "MAX_LAYERS": lambda n: config(attention(names(n))),
    "MAX_BLOCKS": lambda n: config(attention(), num_blocks=n),
    "MAX_REQUESTS": lambda n: config(attention(), max_requests=n),
    "MAX_BATCH_TOKENS": lambda n: config(attention(), max_batch_tokens=n),
    "MAX_MODEL_LEN": lambda n: config(attention(), max_model_len=n),
    "MAX_DRAFTS": lambda n: config(attention(), max_drafts=n),
    "MAX_MICRO_BATCHES": lambda n: config(attention(), micro_batching={"parts": n}),
    "MAX_GRAPH_SIZES": lambda n: config(attention(), graph_sizes=range(1, n + 1)),
    "MAX_CONTEXT_RANKS": lambda n: config(attention(), context_parallel={"decode_ranks": n}),
    "MAX_NAME_BYTES": lambda n: config(attention(["x" * n])),
    "MAX_STATES": lambda n: config(with_states(n)),
    "MAX_CONV_ROWS": lambda n: config(recurrent(drafts=n - 3)),
    "MAX_ARENA_BYTES": lambda _: config(attention(head_size=1 << 20), num_blocks=1 << 20),
}


@pytest.fixture(scope="module")
def small_server():
    with ServerProcess("--max-memory", str(MOST_MEMORY)) as process:
        yield process


@pytest.fixture
def small(small_server):
    with Client(small_server.address) as connected:
        yield connected
        for cache in connected.list_caches().caches:
            connected.delete_cache(cache.name)


@pytest.mark.parametrize("limit", PAST)
def test_a_config_past_a_limit_is_refused(small, limit):
    with refused_for(limit):
        small.create_cache("large", PAST[limit](getattr(limits, limit) + 1))
    assert not small.list_caches().caches


def test_a_frame_past_its_limit_is_refused_with_the_fields_to_lower(small):
    with pytest.raises(ResourceExhausted, match=f"MAX_FRAME_BYTES = {limits.MAX_FRAME_BYTES}"):
        small.create_cache("wide", config(attention(), max_requests=1 << 16, max_model_len=1 << 26))


def test_a_cache_larger_than_the_hosts_memory_is_refused_with_both_sizes(client):
    huge = config(attention(head_size=1 << 16), num_blocks=1 << 20)
    with pytest.raises(ResourceExhausted) as refusal:
        client.create_cache("huge", huge)
    asked, free = sizes_in(refusal.value)
    assert asked > 8 << 40 > free > 0


def test_caches_together_stay_within_max_memory(small):
    large = config(attention(), num_blocks=40_000)
    taken = small.create_cache("first", large).status.memory_bytes
    with pytest.raises(ResourceExhausted, match="--max-memory") as refusal:
        small.create_cache("second", large)
    assert sizes_in(refusal.value) == (taken, MOST_MEMORY - taken)
    small.delete_cache("first")
    assert small.create_cache("second", large).status.memory_bytes == taken


def test_a_cache_past_the_address_space_is_refused_for_that_and_leaves_nothing():
    def held():
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[0])
        return pages * resource.getpagesize(), len(os.listdir(f"/proc/{pid}/fd"))

    with ServerProcess("--device", "cpu") as server, Client(server.address) as client:
        client.create_cache("first", DENSE)
        pid, room, refusals = server.process.pid, 2 << 30, []
        mapped, descriptors = held()
        resource.prlimit(pid, resource.RLIMIT_AS, (mapped + room, mapped + room))
        assert client.list_caches().free_bytes < room
        # Each is a little smaller, so that some come close to fitting.
        for attempt in itertools.count():
            num_blocks = int(limits.MAX_BLOCKS * 0.9**attempt)
            large = config(attention(block_size=1, head_size=1), num_blocks=num_blocks)
            try:
                client.create_cache("large", large)
                break
            except ResourceExhausted as error:
                refusals.append(str(error))
        client.delete_cache("large")
        assert {bool(re.search("address space.*ulimit -v", each)) for each in refusals} == {True}
        eventually(lambda: held()[0] < mapped + (128 << 20))
        assert held()[1] == descriptors


def test_the_number_of_caches_and_their_names_are_bounded(small):
    with refused_for("MAX_NAME_BYTES"):
        small.create_cache("é" * 129, DENSE)
    for name in names(limits.MAX_CACHES):
        small.create_cache(name.ljust(limits.MAX_NAME_BYTES), DENSE)
    with refused_for("MAX_CACHES"):
        small.create_cache("one more", DENSE)


def test_a_third_worker_is_refused(rig, client):
    dense = rig(DENSE)
    with client.worker(dense.name), refused_for("MAX_WORKERS"):
        client.worker(dense.name)
    assert dense.run(new_request("a", 1, [1])).number == 1


@both_ways
def test_the_queue_of_steps_is_bounded(rig, client, local):
    dense, past = rig(DENSE), limits.MAX_STEPS_AHEAD + 1
    with Wire(client, dense.name, local) as wire:
        for number in range(1, past + 1):
            wire.send(number, **FIRST)
        assert wire.hear() == ("ResourceExhausted", past)
        assert "MAX_STEPS_AHEAD" in wire.last.refused.message
        dense.worker.next_frame(TIMEOUT).done()
        assert wire.hear() == ("done", 1)
        wire.send(past)
        eventually(lambda: status(dense).next_step == past + 1)


@both_ways
def test_a_step_past_a_limit_is_refused_and_the_next_one_runs(rig, local):
    dense = rig(DENSE, local=local)
    for limit in ("MAX_ATTACHMENT_BYTES", "MAX_MESSAGE_BYTES"):
        with refused_for(limit):
            dense.run(new_request("a", 1, [1], attachment=bytes(getattr(limits, limit) + 1)))
    with refused_for("MAX_NAME_BYTES"):
        dense.run(new_request("é" * 129, 1, [1]))
    with pytest.raises(ResourceExhausted, match="max_requests, 8"):
        dense.run(Step(admit=dict.fromkeys(names(9), 0)))
    largest = bytes(limits.MAX_ATTACHMENT_BYTES)
    with dense.step(new_request("é" * 128, 1, [1], attachment=largest)) as frame:
        assert (frame.number, frame.attachment) == (1, largest)


def test_a_message_past_the_limit_is_refused_from_its_length_alone(rig, client):
    with Wire(client, rig(DENSE).name) as wire:
        wire.channel.socket.sendall(LENGTH.pack(limits.MAX_MESSAGE_BYTES + 1))
        assert wire.hear() == ("ResourceExhausted", 0)
        assert "MAX_MESSAGE_BYTES" in wire.last.closed.message


@pytest.mark.parametrize("limit", ["MAX_ATTACHMENT_BYTES", "MAX_MESSAGE_BYTES"])
def test_a_worker_that_answers_past_a_limit_fails_its_step(rig, limit):
    dense = rig(DENSE)
    pending = dense.scheduler.submit(new_request("a", 1, [1]))
    frame = dense.worker.next_frame(TIMEOUT)
    with contextlib.suppress(ResourceExhausted):
        frame.done(attachment=bytes(getattr(limits, limit) + 1))
    with refused_for(limit):
        dense.worker.next_frame(TIMEOUT)
    with refused_for(limit, EpochEnded):
        pending.result()


def test_connections_past_the_limit_are_closed_and_the_rest_are_served(small, small_server):
    def greeted_peer():
        peer = stack.enter_context(socket.socket(socket.AF_UNIX))
        peer.connect(str(small_server.folder / LOCAL_SOCKET))
        return peer if peer.recv(64) else None

    small.create_cache("cache", DENSE)
    with small.scheduler("cache") as scheduler, contextlib.ExitStack() as stack:
        peers = []
        for peer in iter(greeted_peer, None):
            peer.send(LENGTH.pack(1000))
            peers.append(peer)
            assert len(peers) < limits.MAX_CONNECTIONS
            for each in peers if len(peers) % 16 == 0 else ():
                each.send(b"\0")  # A silent peer would be dropped.
        assert len(peers) == limits.MAX_CONNECTIONS - 1
        assert scheduler.run(Step()).number == 1
        peers[0].close()
        eventually(greeted_peer)
