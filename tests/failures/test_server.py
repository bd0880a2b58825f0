"""What clients hear when the server or their cache is gone."""

import contextlib
import ctypes
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kvkeeper.client import Client, Step
from kvkeeper.demo.server_process import ServerProcess
from kvkeeper.v1.errors import FailedPrecondition, Unavailable
from tests.failures.support import DENSE
from tests.support.harness import both_ways, eventually, new_request, status
from tests.support.wire import TIMEOUT


def test_a_dead_server_is_reported_to_all_and_its_successor_is_a_new_incarnation():
    def end(server, how, message):
        """Returns the cache's incarnation."""
        with contextlib.ExitStack() as stack:
            client = stack.enter_context(Client(server.address))
            threads = stack.enter_context(ThreadPoolExecutor(8))
            waits, workers = [], []
            for name, local in (("local", True), ("grpc", False)):
                header = client.create_cache(name, DENSE).status.header
                scheduler = stack.enter_context(client.scheduler(name, local=local))
                busy, standby = (stack.enter_context(client.worker(name)) for _ in range(2))
                assert not busy.arena.any()
                busy.arena.fill_(7)
                pending = scheduler.submit(new_request("a", 3, [1]))
                workers.append((busy, busy.next_frame(TIMEOUT)))
                waits += [threads.submit(w, TIMEOUT) for w in (pending.result, standby.next_frame)]

            server.process.send_signal(how)
            server.process.wait()
            for each in waits:
                assert isinstance(each.exception(), Unavailable)
            assert message in str(waits[0].exception())
            for worker, frame in workers:
                assert frame.positions.tolist() == [0, 1, 2]
                assert (worker.arena.add_(1) == 8).all()
                with pytest.raises(Unavailable, match=message):
                    frame.done()
            return header.incarnation

    with ServerProcess() as first:
        incarnation = end(first, signal.SIGKILL, "the server is gone")
        assert list(first.folder.iterdir()), "the sockets are left behind"
        with ServerProcess(folder=first.folder) as second:
            assert end(second, signal.SIGTERM, "the server is stopping") != incarnation
            assert second.process.returncode == 0


@both_ways
def test_a_scheduler_that_reconnects_to_a_new_incarnation_is_told(proxied, client):
    proxied.proxy.cut()  # A blocking scheduler reconnects only when it next waits.
    eventually(lambda: not status(proxied).has_scheduler)
    client.delete_cache(proxied.name)
    client.create_cache(proxied.name, DENSE)
    with pytest.raises(FailedPrecondition, match="is a new one: its content is gone"):
        proxied.scheduler.run(Step({"a": 1}), TIMEOUT)
    assert status(proxied).next_step == 1


def test_sigterm_stops_the_server_whichever_thread_it_reaches():
    with ServerProcess() as server:
        pid = server.process.pid
        thread = max(map(int, os.listdir(f"/proc/{pid}/task")))
        eventually(lambda: ") S " in Path(f"/proc/{pid}/stat").read_text())
        assert ctypes.CDLL(None).tgkill(pid, thread, signal.SIGTERM) == 0
        assert server.process.wait(TIMEOUT) == 0
