"""Creating or deleting a cache holds up only what needs its name or its memory."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from kvkeeper.client import Client
from kvkeeper.server.store.block_store import BlockStore
from kvkeeper.v1.errors import ResourceExhausted
from tests.support.harness import Rig, attention, config, new_request

pytest_plugins = ["tests.support.local_server"]

SMALL, LARGE = config(attention()), config(attention(), num_blocks=40_000)
ROOM_FOR_ONE_LARGE = 32 << 20


@pytest.fixture
def client(serve):
    with Client(serve(max_memory=ROOM_FOR_ONE_LARGE).address, timeout=10) as connected:
        yield connected


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as pool:
        yield pool


@pytest.fixture
def stall(monkeypatch, threads):
    """Starts a call, and holds it in a method of BlockStore until `stall.end` is set."""

    def start(method, *call):
        def held(*arguments):
            setattr(BlockStore, method, real)
            reached.set()
            start.end.wait(20)
            real(*arguments)

        real, reached = getattr(BlockStore, method), threading.Event()
        monkeypatch.setattr(BlockStore, method, held)
        stalled = threads.submit(*call)
        assert reached.wait(10)
        return stalled

    start.end = threading.Event()
    yield start
    start.end.set()


def assert_others_go_on(client):
    with Rig(client, SMALL) as rig:
        assert client.create_cache(rig.name, SMALL).status.workers == 1
        assert rig.run(new_request("a", 1, [1])).number == 1
    client.check_health()


def test_a_slow_creation_happens_once_and_its_memory_is_not_given_twice(client, threads, stall):
    first = stall("__init__", client.create_cache, "large", LARGE)
    again, rival = (threads.submit(client.create_cache, name, LARGE) for name in ("large", "rival"))
    assert_others_go_on(client)
    assert not wait([again, rival], 0.05).done
    stall.end.set()
    assert first.result().status.header == again.result().status.header
    with pytest.raises(ResourceExhausted, match="--max-memory"):
        rival.result()


def test_a_creation_waits_for_the_memory_of_a_slow_deletion(client, threads, stall):
    client.create_cache("large", LARGE)
    deleting = stall("close", client.delete_cache, "large")
    successor = threads.submit(client.create_cache, "successor", LARGE)
    assert_others_go_on(client)
    assert not successor.done()
    stall.end.set()
    deleting.result()
    assert successor.result().name == "successor"


def test_a_creation_that_runs_out_of_memory_frees_its_name_and_its_share(client, monkeypatch):
    def fail(*_):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr("kvkeeper.server.session.session.FrameBuilder", fail)
        with pytest.raises(ResourceExhausted, match="address space"):
            client.create_cache("large", LARGE)
    assert client.create_cache("large", LARGE).name == "large"
