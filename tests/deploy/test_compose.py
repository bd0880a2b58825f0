"""The compose files, and their commands as separate processes."""

import contextlib
import json
import os
import subprocess
import tempfile

import pytest

from kvkeeper.client import Client
from tests.deploy import dockerfile
from tests.deploy.programs import ROOT, run, running
from tests.support import namespaces
from tests.support.harness import eventually


def services(*overrides):
    files = [f"--file={name}" for name in ("docker-compose.yml", *overrides)]
    return json.loads(run("docker-compose", *files, "config", "--format=json", cwd=ROOT))[
        "services"
    ]


def test_ports_are_on_loopback_and_engines_share_only_the_socket_volume():
    found = services()
    ports = [port for service in found.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    for name in "server", "scheduler", "worker":
        assert [volume["source"] for volume in found[name]["volumes"]] == ["sockets"]
        assert not {"ipc", "pid", "privileged", "cap_add"} & found[name].keys()
    for name in "prometheus", "grafana":
        assert all(os.path.isdir(volume["source"]) for volume in found[name]["volumes"])


def test_the_gpu_override_gives_server_and_worker_the_same_gpu():
    found = services("docker-compose.gpu.yml")
    for name in "server", "worker":
        (gpu,) = found[name]["deploy"]["resources"]["reservations"]["devices"]
        assert (gpu["device_ids"], found[name]["build"]["target"]) == (["0"], "cuda")


def as_container(service, volume, command=None):
    """The service's command line, in namespaces of its own where they are allowed."""
    mount_point = service["volumes"][0]["target"]
    variables = dockerfile.VARIABLES | service.get("environment", {})
    command = command or dockerfile.ENTRYPOINT + service["command"]
    if not namespaces.are_allowed():
        variables = {name: value.replace(mount_point, volume) for name, value in variables.items()}
        variables["KVKEEPER_METRICS_LISTEN"] = "127.0.0.1:0"
    command = ["env", *map("=".join, variables.items()), *command]
    return (
        namespaces.contained(command, volume, mount_point) if namespaces.are_allowed() else command
    )


@pytest.fixture
def stack():
    with contextlib.ExitStack() as entered:
        yield entered


def test_the_services_generate_tokens_and_outlive_a_worker(stack):
    found, volume = services(), stack.enter_context(tempfile.TemporaryDirectory())

    def start(name, **options):
        return stack.enter_context(running(*as_container(found[name], volume), **options))

    def is_healthy():
        command = as_container(found["server"], volume, dockerfile.HEALTHCHECK)
        return subprocess.run(command, capture_output=True).returncode == 0

    assert not is_healthy()
    assert b"ready" in start("server", stdout=subprocess.PIPE).stdout.readline()
    assert is_healthy()
    worker = start("worker")
    scheduler = start("scheduler", stdout=subprocess.PIPE, text=True)
    assert "tokens equal those" in scheduler.stdout.readline()

    client = stack.enter_context(Client(f"{volume}/sockets"))
    worker.kill()
    eventually(lambda: not client.get_cache("demo").status.workers)
    before = client.get_cache("demo").status
    start("worker")
    eventually(lambda: client.get_cache("demo").status.next_step > before.next_step + 200, 120)
    assert client.get_cache("demo").status.header.incarnation == before.header.incarnation
    assert scheduler.poll() is None
