"""What a caller has heard holds for its next call, however slow the server's threads are."""

import sys
import time

import pytest

from kvkeeper.client import Client, Step
from kvkeeper.client.transport import links
from kvkeeper.ipc.channel import Channel
from kvkeeper.server.peers import SocketPeer
from kvkeeper.server.server import Server
from kvkeeper.server.session.worker_calls import WorkerCalls
from kvkeeper.server.settings import Settings
from kvkeeper.v1.errors import InvalidArgument
from tests.support.harness import Rig, attention, config, new_request, status
from tests.support.wire import TIMEOUT


def dawdling(method):
    def slow(*arguments):
        time.sleep(0.05)
        method(*arguments)
        time.sleep(0.05)

    return slow


@pytest.fixture
def slow(tmp_path_factory, monkeypatch):
    for owner, name in (SocketPeer, "send"), (Channel, "send_with_fds"), (WorkerCalls, "detach"):
        monkeypatch.setattr(owner, name, dawdling(getattr(owner, name)))
    settings = Settings(listen="", metrics_listen="", socket_dir=tmp_path_factory.mktemp("s"))
    with Server(settings) as server:
        server.start()
        with Client(server.address) as client, Rig(client, config(attention())) as rig:
            yield rig


def test_a_status_is_never_older_than_an_answer(slow):
    assert status(slow).workers == 1
    with pytest.raises(InvalidArgument, match="too few blocks"):
        slow.run(new_request("a", 20, [1]))
    assert status(slow).next_step == 1


def test_a_step_sent_after_a_worker_has_closed_goes_to_the_next_one(slow):
    slow.run(new_request("a", 3, [1]))
    time.sleep(0.1)  # The server is at rest again.
    slow.worker.close()
    pending = slow.scheduler.submit(Step({"a": 1}))
    with slow.client.worker(slow.name) as successor:
        successor.next_frame(TIMEOUT).done()
        assert pending.result(TIMEOUT).number == 2


def test_a_step_is_with_grpc_before_its_scheduler_computes_on(rig, monkeypatch):
    monkeypatch.setattr(links, "_FLUSH_SECONDS", TIMEOUT)
    scheduler, interval = rig(config(attention()), local=False).scheduler, sys.getswitchinterval()
    scheduler.run(Step())
    sys.setswitchinterval(TIMEOUT)  # No other thread runs unless this one waits.
    try:
        scheduler.submit(Step())
        assert scheduler._protocol.connection._link._outbox.empty()
    finally:
        sys.setswitchinterval(interval)
