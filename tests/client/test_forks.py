"""A forked child is refused at once, and nothing that it does reaches its parent's sessions."""

import asyncio
import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from kvkeeper.client import Client, Ranks, Step
from kvkeeper.client.transport import default_server
from kvkeeper.v1.errors import FailedPrecondition
from tests.support.harness import attention, config, eventually, status
from tests.support.wire import TIMEOUT


def fork(child):
    """The child leaves as a program does, through its `with` blocks and the finalizers."""
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
        return
    signal.alarm(TIMEOUT // 2)
    child()
    gc.collect()
    sys.exit()


def refuses(*calls):
    for call in calls:
        with pytest.raises(FailedPrecondition, match="forked"):
            call()


def use_everything(address, names, local):
    default_server.DEFAULT_ADDRESS = address  # So that a relay is in the way too.
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(Client())
        loop = asyncio.new_event_loop()
        scheduler, rank = (stack.enter_context(client.scheduler(n, local=local)) for n in names[:2])
        ranks = stack.enter_context(Ranks([rank]))
        aio = loop.run_until_complete(client.async_scheduler(names[2], local=local))
        stack.callback(aio.close)
        waiting = loop.run_until_complete(aio.submit(Step()))
        pending = [each.submit(Step()) for each in (scheduler, ranks)]
        links = [each._protocol.connection._link for each in (scheduler, rank, aio)]

        def child():
            refuses(client.list_caches, client.check_health, lambda: client.scheduler(names[0]))
            refuses(lambda: client.drop_index(names[0]), lambda: scheduler.watch(None))
            for each, step in zip((scheduler, ranks), pending, strict=True):
                refuses(step.result, step.done, each.index, each.requests)
                refuses(lambda s=each: s.submit(Step()), lambda s=each: s.end_epoch("no"))
            for call in waiting.result(), aio.run(Step()), aio.index(), aio.end_epoch("no"):
                refuses(lambda c=call: asyncio.run(c))
            if not local:
                refuses(lambda: Client(address))

        fork(child)
        assert [each.result(TIMEOUT).number for each in pending] == [1, 1]
        assert [each.run(Step(), TIMEOUT).number for each in (scheduler, ranks)] == [2, 2]
        assert loop.run_until_complete(aio.run(Step(), TIMEOUT)).number == 2
        assert links == [each._protocol.connection._link for each in (scheduler, rank, aio)]
        with Client() as other:
            assert other.get_cache(names[0]).status.header.epoch == 1
        client.check_health()


def connect_again(address, names):
    def child():
        with Client(address) as own:
            own.get_cache(names[0])

    with Client(address) as client, client.scheduler(names[0]) as scheduler:
        fork(child)
        opening = threading.Thread(target=client.scheduler, args=names[1:2], daemon=True)
        opening.start()  # It waits for the test's worker, which has a frame.
        eventually(lambda: not client.get_cache(names[1]).status.has_scheduler)
        fork(lambda: refuses(child))
        scheduler.run(Step())


def die_before_the_child(address, names):
    scheduler = Client(address).scheduler(names[0])
    scheduler.run(Step())
    if not os.fork():
        print(os.getpid(), flush=True)
        time.sleep(TIMEOUT)
    os._exit(0)


@pytest.fixture
def rigs(rig):
    return [rig(config(attention())) for _ in range(3)]


@pytest.fixture
def program(server, rigs):
    """The command that runs a function of this file as a program of its own."""

    def command(function, *more):
        arguments = server.address, [each.name for each in rigs], *more
        code = f"import {__name__} as tests; tests.{function.__name__}(*{arguments!r})"
        return sys.executable, "-c", code

    return command


@pytest.mark.parametrize("local", [True, False], ids=["local", "grpc"])
def test_the_child_is_refused_and_the_parent_goes_on(program, local):
    subprocess.run(program(use_everything, local), check=True, timeout=TIMEOUT)


def test_a_child_can_make_its_own_client_unless_a_call_was_in_flight(program, rigs):
    rigs[1].scheduler.submit(Step({"a": 1}, admit={"a": 0}, blocks={"a": [[1]]}))
    rigs[1].worker.next_frame(TIMEOUT)
    subprocess.run(program(connect_again), check=True, timeout=TIMEOUT)


def test_a_child_does_not_hide_its_parents_death(program, rigs):
    with subprocess.Popen(program(die_before_the_child), stdout=subprocess.PIPE) as parent:
        child = int(parent.stdout.readline())
    try:
        eventually(lambda: not status(rigs[0]).has_scheduler)
    finally:
        os.kill(child, signal.SIGKILL)
