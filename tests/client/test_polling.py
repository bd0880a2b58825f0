"""When a waiting worker polls, and when it sleeps."""

import math

import pytest

from kvkeeper.ipc import channel
from kvkeeper.v1.errors import DeadlineExceeded, InvalidArgument
from tests.support.harness import attention, config, new_request


@pytest.fixture
def polls_while_waiting(monkeypatch):
    def wait(worker, seconds):
        turns = []
        monkeypatch.setattr(channel, "_yield_core", lambda: turns.append(None))
        with pytest.raises(DeadlineExceeded):
            worker.next_frame(seconds)
        return bool(turns)

    return wait


def test_a_worker_polls_only_for_a_while_after_a_frame(rig, polls_while_waiting):
    cache = rig(config(attention()), poll=0.5)
    assert not polls_while_waiting(cache.worker, 0.01)
    cache.run(new_request("a", 3, [1]))
    found = [polls_while_waiting(cache.worker, seconds) for seconds in (0.25, 0.3, 0.01)]
    assert found == [True, True, False]


def test_polling_can_be_turned_off(rig, polls_while_waiting):
    cache = rig(config(attention()), poll=0)
    cache.run(new_request("a", 3, [1]))
    assert not polls_while_waiting(cache.worker, 0.01)


def test_a_polling_worker_hears_that_its_cache_is_gone(client):
    client.create_cache("polled", config(attention()))
    with client.scheduler("polled") as scheduler, client.worker("polled", poll=3600) as worker:
        scheduler.submit(new_request("a", 3, [1]))
        worker.next_frame().done()
        client.delete_cache("polled")
        assert list(worker) == []


@pytest.mark.parametrize("seconds", [-1, math.inf, math.nan])
def test_a_meaningless_time_is_refused(client, seconds):
    with pytest.raises(InvalidArgument, match="poll must be"):
        client.worker("any", poll=seconds)
