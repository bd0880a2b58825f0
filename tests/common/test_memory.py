"""Shared regions, leases and devices, with real processes."""

import fcntl
import mmap
import os
import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import torch

from kvkeeper.ipc import lease
from kvkeeper.ipc.cuda_memory import CudaRegion
from kvkeeper.ipc.free_memory import host_free_bytes
from kvkeeper.ipc.host_memory import HostRegion
from kvkeeper.server.devices import open_device
from kvkeeper.v1.errors import FailedPrecondition, InvalidArgument, ResourceExhausted

SIZE, MIB, GIB = 1 << 20, 1 << 20, 1 << 30
NO_SUCH_GPU = "GPU-00000000-0000-0000-0000-000000000000"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

# Like a worker, but it keeps no descriptor: its mapping alone must hold the lease.
MAP_AND_WRITE = f"""
import ctypes, mmap, os, sys
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
address = libc.mmap(None, {SIZE}, 3, mmap.MAP_SHARED, int(sys.argv[1]), ctypes.c_long(0))
os.close(int(sys.argv[1]))
ctypes.memset(address, 42, 1)
"""


@pytest.fixture
def region():
    with closing(HostRegion.create(SIZE)) as region:
        yield region


@contextmanager
def holder(fd, script, prefix=()):
    """A process that has taken over `fd`, has run `script`, and lives until its input closes."""
    script += "\nprint(flush=True); sys.stdin.read()"
    command = [*prefix, sys.executable, "-c", script, str(fd)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, pass_fds=[fd], **pipes) as process:
        os.close(fd)
        assert process.stdout.readline() == b"\n"
        yield process


def run_python(script, **environment):
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, text=True, env=os.environ | environment).strip()


def mappings_of(inode):
    with open("/proc/self/maps") as maps:
        return sum("memfd:kvkeeper" in line and line.split()[4] == str(inode) for line in maps)


def test_a_new_region_is_zeros_and_already_backed_by_memory(region):
    assert os.fstat(region.fd).st_blocks * 512 >= SIZE
    assert region.bytes.tobytes() == bytes(SIZE)
    assert not os.get_inheritable(region.fd)


def test_no_holder_can_resize_or_seal_a_region(region):
    for size in (0, 2 * SIZE):
        with pytest.raises(PermissionError):
            os.ftruncate(region.fd, size)
    with pytest.raises(PermissionError):
        fcntl.fcntl(region.fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE)


def test_a_python_without_names_for_memfds_shares_a_region_too():
    script = """
import fcntl, os, re
for module in fcntl, os:
    for name in filter(re.compile("SEAL|MFD|memfd").search, dir(module)):
        delattr(module, name)
from kvkeeper.ipc.host_memory import HostRegion
region = HostRegion.create(4096)
HostRegion.open(os.dup(region.fd), 4096).bytes[7] = 42
print(region.bytes[7])
"""
    assert run_python(script) == "42"


def test_a_punched_hole_reads_as_zeros_and_is_still_shared(region):
    region.bytes[:] = 1
    with mmap.mmap(region.fd, SIZE) as other:
        other.madvise(mmap.MADV_REMOVE)
        assert not region.bytes.any()
        region.bytes[-1] = 5
        assert other[-1] == 5


def test_a_view_outlives_close_and_the_memory_goes_with_it():
    region = HostRegion.create(SIZE)
    inode, view = os.fstat(region.fd).st_ino, region.bytes[8:16]
    region.close()
    region.close()
    view[:] = 3
    assert (view.sum(), mappings_of(inode)) == (24, 1)
    del view
    assert mappings_of(inode) == 0


def test_a_region_larger_than_free_memory_is_refused_with_both_sizes():
    with pytest.raises(
        ResourceExhausted, match=rf"asked for {1 << 50} bytes .* \d+ bytes are free"
    ):
        HostRegion.create(1 << 50)


def test_a_region_past_the_address_space_names_that_limit_and_leaves_no_descriptor():
    script = """
import os, resource
from kvkeeper.ipc.host_memory import HostRegion
limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (8 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
before = os.listdir("/proc/self/fd")
try:
    HostRegion.create(16 << 20)
except Exception as error:
    print(repr(error), os.listdir("/proc/self/fd") == before)
"""
    assert re.fullmatch(r"ResourceExhausted\(.*address space.*\) True", run_python(script))


def test_other_threads_run_while_a_region_gets_its_pages_and_loses_them():
    """One that runs Python meanwhile finds the region partly mapped."""

    def mapped():
        return int(Path("/proc/self/statm").read_text().split()[2]) * mmap.PAGESIZE

    def is_seen_half_done(work):
        done, seen = threads.submit(work), False
        while not done.done():
            seen |= size // 8 < mapped() - before < size * 7 // 8
        return seen

    size, before, regions = 128 * MIB, mapped(), []
    with ThreadPoolExecutor(1) as threads:
        filling = emptying = False
        for _ in range(50):  # A busy machine may not run this thread in time.
            filling |= is_seen_half_done(lambda: regions.append(HostRegion.create(size)))
            assert mapped() - before > size * 7 // 8
            view = regions[0].bytes[:1]
            view[0] = 7
            emptying |= is_seen_half_done(regions.pop().close)
            assert view[0] == 7
            if filling and emptying:
                break
    assert (filling, emptying) == (True, True)


