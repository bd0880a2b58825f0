"""Only the server compiles host kernels, so no other process may pay for importing Numba."""

import subprocess
import sys

WORKER = """
import sys

from kvkeeper.client import Client, Step
from kvkeeper.kernels.backends import all_backends
from tests.support.harness import Rig, attention, config, recurrent

groups = [
    attention([name], backend=name) if backend.for_attention else recurrent([name], backend=name)
    for name, backend in all_backends().items()
]
blocks = [[1 + index] for index in range(len(groups))]
with Client(sys.argv[1]) as client, Rig(client, config(*groups), launcher="worker") as cache:
    with cache.step(Step({"a": 3}, admit={"a": 0}, blocks={"a": blocks})) as frame:
        for name in all_backends():
            assert frame[name].positions.tolist() == [0, 1, 2]

# A worker that launches for itself on a GPU imports this as well.
import kvkeeper.kernels.triton.cuda_executor
"""

PLANNER = """
from kvkeeper.config.resolve import resolve
from kvkeeper.kernels.footprint import bookkeeping_bytes, overhead_bytes
from tests.support.harness import attention, config, recurrent

resolved = resolve(config(attention(), recurrent()))
assert overhead_bytes(resolved) > 0 and bookkeeping_bytes(resolved) > 0
"""


def modules_after(program, *arguments):
    command = [sys.executable, "-c", f"{program}\nimport sys; print(*sys.modules)", *arguments]
    return subprocess.check_output(command, text=True, timeout=120).split()


def test_a_worker_reads_every_back_ends_frame_without_numba(server):
    modules = modules_after(WORKER, server.address)
    assert "kvkeeper.kernels.backends.flex" in modules
    assert "numba" not in modules


def test_a_cache_is_sized_without_numba():
    modules = modules_after(PLANNER)
    assert "kvkeeper.kernels.footprint" in modules
    assert "numba" not in modules
