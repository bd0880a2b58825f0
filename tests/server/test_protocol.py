"""The step protocol, over the local socket and over gRPC."""

import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from kvkeeper.client import IndexEntry, LiveRequest, Step
from kvkeeper.config.limits import MAX_STEPS_AHEAD
from kvkeeper.v1 import step_pb2, step_pb2_grpc
from kvkeeper.v1.errors import (
    Aborted,
    AlreadyExists,
    DeadlineExceeded,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
)
from tests.support.harness import attention, config, eventually, new_request, status
from tests.support.wire import FIRST, TIMEOUT, Wire

DENSE = config(attention(), max_drafts=2)
MIB = 1 << 20


@pytest.fixture(params=[True, False], ids=["local", "grpc"])
def local(request):
    return request.param


@pytest.fixture
def dense(rig, local):
    made = rig(DENSE, local=local)
    assert made.scheduler.is_local == local
    return made


@pytest.fixture
def wire(dense, client, local):
    with Wire(client, dense.name, local) as made:
        yield made


@pytest.fixture
def stub(client):
    with grpc.insecure_channel(client.address) as channel:
        yield step_pb2_grpc.StepServiceStub(channel)


def serve(worker, accepted=None, attachment=b""):
    frame = worker.next_frame(TIMEOUT)
    positions = frame.positions.tolist()
    frame.done(accepted, attachment)
    return positions


def test_steps_count_from_one_and_zero_means_the_next(wire):
    for number in (1, 0, 3, 5, 4):
        wire.send(number)
    heard = [wire.hear() for _ in range(5)]
    assert heard == [("done", 1), ("done", 2), ("done", 3), ("Aborted", 5), ("done", 4)]


def test_a_repeated_number_is_answered_and_not_redone(dense, wire):
    wire.send(1, **FIRST)
    serve(dense.worker, attachment=b"samples")
    answer = wire.receive()
    wire.send(1, **FIRST)
    assert wire.receive() == answer
    assert answer.done.attachment == b"samples"

    wire.send(2, rows=[0])
    wire.send(2, rows=[0])
    wire.send(3, rows=[0])
    assert [serve(dense.worker), serve(dense.worker)] == [[3], [4]]


def test_a_number_whose_answer_is_forgotten_is_refused(wire):
    for number in range(1, MAX_STEPS_AHEAD + 2):
        wire.send(number)
        assert wire.hear() == ("done", number)
    wire.send(2)
    wire.send(1)
    assert [wire.hear(), wire.hear()] == [("done", 2), ("FailedPrecondition", 1)]


def test_a_step_for_another_epoch_is_aborted(wire):
    wire.send(1, epoch=2)
    wire.send(1, epoch=1)
    assert [wire.hear(), wire.hear()] == [("Aborted", 1), ("done", 1)]


def test_a_refusal_keeps_its_number_and_aborts_the_steps_behind_it(dense, wire):
    wire.send(1, rows=[0])
    wire.send(2, **FIRST)
    wire.send(1)
    heard = [wire.hear() for _ in range(3)]
    assert heard == [("InvalidArgument", 1), ("Aborted", 2), ("done", 1)]
    assert dense.client.requests(dense.name) == []


def test_a_refusal_behind_drafts_comes_after_them_and_aborts_the_queue(dense, wire):
    wire.send(1, **FIRST, num_drafts=[2])
    wire.send(2, rows=[5])
    wire.send(3, rows=[0])
    eventually(lambda: status(dense).queued_steps == 3)
    serve(dense.worker, [2])
    assert [wire.hear() for _ in range(3)] == [("done", 1), ("InvalidArgument", 2), ("Aborted", 3)]
    wire.send(2, rows=[0])
    assert serve(dense.worker) == [2]


@pytest.mark.parametrize("drafts", [0, 2])
def test_the_client_takes_back_the_rows_of_refused_steps(dense, drafts):
    scheduler = dense.scheduler
    first = scheduler.submit(new_request("a", 3, [1], drafts={"a": drafts}))
    refused = scheduler.submit(new_request("b", 17, [2], release=["a"]))
    behind = scheduler.submit(new_request("c", 1, [3], release=["b"]))
    serve(dense.worker, [1 + drafts])
    assert behind.done(TIMEOUT)
    unaware = scheduler.submit(Step({"c": 1}))

    assert first.result().accepted == {"a": 1 + drafts}
    with pytest.raises(InvalidArgument, match=r"request 'b'.*too few blocks"):
        refused.result()
    for pending in (behind, unaware):
        with pytest.raises(Aborted, match="a step before this one was refused"):
            pending.result()
    assert list(scheduler.live) == ["a"]
    assert dense.run(Step({"a": 1, "c": 1}, {"c": 0}, {"c": [[3]]})).number == 2
    assert scheduler.requests() == [LiveRequest("a", 4, [[1]]), LiveRequest("c", 1, [[3]])]


