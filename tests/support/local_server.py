"""A pytest plugin with a server in the test's own process, where its parts can be made to fail."""

import contextlib
import os
import tempfile
from pathlib import Path

import pytest

from kvkeeper.demo.server_process import private_port
from kvkeeper.server.server import Server
from kvkeeper.server.settings import Settings


@pytest.fixture
def home():
    """A folder with a short path, which anyone can enter."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.fixture
def serve(home):
    """Starts a server in this process."""

    def start(**settings):
        defaults = {"listen": private_port(), "metrics_listen": "", "socket_dir": home / "sockets"}
        server = stack.enter_context(Server(Settings(device="cpu", **defaults | settings)))
        server.start()
        return server

    with contextlib.ExitStack() as stack:
        yield start
