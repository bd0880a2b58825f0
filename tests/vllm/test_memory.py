"""vLLM's own budgeting for a GPU, on a simulated one whose free memory the server's caches use."""

from unittest.mock import Mock, patch

import pytest
import torch
from vllm.utils.cpu_resource_utils import MemoryNodeInfo
from vllm.utils.mem_utils import MemorySnapshot

from kvkeeper.client import Client
from kvkeeper.config import limits
from kvkeeper.demo.server_process import ServerProcess
from kvkeeper.integrations.vllm import memory
from kvkeeper.kernels.backends import frame_layout
from kvkeeper.v1.errors import FailedPrecondition
from tests.vllm import on_cpu
from tests.vllm.engines import engine

from vllm.v1.worker import cpu_worker, gpu_worker  # isort: skip  (after on_cpu)
from vllm.v1.worker.gpu.model_runner import GPUModelRunner  # isort: skip

TOTAL = 100 << 20
BLOCK_BYTES = 2 * 32 * 2 * 64 * 4


class Gpu:
    def __init__(self, client):
        self.client, self.weights, self.used = client, 20 << 20, 0

    def free(self):
        caches = self.client.list_caches().caches
        return TOTAL - self.used - sum(cache.status.memory_bytes for cache in caches)


class Worker(on_cpu.Worker):
    gpu = None

    def init_device(self):
        super().init_device()
        self.gpu.used = 0
        # As the GPU worker's init_device ends.
        self.init_snapshot = MemorySnapshot(device=self.device)
        self.requested_memory = gpu_worker.request_memory(self.init_snapshot, self.cache_config, 0)

    def load_model(self, **kwargs):
        super().load_model(**kwargs)
        self.model_runner.model_memory_usage = self.gpu.used = self.gpu.weights

    def _reserve_dbo_workspaces(self):
        pass

    determine_available_memory = gpu_worker.Worker.determine_available_memory


@pytest.fixture(scope="module")
def own_keeper():
    with ServerProcess("--device", "cpu") as process:
        yield process


@pytest.fixture
def gpu(own_keeper, monkeypatch):
    with Client(own_keeper.address) as client:
        gpu = Gpu(client)

        def measure(snapshot):
            snapshot.free_memory, snapshot.total_memory = gpu.free(), TOTAL
            snapshot.cuda_memory = snapshot.non_torch_memory = TOTAL - snapshot.free_memory

        monkeypatch.setattr(Worker, "gpu", gpu)
        monkeypatch.setattr(MemorySnapshot, "measure", measure)
        monkeypatch.setattr(torch.accelerator, "reset_peak_memory_stats", lambda *_: None)
        monkeypatch.setattr(torch.accelerator, "memory_stats", lambda *_: {})
        yield gpu
        for cache in client.list_caches().caches:
            client.delete_cache(cache.name)


def blocks_of(model, keeper, cache="vllm", **flags):
    flags = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.9} | flags
    with engine(model, keeper, cache, worker_cls=f"{__name__}.Worker", **flags) as llm:
        return llm.llm_engine.vllm_config.cache_config.num_gpu_blocks


def test_the_cache_counts_toward_the_budget_and_fixes_the_block_count(gpu, own_keeper, dense):
    blocks = blocks_of(dense, own_keeper)
    unused = gpu.free() - TOTAL // 10
    assert 0 <= unused < 2 * BLOCK_BYTES

    with patch.object(memory.logger, "warning") as warning:
        gpu.weights -= 1 << 20
        assert blocks_of(dense, own_keeper) == blocks
        warning.assert_not_called()
        gpu.weights += 2 << 20
        assert blocks_of(dense, own_keeper) == blocks
        warning.assert_called_once()

    with pytest.raises(ValueError, match="Free memory on device"):
        blocks_of(dense, own_keeper, "another")


def test_a_restart_allocates_no_cache_to_profile_graphs_in(gpu, own_keeper, hybrid, monkeypatch):
    free_when_profiled = []

    def profile(_):
        free_when_profiled.append(gpu.free())
        return 0

    monkeypatch.setattr(GPUModelRunner, "profile_cudagraph_memory", profile)
    monkeypatch.setattr(torch.cuda.memory, "get_allocator_backend", lambda: "simulated")
    as_on_a_gpu = Mock(wraps=gpu_worker.current_platform, **{"is_cuda_alike.return_value": True})
    determine = gpu_worker.Worker.determine_available_memory
    monkeypatch.setattr(
        Worker,
        "determine_available_memory",
        patch.object(gpu_worker, "current_platform", as_on_a_gpu)(determine),
    )
    assert blocks_of(hybrid, own_keeper) == blocks_of(hybrid, own_keeper)
    assert free_when_profiled == [TOTAL - gpu.weights]


LONG_CONTEXT = {
    "max_model_len": -1,
    "hf_overrides": {"max_position_embeddings": 1 << 21},
    "max_num_seqs": 96,
}


def test_an_automatic_length_pays_only_for_its_own_frames(gpu, own_keeper, dense):
    # At the model's own length, the frames alone would take more than the device has.
    blocks = blocks_of(dense, own_keeper, **LONG_CONTEXT)
    assert 0 <= gpu.free() - TOTAL // 10 < 2 * BLOCK_BYTES
    assert gpu.client.get_cache("vllm").config.max_model_len == 32 * (blocks - 1)
    assert blocks_of(dense, own_keeper, **LONG_CONTEXT) == blocks


def test_an_automatic_length_stops_at_the_largest_frame(gpu, own_keeper, dense, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FRAME_BYTES", 256 << 10)
    blocks_of(dense, own_keeper, **LONG_CONTEXT)
    assert 250 << 10 < frame_layout(gpu.client.get_cache("vllm").config).nbytes <= 256 << 10


def test_the_cache_counts_as_free_on_a_cpu_too(gpu, own_keeper, dense, monkeypatch):
    monkeypatch.setattr(
        cpu_worker, "get_memory_node_info", lambda _: MemoryNodeInfo(TOTAL, gpu.free())
    )
    for _ in range(2):
        with engine(dense, own_keeper, kv_cache_memory_bytes=80 << 20):
            assert gpu.free() < 20 << 20


def test_a_server_on_another_device_is_refused(gpu):
    with (
        patch("torch.cuda.get_device_properties", **{"return_value.uuid": "1234"}),
        pytest.raises(FailedPrecondition, match=r"runs on 1234, but its server .* is on cpu"),
    ):
        memory.check_device(gpu.client, torch.device("cuda:0"))
