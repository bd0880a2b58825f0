"""It reads the GPU's free memory, so nothing else may use the GPU meanwhile."""

from benchmarks.gpu.report import sized
from tests.gpu.support import ON_GPU
from tests.support.harness import Rig, attention, config, eventually, new_request

pytestmark = ON_GPU

BLOCK_BYTES, BLOCKS = 1 << 20, sized(4096, 512)
SLACK = sized(16, BLOCKS // 2) * BLOCK_BYTES
"""The host's free memory is far less steady."""


def test_memory_returns_after_a_delete(client):
    def free_bytes():
        return client.list_caches().free_bytes

    def free_while_in_use(num_blocks):
        group = attention(num_kv_heads=64, head_size=128)
        with Rig(client, config(group, num_blocks=num_blocks), cuda_graphs=True) as cache:
            cache.run(new_request("a", 4, [1], zero=[1]))
            return free_bytes()

    free_while_in_use(2)  # Contexts and loaded kernels stay.
    for _ in range(sized(3, 1)):
        before = free_bytes()
        assert free_while_in_use(BLOCKS) < before - BLOCKS * BLOCK_BYTES + SLACK
        eventually(lambda before=before: free_bytes() > before - SLACK)
