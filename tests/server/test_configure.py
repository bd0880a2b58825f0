"""An engine that returns with other session settings keeps every cached block."""

import pytest
import torch

from kvkeeper.client import Client, Step
from kvkeeper.v1.cache_pb2 import AttachWorkerRequest
from kvkeeper.v1.errors import (
    AlreadyExists,
    FailedPrecondition,
    InvalidArgument,
    PermissionDenied,
    ResourceExhausted,
)
from tests.failures.support import entry
from tests.support.harness import Rig, attention, config, eventually, new_request, recurrent, status
from tests.support.subprocesses import Subprocess, WorkerRole
from tests.support.wire import TIMEOUT

pytest_plugins = ["tests.support.local_server"]

FIRST = config(attention())


def come_back(rig, new_config):
    """Does what a restarted engine does."""
    rig.scheduler.close()
    rig.worker.close()
    cache = rig.client.configure_cache(rig.name, new_config)
    rig.scheduler, rig.worker = rig.client.scheduler(rig.name), rig.client.worker(rig.name)
    return cache


@pytest.mark.parametrize(
    "other",
    [
        config(attention(), max_requests=100),
        config(attention(), max_batch_tokens=20),
        config(attention(), max_model_len=100_000),
        config(attention(), max_drafts=3),
        config(attention(), graph_sizes=[8, 64]),
        config(attention(), micro_batching={"parts": 2, "decode_threshold": 9}),
        config(attention(backend="flashinfer")),
    ],
)
def test_blocks_and_their_entries_stay(rig, other):
    dense = rig(FIRST)
    with dense.step(new_request("a", 16, [5], publish=[entry(5, 16)])):
        values = dense.worker.kv["attn"][:, 5].normal_().clone()
    before = status(dense).header
    cache = come_back(dense, other)
    assert cache.config == dense.client.create_cache(dense.name, other).config
    assert cache.status.header.incarnation == before.incarnation
    assert cache.status.header.epoch == before.epoch + 1
    assert (dense.scheduler.index(), dense.scheduler.requests()) == ([entry(5, 16)], [])
    with dense.step(new_request("b", 1, [5, 6], computed=16)) as frame:
        assert frame["attn"].slot_mapping[0] == 6 * 16
        assert torch.equal(dense.worker.kv["attn"][:, 5], values)


def test_a_cached_state_is_the_start_of_a_hit_under_another_back_end(rig):
    states = rig(config(recurrent()))
    with states.step(new_request("a", 4, [3], publish=[entry(3, 4)])):
        values = states.worker.states["mixer"][1][3].normal_().clone()
    come_back(states, config(recurrent(backend="mamba2"), max_requests=2))
    with states.step(new_request("b", 1, [3, 4], computed=4)):
        assert torch.equal(states.worker.states["mixer"][1][4], values)


def test_the_new_limits_hold_and_a_write_still_removes_an_old_entry(rig):
    dense = rig(FIRST)
    for _ in range(5):  # The old session's serials run ahead of the new one's count of steps.
        dense.run(new_request("a", 16, [5], publish=[entry(5, 16)]))
    come_back(dense, config(attention(), max_batch_tokens=8))
    with pytest.raises(InvalidArgument, match="max_batch_tokens 8"):
        dense.run(new_request("b", 9, [5]))
    assert dense.scheduler.index() == [entry(5, 16)]
    dense.run(new_request("b", 8, [5]))
    assert dense.scheduler.index() == []


def test_bytes_from_before_a_drop_are_never_indexed_by_a_later_session(rig):
    dense = rig(FIRST)
    dense.run(new_request("a", 16, [5]))
    dense.client.drop_index(dense.name)
    come_back(dense, config(attention(), max_requests=3))
    dense.run(new_request("b", 16, [5, 6], computed=16, publish=[entry(5, 16), entry(6, 32)]))
    assert dense.scheduler.index() == []


def test_another_model_still_starts_cold(rig):
    dense = rig(FIRST)
    dense.worker.bind_model("A")
    dense.run(new_request("a", 16, [5], publish=[entry(5, 16)]))
    for requests, model, expected in (3, "A", [entry(5, 16)]), (4, "B", []):
        come_back(dense, config(attention(), max_requests=requests))
        dense.worker.bind_model(model)
        assert dense.scheduler.index() == expected


def test_a_running_engine_is_cut_off_and_nothing_runs_until_its_worker_cannot_write(rig, client):
    dense = rig(FIRST)
    dense.worker.close()
    with Subprocess(WorkerRole, client.address, dense.name) as old_worker:
        failed = dense.scheduler.submit(new_request("a", 16, [5], publish=[entry(5, 16)]))
        old_worker.take()
        client.configure_cache(dense.name, config(attention(), max_requests=3))
        with pytest.raises(FailedPrecondition, match="another engine has configured"):
            failed.result(TIMEOUT)
        dense.scheduler, dense.worker = client.scheduler(dense.name), client.worker(dense.name)
        pending = dense.scheduler.submit(new_request("b", 1, [6], publish=[entry(5, 16)]))
        eventually(lambda: "a failed worker" in status(dense).waiting_for)
    dense.worker.next_frame(TIMEOUT).done()
    pending.result(TIMEOUT)
    assert dense.scheduler.index() == []


def test_equal_settings_disturb_nobody(rig):
    dense = rig(FIRST)
    dense.run(new_request("a", 3, [5]))
    assert dense.client.configure_cache(dense.name, FIRST).status.live_requests == 1
    assert dense.run(Step({"a": 1})).number == 2


@pytest.mark.parametrize(
    ("other", "error", "words"),
    [
        (config(attention(), num_blocks=65), AlreadyExists, "num_blocks.*ask for its 64 blocks"),
        (config(attention(), model_fingerprint="new"), AlreadyExists, "another model_fingerprint:"),
        (config(attention(window=32), max_requests=1), AlreadyExists, "another groups:"),
        (config(attention(backend="none")), InvalidArgument, "backend 'none'"),
    ],
)
def test_what_cannot_be_replaced_is_refused_and_the_engine_goes_on(rig, other, error, words):
    dense = rig(FIRST)
    dense.run(new_request("a", 3, [5]))
    with pytest.raises(error, match=words):
        dense.client.configure_cache(dense.name, other)
    assert dense.run(Step({"a": 1})).number == 2


def test_create_cache_still_refuses_other_settings_and_names_the_way_out(rig):
    dense = rig(FIRST)
    with pytest.raises(AlreadyExists, match="another max_requests: configure it"):
        dense.client.create_cache(dense.name, config(attention(), max_requests=3))


def test_a_ticket_for_the_old_settings_is_refused(serve):
    server = serve()
    with Client(server.address) as client:
        client.configure_cache("c", FIRST)
        ticket = client._endpoint.caches.AttachWorker(AttachWorkerRequest(cache="c")).ticket
        client.configure_cache("c", config(attention(), max_requests=3))
        with pytest.raises(PermissionDenied):
            server.tickets.redeem(ticket)


def test_only_what_the_frames_grow_by_counts_against_max_memory(serve):
    large, small = (config(attention(), max_model_len=length) for length in (1 << 20, 1 << 19))
    with Client(serve(max_memory=16 << 20).address) as client, Rig(client, large) as dense:
        used = status(dense).memory_bytes
        assert used > 12 << 20
        assert come_back(dense, small).status.memory_bytes < used
        assert come_back(dense, large).status.memory_bytes == used
        with pytest.raises(ResourceExhausted, match="--max-memory"):
            client.configure_cache(dense.name, config(attention(), max_model_len=1 << 21))
        assert dense.run(new_request("a", 3, [5])).number == 1
