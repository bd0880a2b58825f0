"""Compiles every kernel before the server is ready, so that no cache ever waits for one."""

import os

from kvkeeper.config.resolve import resolve
from kvkeeper.kernels.compiler.folders import writing_kernels
from kvkeeper.server.devices import Device, open_device
from kvkeeper.server.observability.logs import progress
from kvkeeper.v1.config_pb2 import STATE_KIND_TEMPORAL, CacheConfig
from kvkeeper.v1.errors import NotFound


def warm_up(device: Device | None = None) -> None:
    """On a GPU, it also shows at once whether the driver takes the kernels and shares memory."""
    with progress("compiling kernels, which later starts load from disk"):
        from kvkeeper.kernels.compiler.cache import CACHE_FOLDER

        # It need not be writable: it may hold all the kernels already.
        with writing_kernels(CACHE_FOLDER, "NUMBA_CACHE_DIR"):
            os.makedirs(CACHE_FOLDER, exist_ok=True)
        _build_a_small_cache(device or open_device("cpu"))


def _build_a_small_cache(device: Device) -> None:
    from kvkeeper.kernels.backends import all_backends
    from kvkeeper.server.cache import Cache

    config = CacheConfig(num_blocks=2, max_requests=1, max_batch_tokens=1, max_model_len=1)
    for name, backend in all_backends().items():
        group = config.groups.add(layers=[name], backend=name)
        if backend.for_attention:
            group.attention.num_kv_heads = group.attention.head_size = 1
            group.attention.dtype = "float32"
        else:
            group.recurrent.states.add(shape=[1], dtype="float32", kind=STATE_KIND_TEMPORAL)
    cache = Cache("warm-up", resolve(config), device, use_triton=device.is_cuda)
    cache.close(NotFound("the cache has served its purpose"))