def test_empty_steps_need_no_worker_and_keep_their_place(dense, wire):
    dense.worker.close()
    eventually(lambda: status(dense).workers == 0)
    wire.send(1)
    wire.send(2, **FIRST)
    wire.send(3, released_rows=[0])
    assert [wire.hear() for _ in range(3)] == [("done", 1), ("waiting", 2), ("waiting", 3)]
    assert wire.last.waiting.waiting_for == status(dense).waiting_for == "a worker to attach"

    with dense.client.worker(dense.name) as worker:
        assert serve(worker) == [0, 1, 2]
        assert [wire.hear(), wire.hear()] == [("done", 2), ("done", 3)]


def test_a_result_that_is_late_says_what_it_waits_for(dense):
    dense.worker.close()
    eventually(lambda: status(dense).workers == 0)
    pending = dense.scheduler.submit(new_request("a", 3, [1]))

    def says_why():
        with pytest.raises(DeadlineExceeded) as late:
            pending.result(0.01)
        return "waiting for a worker to attach" in str(late.value)

    eventually(says_why)
    with dense.client.worker(dense.name) as worker:
        serve(worker)
        assert pending.result().number == 1


def test_run_step_needs_no_session(rig, stub):
    made = rig(DENSE)
    made.scheduler.run(Step())

    def run(**fields):
        request = step_pb2.RunStepRequest(cache=made.name, step=step_pb2.Step(**fields))
        return stub.RunStep(request, timeout=TIMEOUT)

    def code_of(**fields):
        with pytest.raises(grpc.RpcError) as error:
            run(**fields)
        return error.value.code()

    assert code_of() == grpc.StatusCode.FAILED_PRECONDITION
    made.scheduler.close()
    made.worker.close()
    eventually(lambda: not status(made).has_scheduler and not status(made).workers)
    assert code_of(rows=[0]) == grpc.StatusCode.INVALID_ARGUMENT
    assert run(**FIRST).waiting.number == 2
    with made.client.worker(made.name) as worker, ThreadPoolExecutor() as threads:
        again = threads.submit(run, number=2, **FIRST)
        serve(worker, attachment=b"samples")
        assert again.result().done.attachment == b"samples"
    assert made.client.requests(made.name) == [LiveRequest("a", 3, [[1, 2]])]


def test_the_generated_stub_gets_its_answers_after_it_has_finished_sending(rig, stub):
    made, request = rig(DENSE), step_pb2.StreamStepsRequest
    opened = stub.OpenSession(step_pb2.OpenSessionRequest(cache=made.name))
    requests = [
        request(join=step_pb2.Join(cache=made.name, session=opened.session)),
        request(step=step_pb2.Step(**FIRST, attachment=b"tokens")),
        request(step=step_pb2.Step()),
    ]
    call = stub.StreamSteps(iter(requests), timeout=TIMEOUT)
    frame = made.worker.next_frame(TIMEOUT)
    frame.done(attachment=frame.attachment.upper())
    joined, first, second = call
    assert joined.HasField("joined")
    assert (first.done.attachment, second.done.number) == (b"TOKENS", 2)
    assert joined.header == first.header == opened.header


@pytest.mark.parametrize(
    ("first", "code"),
    [
        (lambda name: {"step": step_pb2.Step()}, InvalidArgument),
        (lambda name: {"join": step_pb2.Join(cache=name, session=b"guess")}, FailedPrecondition),
        (lambda name: {"join": step_pb2.Join(cache=name)}, FailedPrecondition),
        (lambda name: {"join": step_pb2.Join(cache="missing")}, NotFound),
    ],
)
def test_a_stream_must_join_the_session_first(rig, stub, first, code):
    made = rig(DENSE)
    request = step_pb2.StreamStepsRequest(**first(made.name))
    (response,) = stub.StreamSteps(iter([request]), timeout=TIMEOUT)
    assert response.closed.code == code.code.value[0]
    assert made.scheduler.run(Step()).number == 1


def test_creating_again_returns_the_cache_or_names_what_differs(rig, client):
    made = rig(DENSE)
    made.run(new_request("a", 3, [1]))
    for equal in (DENSE, made.scheduler.config):
        assert client.create_cache(made.name, equal).status == status(made)
    with pytest.raises(AlreadyExists, match="another max_drafts"):
        client.create_cache(made.name, config(attention()))
    assert status(made).live_requests == 1


