"""Who holds a GPU cache's lease, and for how long. These tests need no GPU."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from kvkeeper.client.mapping import Mapping
from kvkeeper.config.resolve import resolve
from kvkeeper.ipc import lease
from kvkeeper.ipc.cuda_lease import close_after_exit
from kvkeeper.ipc.host_memory import HostRegion
from kvkeeper.kernels.backends import frame_layout
from kvkeeper.v1.errors import FailedPrecondition
from kvkeeper.v1.local_pb2 import Welcome
from tests.harness import attention, config, eventually

CONNECT = "import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1]); sys.stdin.read()"


@pytest.fixture
def region():
    with closing(HostRegion.create(4096)) as created:
        yield created


@pytest.fixture
def watched(region, tmp_path, caplog):
    """A live process that has closed its lease and its socket, and the server's descriptor."""
    with ExitStack() as stack:
        listener, path = stack.enter_context(socket.socket(socket.AF_UNIX)), str(tmp_path / "s")
        listener.bind(path)
        listener.listen()
        command = sys.executable, "-c", CONNECT, path
        process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
        fd = lease.grant(region, 0)
        close_after_exit(fd, region, 0, stack.enter_context(listener.accept()[0]))
        if "Linux 6.5" in caplog.text:
            pytest.skip("needs Linux 6.5")
        yield process, fd


def is_closed(fd):
    return not os.path.exists(f"/proc/self/fd/{fd}")


def test_a_lease_is_held_until_the_process_has_ended(region, watched):
    process, _ = watched
    assert not lease.is_free(region, 0)
    process.kill()
    eventually(lambda: lease.is_free(region, 0))


def test_a_surrender_frees_the_lease_and_the_descriptor(region, watched):
    _, fd = watched
    lease.surrender(fd, 0)
    assert lease.is_free(region, 0)
    eventually(lambda: is_closed(fd))


def test_a_deleted_cache_is_not_kept_for_a_live_worker(region, watched):
    region.close()
    eventually(lambda: is_closed(watched[1]))


def test_a_worker_that_cannot_see_the_gpu_gives_its_lease_back(region):
    cache = resolve(config(attention()))
    layout, servers = frame_layout(cache), lease.grant(region, 0)
    welcome = Welcome(device="GPU-absent", host_bytes=4096, frame_layout=layout.digest)
    fds = [os.dup(servers), os.dup(region.fd)]
    with pytest.raises(FailedPrecondition, match="cannot see"):
        Mapping(cache, layout, welcome, fds)
    assert lease.is_free(region, 0)
    assert all(map(is_closed, fds))
    os.close(servers)