def test_a_descriptor_that_could_fault_is_refused_and_closed(region):
    unsealed = os.memfd_create("unsealed")
    os.ftruncate(unsealed, SIZE)
    for fd, nbytes in [(unsealed, SIZE), (os.dup(region.fd), SIZE + 1)]:
        with pytest.raises(InvalidArgument, match="not a sealed region"):
            HostRegion.open(fd, nbytes)
        with pytest.raises(OSError, match="Bad file descriptor"):
            os.fstat(fd)


@pytest.mark.parametrize(
    "prefix",
    [(), ("unshare", "--user", "--pid", "--ipc", "--mount", "--kill-child")],
    ids=["plain", "other namespaces"],
)
def test_a_lease_lasts_until_its_holder_is_killed(region, prefix):
    if prefix and subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make namespaces")
    with holder(lease.grant(region, 1), MAP_AND_WRITE, prefix) as worker:
        waiter = threading.Thread(target=lease.wait_until_free, args=(region, 1), daemon=True)
        waiter.start()
        waiter.join(0.05)
        assert (region.bytes[0], lease.is_free(region, 1), waiter.is_alive()) == (42, False, True)
        worker.kill()
        waiter.join()
        assert lease.is_free(region, 1)


def test_a_forked_child_keeps_the_lease_of_its_killed_parent(region):
    fork = "if not os.fork(): sys.stdin.read(); os._exit(0)"
    with holder(lease.grant(region, 0), MAP_AND_WRITE + fork) as worker:
        worker.kill()
        worker.wait()
        assert not lease.is_free(region, 0)
        worker.stdin.close()
        lease.wait_until_free(region, 0)
        assert lease.is_free(region, 0)


def test_leases_are_independent_and_a_holder_can_surrender_its_own(region):
    running, standby = (HostRegion.open(lease.grant(region, n), SIZE) for n in range(2))
    with closing(running), closing(standby):
        with pytest.raises(FailedPrecondition, match="lease 0 is still held"):
            lease.grant(region, 0)
        lease.surrender(standby.fd, 0)
        assert not lease.is_free(region, 0)
        lease.surrender(running.fd, 0)
        lease.wait_until_free(region, 0)
        assert (lease.is_free(region, 0), lease.is_free(region, 1)) == (True, False)
        os.close(lease.grant(region, 0))


def test_a_server_without_privileges_grants_leases_and_leaks_no_descriptor():
    script = """
import os
from kvkeeper.ipc import lease
from kvkeeper.ipc.host_memory import HostRegion
if os.getuid() == 0:
    os.setuid(65534)
before = os.listdir("/proc/self/fd")
region = HostRegion.create(4096)
worker = HostRegion.open(lease.grant(region, 0), 4096)
print(lease.is_free(region, 0))
worker.close()
lease.wait_until_free(region, 0)
region.close()
print(os.listdir("/proc/self/fd") == before)
"""
    assert run_python(script).split() == ["False", "True"]


V1 = ("4:cpu,memory:/pod/app", "cgroup cgroup rw,cpu,memory")
V2 = ("0::/pod/app", "cgroup2 cgroup2 rw")


def v1(limit, usage, stat=""):
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": usage, "memory.stat": stat}


def v2(limit, usage, stat="", high="max"):
    return {"memory.max": limit, "memory.high": high, "memory.current": usage, "memory.stat": stat}


@pytest.mark.parametrize(
    ("kind", "mounted_at", "groups", "room"),
    [
        (V2, "/", {"pod/app": v2("max", GIB)}, 16 * GIB),
        (V2, "/", {"pod/app": v2(4 * GIB, GIB), "pod": v2(8 * GIB, 6 * GIB)}, 2 * GIB),
        (V2, "/", {"pod/app": v2(4 * GIB, 3 * GIB, f"inactive_file {GIB}\nshmem {GIB}")}, 2 * GIB),
        (V2, "/pod/app", {"": v2(4 * GIB, GIB, high=2 * GIB)}, GIB),
        (V2, "/", {"pod/app": v2(GIB, 2 * GIB)}, 0),
        (V1, "/", {"pod/app": v1(1 << 62, GIB), "pod": v1(4 * GIB, 3 * GIB)}, GIB),
        (V1, "/pod/app", {"": v1(1 << 62, GIB, f"hierarchical_memory_limit {3 * GIB}")}, 2 * GIB),
    ],
)
def test_free_memory_is_the_tightest_limit_less_a_margin(tmp_path, kind, mounted_at, groups, room):
    files = {
        "meminfo": f"MemFree: 1 kB\nMemAvailable: {16 << 20} kB",
        "self/cgroup": kind[0],
        "self/mountinfo": f"36 27 0:32 {mounted_at} {tmp_path}/groups rw shared:9 - {kind[1]}",
    }
    for group, values in groups.items():
        files |= {f"groups/{group}/{name}": value for name, value in values.items()}
    for name, value in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n" if value else "")

    assert max(room - 256 * MIB, 0) <= host_free_bytes(tmp_path) <= max(room - 32 * MIB, 0)


