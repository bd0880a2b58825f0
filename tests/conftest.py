import contextlib

import pytest

from kvkeeper.client import Client
from kvkeeper.demo.server_process import ServerProcess
from tests.support.harness import Rig


@pytest.fixture(scope="session")
def server():
    """One real server for every test that leaves it running."""
    with ServerProcess() as process:
        yield process


@pytest.fixture(scope="session")
def client(server):
    with Client(server.address) as connected:
        yield connected


@pytest.fixture
def rig(client):
    """Makes a Rig from a config. Its cache is deleted after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Rig(client, *args, **options))
