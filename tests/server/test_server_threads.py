"""A server rides out a shortage of threads, and does not claim health without those it needs."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvkeeper.client import Client, EpochEnded
from kvkeeper.server.api.local_socket import LocalListener
from kvkeeper.server.api.thread_pool import ThreadPool
from kvkeeper.server.observability.metrics_server import MetricsServer
from kvkeeper.server.server import Server
from kvkeeper.server.session.worker_calls import WorkerCalls
from kvkeeper.v1.errors import KvkeeperError, ResourceExhausted, Unavailable
from tests.support.harness import Rig, attention, config, eventually, new_request

pytest_plugins = ["tests.support.local_server"]

DENSE = config(attention())


@pytest.fixture
def unstartable(monkeypatch):
    """A set of names. Threads that have one of them fail to start, as under a limit."""
    names, start = set(), threading.Thread.start

    def start_or_fail(thread):
        if thread.name in names:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_or_fail)
    return names


def test_a_call_waits_until_a_thread_can_start(serve, unstartable, caplog):
    with Client(serve(worker_timeout=0.2).address) as client, ThreadPoolExecutor() as threads:
        unstartable |= {"pool", "progress"}
        creating = threads.submit(client.create_cache, "c", DENSE)
        eventually(lambda: "cannot start a thread" in caplog.text)
        unstartable.remove("pool")
        assert creating.result(10).name == "c"
        client.check_health()
    assert caplog.text.count("cannot start a thread") == 1


def test_workers_attach_after_a_shortage_and_during_one(serve, unstartable, caplog):
    with Client(serve(worker_timeout=0.2).address) as client, ThreadPoolExecutor(1) as threads:
        names = list("abcdef")  # More than there are idle threads.
        for name in names:
            client.create_cache(name, DENSE)
        unstartable.add("pool")
        attaching = [threads.submit(client.worker, name) for name in names]
        eventually(lambda: "cannot start a thread" in caplog.text)
        unstartable.clear()
        workers = [each.result(10) for each in attaching]
        assert [cache.status.workers for cache in client.list_caches().caches] == [1] * len(names)
        for worker in workers:
            worker.close()


def test_a_burst_of_jobs_leaves_few_threads_and_a_shutdown_none():
    pool, together = ThreadPool(), threading.Barrier(20)
    jobs = [pool.submit(lambda: (together.wait(10), threading.current_thread())) for _ in range(20)]
    threads = [job.result(10)[1] for job in jobs]
    eventually(lambda: sum(thread.is_alive() for thread in threads) == 4)
    pool.shutdown()
    eventually(lambda: not any(thread.is_alive() for thread in threads))


def test_one_caches_failing_deadline_leaves_the_others_theirs(serve, monkeypatch):
    def enforce_or_fail(calls, seconds):
        if calls._name == "broken":
            raise MemoryError
        enforce(calls, seconds)

    enforce = WorkerCalls.enforce_deadline
    monkeypatch.setattr(WorkerCalls, "enforce_deadline", enforce_or_fail)
    with Client(serve(worker_timeout=0.1).address) as client:
        client.create_cache("broken", DENSE)
        with Rig(client, DENSE) as rig, pytest.raises(EpochEnded, match="took more than"):
            rig.scheduler.submit(new_request("a", 1, [1])).result(10)
        client.check_health()


def test_a_start_without_threads_is_refused_by_its_cause(serve, unstartable):
    unstartable.add("deadlines")
    with pytest.raises(ResourceExhausted, match="limits on processes"):
        serve()


def assert_not_serving(server, caplog, thread):
    eventually(lambda: f"the {thread} thread has died" in caplog.text)
    with (
        Client(server.health_address) as probe,
        pytest.raises(Unavailable, match=r"server at .* is"),
    ):
        probe.check_health()


def die(*_):
    raise ValueError("a bug")


@pytest.mark.parametrize(
    ("owner", "method", "thread"),
    [
        (Server, "_watch", "deadlines"),
        (LocalListener, "run", "local-socket"),
        (MetricsServer, "_accept", "metrics"),
    ],
)
def test_health_ends_with_any_of_the_servers_loops(
    serve, monkeypatch, caplog, owner, method, thread
):
    monkeypatch.setattr(owner, method, die)
    server = serve(health_listen="127.0.0.1:0", metrics_listen="127.0.0.1:0")
    assert_not_serving(server, caplog, thread)
    assert "a bug" in caplog.text


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_health_ends_with_the_loop_of_another_grpc_server(monkeypatch, serve, caplog):
    monkeypatch.setattr("kvkeeper.server.server._STOP_SECONDS", 0.05)
    server = serve(listen="", health_listen="127.0.0.1:0")
    with monkeypatch.context() as patch, Client(server.address, timeout=0.3) as client:
        patch.setattr(ThreadPool, "submit", die)
        with pytest.raises(KvkeeperError):
            client.list_caches()
        eventually(lambda: "has died" in caplog.text)
    assert_not_serving(server, caplog, "grpc")


def test_a_threads_uncaught_error_is_one_record_of_the_log():
    script = """
import threading
from kvkeeper.server.observability.logs import set_up_logging
set_up_logging("info", "json")
threading.Thread(target=int, args=["one"]).start()
"""
    log = subprocess.check_output([sys.executable, "-c", script], stderr=subprocess.STDOUT)
    assert "ValueError" in json.loads(log)["message"]