def test_without_a_gpu_auto_takes_the_cpu_says_why_and_imports_no_torch():
    script = """
import sys
import kvkeeper.ipc.lease, kvkeeper.kernels.cpu.moves
from kvkeeper.server.devices import open_device
device = open_device("auto")
print(device.name, device.is_cuda, device.free_bytes() > 0, "torch" in sys.modules)
print(device.description)
"""
    facts, description = run_python(script, CUDA_VISIBLE_DEVICES="").splitlines()
    assert facts == "cpu False True False"
    assert "CUDA driver" in description


@pytest.mark.parametrize("choice", ["", "gpu", "cuda:", "cuda:-1", "cuda:0\n", "GPU-12"])
def test_a_device_that_is_no_choice_is_refused(choice):
    with pytest.raises(InvalidArgument, match="none of auto, cpu"):
        open_device(choice)


def test_a_gpu_that_this_process_cannot_see_is_named():
    fd = os.memfd_create("stands for a region")
    for attempt in (
        lambda: open_device(NO_SUCH_GPU),
        lambda: CudaRegion.create(SIZE, NO_SUCH_GPU),
        lambda: CudaRegion.open(fd, SIZE, NO_SUCH_GPU),
    ):
        with pytest.raises(FailedPrecondition, match=f"cannot see '{NO_SUCH_GPU}'"):
            attempt()
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(fd)


@pytest.mark.gpu
@needs_gpu
class TestOnGpu:
    @pytest.fixture
    def gpu(self):
        return open_device("auto")

    def test_every_way_to_name_it_agrees_with_torch(self, gpu):
        assert gpu.name == f"GPU-{torch.cuda.get_device_properties(0).uuid}"
        assert {open_device(name).name for name in ("cuda", "cuda:0", gpu.name)} == {gpu.name}

    def test_a_region_is_zeros_and_keeps_what_a_killed_process_wrote(self, gpu):
        script = f"""
import sys, torch
from kvkeeper.ipc.cuda_memory import CudaRegion
CudaRegion.open(int(sys.argv[1]), {SIZE + 1}, {gpu.name!r}).tensor()[-1] = 42
torch.cuda.synchronize()
"""
        with closing(CudaRegion.create(SIZE + 1, gpu.name)) as region:
            assert region.tensor().shape == (SIZE + 1,)
            assert not region.tensor().any()
            with holder(os.dup(region.fd), script) as worker:
                worker.kill()
            assert region.tensor()[-1] == 42

    def test_a_descriptor_alone_keeps_the_memory_of_a_killed_creator(self, gpu):
        script = f"""
import socket, sys, torch
from kvkeeper.ipc.cuda_memory import CudaRegion
region = CudaRegion.create({SIZE}, {gpu.name!r})
region.tensor()[-1] = 42
torch.cuda.synchronize()
socket.send_fds(socket.socket(fileno=int(sys.argv[1])), [b"."], [region.fd])
"""
        ours, theirs = socket.socketpair()
        with ours, holder(theirs.detach(), script) as creator:
            (fd,) = socket.recv_fds(ours, 1, 1)[1]
            creator.kill()
        with closing(CudaRegion.open(fd, SIZE, gpu.name)) as region:
            assert region.tensor()[-1] == 42

    def test_memory_returns_with_the_last_view_on_any_thread(self, gpu):
        with ThreadPoolExecutor(1) as fresh_thread:
            region = fresh_thread.submit(CudaRegion.create, 4 * GIB, gpu.name).result()
        views = [region.tensor()[-8:]]
        region.close()
        assert views[0].fill_(1).sum() == 8
        taken = gpu.free_bytes()
        with ThreadPoolExecutor(1) as fresh_thread:
            fresh_thread.submit(views.clear).result()
        assert gpu.free_bytes() > taken + 3 * GIB

    def test_a_region_larger_than_the_gpu_is_refused_with_both_sizes(self, gpu):
        nbytes = 2 * torch.cuda.get_device_properties(0).total_memory
        with pytest.raises(ResourceExhausted, match=r"asked for \d+ bytes .* \d+ bytes are free"):
            CudaRegion.create(nbytes, gpu.name)
