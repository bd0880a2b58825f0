"""Who holds a GPU cache's lease, and for how long. These tests need no GPU."""

import os
import subprocess
from contextlib import closing, suppress

import pytest

from kvkeeper.client.worker.mapping import Mapping
from kvkeeper.config.resolve import resolve
from kvkeeper.ipc import lease
from kvkeeper.ipc.cuda_lease import share_until_exit
from kvkeeper.ipc.host_memory import HostRegion
from kvkeeper.kernels.backends import frame_layout
from kvkeeper.v1.errors import FailedPrecondition
from kvkeeper.v1.local_pb2 import Welcome
from tests.support.harness import attention, config, eventually


@pytest.fixture
def region():
    with closing(HostRegion.create(4096)) as created:
        yield created


@pytest.fixture
def watched(region):
    """A live process that has closed its lease, and a descriptor of it that a test may close."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        fd, pidfd = lease.grant(region, 0), os.pidfd_open(process.pid)
        share_until_exit(fd, region, 0, pidfd)
        os.close(pidfd)
        with open(fd, "rb") as held:
            yield process, held


def copies_of(memory):
    count = 0
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            count += os.path.samestat(os.fstat(int(name)), memory)
    return count


def is_closed(fd):
    return not os.path.exists(f"/proc/self/fd/{fd}")


def test_a_lease_is_held_until_the_process_has_ended(region, watched):
    process, held = watched
    held.close()
    assert not lease.is_free(region, 0)
    process.kill()
    eventually(lambda: lease.is_free(region, 0))


def test_a_surrender_frees_the_lease_and_the_descriptor(region, watched):
    fd = watched[1].fileno()
    before = copies_of(os.fstat(fd))
    lease.surrender(fd, 0)
    assert lease.is_free(region, 0)
    eventually(lambda: copies_of(os.fstat(fd)) == before - 1)


def test_a_deleted_cache_is_not_kept_for_a_live_worker(region, watched):
    region.close()
    memory = os.fstat(watched[1].fileno())
    eventually(lambda: copies_of(memory) == 1)


def test_a_worker_that_cannot_see_the_gpu_gives_its_lease_back(region):
    cache = resolve(config(attention()))
    layout, servers = frame_layout(cache), lease.grant(region, 0)
    welcome = Welcome(device="GPU-absent", host_bytes=4096, frame_layout=layout.digest)
    fds = [os.dup(servers), *(os.dup(region.fd) for _ in range(3))]
    with pytest.raises(FailedPrecondition, match="cannot see"):
        Mapping(cache, layout, welcome, fds)
    assert lease.is_free(region, 0)
    assert all(map(is_closed, fds))
    os.close(servers)