def test_caches_share_nothing(rig, client):
    one, other = rig(DENSE), rig(DENSE)
    one.worker.arena.fill_(7)
    unfinished = one.scheduler.submit(new_request("a", 3, [1]))
    one.worker.next_frame(TIMEOUT)
    assert other.run(new_request("a", 5, [2])).number == 1
    assert not unfinished.done()
    assert not other.worker.arena.any()
    assert client.requests(one.name) == [LiveRequest("a", 3, [[1]])]
    assert {one.name, other.name} <= {cache.name for cache in client.list_caches().caches}


def test_a_cache_of_an_old_name_is_a_new_incarnation_of_zeros(client, local):
    name = uuid.uuid4().hex
    before = client.create_cache(name, DENSE).status.header.incarnation
    with client.worker(name) as worker, client.scheduler(name, local=local) as scheduler:
        scheduler.run(Step())
        worker.arena.fill_(7)
        client.delete_cache(name)
        assert list(worker) == []
        with pytest.raises(NotFound, match="has been deleted"):
            scheduler.run(Step())
        assert client.create_cache(name, DENSE).status.header.incarnation != before
        with client.worker(name) as successor:
            assert not successor.arena.any()
    client.delete_cache(name)


def test_one_thread_can_be_a_worker_and_a_scheduler_two_steps_ahead(dense):
    blocks = list(range(1, 17))
    pending = [dense.scheduler.submit(new_request("a", 1, blocks))]
    pending.append(dense.scheduler.submit(Step({"a": 1})))
    for position in range(60):
        # A step that zeroes must wait for the one before it, and the others need not.
        pending.append(dense.scheduler.submit(Step({"a": 1}, zero=[20] * (position % 3))))
        assert serve(dense.worker) == [position]
        assert pending.pop(0).result(TIMEOUT).number == position + 1


def test_peers_that_stop_reading_hold_up_nobody(dense):
    """Each attachment is more than a socket takes, and nobody reads until all are sent."""
    attachments = [bytes([i]) * MIB for i in range(MAX_STEPS_AHEAD)]
    pending = [
        dense.scheduler.submit(new_request("a", 1, [1], attachment=attachment))
        for attachment in attachments
    ]
    eventually(lambda: status(dense).queued_steps == MAX_STEPS_AHEAD)
    for _ in pending:
        frame = dense.worker.next_frame(TIMEOUT)
        frame.done(attachment=frame.attachment)
    eventually(lambda: status(dense).queued_steps == 0)
    assert [each.result().attachment for each in pending] == attachments


def test_a_scheduler_that_keeps_asking_and_never_reads_is_cut_off(rig, client):
    made = rig(DENSE)
    with Wire(client, made.name) as wire:
        wire.send(1, **FIRST)
        serve(made.worker, attachment=bytes(MIB // 4))

        def is_cut_off():
            try:
                for _ in range(50):
                    wire.send(1)
            except ConnectionError:
                return True
            return False

        eventually(is_cut_off)
        wire.join()
        wire.send(2)
        assert wire.hear() == ("done", 2)


def test_an_11_mb_step_and_its_index_make_the_round_trip(rig, local):
    count = 11_000_000 // 44
    tiny = attention(block_size=1, head_size=1)
    made = rig(config(tiny, num_blocks=count + 1), local=local)
    entries = [IndexEntry(0, block, 1, b"%32d" % block) for block in range(1, count + 1)]
    made.scheduler.run(Step(writes=range(1, count + 1), publish=entries))
    assert made.scheduler.index() == entries


def test_a_scheduler_needs_neither_torch_nor_numba(rig, client):
    script = """
import asyncio, sys
import kvkeeper.client.batcher
from kvkeeper.client import Client, Step

async def main():
    with Client(sys.argv[1]) as client:
        with client.scheduler(sys.argv[2]) as scheduler:
            scheduler.run(Step())
        async with await client.async_scheduler(sys.argv[2]) as scheduler:
            print((await scheduler.run(Step())).number, {"torch", "numba"} & set(sys.modules))

asyncio.run(main())
"""
    command = sys.executable, "-c", script, client.address, rig(DENSE).name
    assert subprocess.check_output(command, text=True) == "2 set()\n"


def test_a_fixed_frame_is_not_overwritten_before_it_is_done(rig):
    cache = rig(config(attention()), cuda_graphs=True)
    cache.scheduler.submit(new_request("a", 1, [1]))
    cache.scheduler.submit(Step({"a": 1}))
    first = cache.worker.next_frame(TIMEOUT)
    for overwrite in cache.worker.next_frame, lambda: cache.worker.dummy_frame(1, 1):
        with pytest.raises(FailedPrecondition, match="done"):
            overwrite()
    assert first["attn"].slot_mapping.tolist() == [16]
    first.done()
    assert cache.worker.next_frame(TIMEOUT)["attn"].slot_mapping.tolist() == [17]
