"""A pytest plugin with a second server, which runs the Triton kernels."""

import pytest

from kvkeeper.client import Client
from tests.replay.stage import start_server


@pytest.fixture(scope="session")
def triton_client():
    """Without a GPU the kernels are interpreted, with their programs in shuffled order."""
    with start_server("triton") as server, Client(server.address) as client:
        yield client
