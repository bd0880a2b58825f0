"""Connections to a TCP port that say nothing, or too little, cannot use up the server."""

import contextlib
import functools
import gzip
import http.client
import os
import socket
import sys
from urllib.parse import urlsplit

import pytest
from prometheus_client import CollectorRegistry

from kvkeeper.client import Client
from kvkeeper.demo.server_process import ServerProcess
from kvkeeper.ipc.hosts import split_address
from kvkeeper.server.observability import metrics_server
from kvkeeper.v1.errors import Unavailable
from tests.support.harness import Rig, attention, config, eventually, new_request

pytest_plugins = ["tests.support.local_server"]

DESCRIPTORS = 200
LIMITED_SERVER = f"""
import resource, runpy
resource.setrlimit(resource.RLIMIT_NOFILE, ({DESCRIPTORS}, {DESCRIPTORS}))
runpy.run_module("kvkeeper.cli")
"""


def metrics_address(server):
    return split_address(urlsplit(server.metrics_url).netloc)


def scrape(server, **headers):
    with contextlib.closing(http.client.HTTPConnection(*metrics_address(server), timeout=10)) as to:
        to.request("GET", "/metrics", headers=headers)
        answer = to.getresponse()
        return answer.status, answer.read()


def is_healthy(address):
    with Client(address) as client, contextlib.suppress(Unavailable):
        client.check_health()
        return True


def test_idle_connections_to_every_port_leave_room_for_an_engine_and_a_scrape():
    flags = "--device", "cpu", "--listen", "127.0.0.1:0", "--health-listen", "127.0.0.1:0"
    command, token = [sys.executable, "-c", LIMITED_SERVER, "serve"], {"KVKEEPER_TOKEN": "0" * 16}
    with (
        ServerProcess(*flags, command=command, env=token) as server,
        contextlib.ExitStack() as idle,
    ):
        tasks = f"/proc/{server.process.pid}/task"
        threads = len(os.listdir(tasks))
        ports = map(split_address, (server.address, server.health_address))
        for address in *ports, metrics_address(server):
            for _ in range(DESCRIPTORS):
                idle.enter_context(socket.create_connection(address, 10))
        assert b"kvkeeper_caches 0" in scrape(server)[1]
        assert len(os.listdir(tasks)) < threads + 20
        with Client(server.folder) as client, Rig(client, config(attention())) as rig:
            assert rig.run(new_request("a", 1, [1])).number == 1
        idle.close()
        for address in server.address, server.health_address:
            eventually(functools.partial(is_healthy, address))


@pytest.fixture
def scraped(serve):
    return serve(metrics_listen="127.0.0.1:0")


def keep_sending(server, data):
    with socket.create_connection(metrics_address(server), 10) as connection:
        connection.sendall(b"GET /metrics HTTP/1.1\r\nX: ")
        connection.settimeout(0.01)
        for _ in range(1000):
            connection.sendall(data)
            with contextlib.suppress(TimeoutError):
                assert connection.recv(1) == b""


def test_a_request_that_is_too_slow_or_too_long_is_cut_off(scraped, monkeypatch):
    for seconds, data in (0.1, b"x"), (60, b"x" * 1024):
        monkeypatch.setattr(metrics_server, "CONNECTION_SECONDS", seconds)
        with pytest.raises(ConnectionError):
            keep_sending(scraped, data)
    assert scrape(scraped)[0] == 200


def test_scrapes_go_on_after_nonsense_and_after_a_failure(scraped, monkeypatch):
    with socket.create_connection(metrics_address(scraped), 10) as connection:
        connection.sendall(b"GET / what HTTP/1.0\n\n")
        assert connection.recv(12) == b"HTTP/1.0 400"
    with monkeypatch.context() as patch:
        patch.setattr(CollectorRegistry, "collect", None)
        assert scrape(scraped)[0] == 500
    assert b"kvkeeper_info" in gzip.decompress(scrape(scraped, **{"Accept-Encoding": "gzip"})[1])
