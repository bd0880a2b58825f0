"""What survives when a scheduler dies or its link breaks."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from kvkeeper.client import Client, LiveRequest, Step
from kvkeeper.v1.errors import Aborted, FailedPrecondition
from kvkeeper.v1.step_pb2 import StreamStepsRequest
from tests.failures.support import DENSE, ending, entry
from tests.support.harness import both_ways, eventually, new_request, status
from tests.support.subprocesses import SchedulerRole, Subprocess
from tests.support.wire import FIRST, TIMEOUT, Proxy, Wire


@both_ways
def test_a_killed_schedulers_successor_finds_its_requests_and_its_last_work(rig, client, local):
    dense = rig(DENSE)
    with Subprocess(SchedulerRole, client.address, dense.name, local) as dead:
        dead.submit({"tokens": {"a": 16}, "admit": {"a": 0}, "blocks": {"a": [[1, 2]]}})
        dead.submit({"tokens": {"a": 3}, "drafts": {"a": 2}, "publish": [entry(1, 16)]})
        dead.submit({"release": ["a"]})  # Waits behind the drafts, unchecked.
        eventually(lambda: status(dense).queued_steps == 3)
    with ThreadPoolExecutor() as threads:
        opening = threads.submit(client.scheduler, dense.name, local=local)
        eventually(lambda: status(dense).queued_steps == 2)
        assert not opening.done()
        for accepted in (None, [2]):
            dense.worker.next_frame(TIMEOUT).done(accepted)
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


@both_ways
@pytest.mark.parametrize(("lost", "run_before"), [("steps", 0), ("answers", 2), (None, 1)])
def test_after_a_cut_every_step_applies_once(proxied, lost, run_before):
    positions = []

    def serve(count):
        for _ in range(count):
            frame = proxied.worker.next_frame(TIMEOUT)
            positions.extend(frame.positions.tolist())
            frame.done(attachment=b"%d" % positions[-1])

    proxied.proxy.loses = lost
    pending = [proxied.scheduler.submit(Step({"a": 1})) for _ in range(3)]
    serve(run_before)
    proxied.proxy.cut()
    pending.append(proxied.scheduler.submit(Step({"a": 1})))
    with ThreadPoolExecutor() as threads:
        threads.submit(serve, 4 - run_before)
        assert [each.result(TIMEOUT).attachment for each in pending] == [b"3", b"4", b"5", b"6"]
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
        behind.result(TIMEOUT)
    assert proxied.run(Step({"a": 1})).number == 2


@both_ways
def test_a_failure_during_a_cut_is_heard_after_the_answers_before_it(proxied):
    proxied.proxy.loses = "answers"
    done, failed = (proxied.scheduler.submit(Step({"a": 1})) for _ in range(2))
    proxied.worker.next_frame(TIMEOUT).done()
    proxied.worker.next_frame(TIMEOUT)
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
        frame, _ = dense.worker.next_frame(TIMEOUT), dense.worker.next_frame(TIMEOUT)
        wire.join()
        frame.done()
        dense.worker.close()
        assert [wire.hear(), wire.hear()] == [("done", 1), ("epoch_ended", None)]
        assert wire.last.epoch_ended.safe_tokens == {"a": 3}


@both_ways
def test_a_join_that_a_broken_link_delivers_late_does_not_end_the_session(rig, client, local):
    dense = rig(DENSE, local=local)
    dense.scheduler.run(Step())
    late = StreamStepsRequest(join=dense.scheduler._protocol.join)
    (answer,) = client._endpoint.steps.StreamSteps(iter([late]))
    assert answer.HasField("joined")
    assert dense.scheduler.run(Step(), TIMEOUT).number == 2


@both_ways
def test_a_scheduler_whose_client_is_closed_says_so_when_it_must_reconnect(rig, server, local):
    dense = rig(DENSE)
    with Proxy(server.folder) as proxy, Client(str(proxy.folder)) as client:
        scheduler = client.scheduler(dense.name, local=local)
        scheduler.run(Step())
    with pytest.raises(FailedPrecondition, match="client has been closed"):
        scheduler.run(Step(), TIMEOUT)
