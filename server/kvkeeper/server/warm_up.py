"""Compiles every host kernel before the server is ready, so that no cache ever waits for one."""

from kvkeeper.config.resolve import resolve
from kvkeeper.kernels.backends import all_backends
from kvkeeper.server.devices import open_device
from kvkeeper.server.store import Store
from kvkeeper.v1.config_pb2 import STATE_KIND_TEMPORAL, CacheConfig


def warm_up() -> None:
    config = CacheConfig(num_blocks=2, max_requests=1, max_batch_tokens=1, max_model_len=1)
    for name, backend in all_backends().items():
        group = config.groups.add(layers=[name], backend=name)
        if backend.for_attention:
            group.attention.num_kv_heads = group.attention.head_size = 1
            group.attention.dtype = "float32"
        else:
            group.recurrent.states.add(shape=[1], dtype="float32", kind=STATE_KIND_TEMPORAL)
    Store(resolve(config), open_device("cpu"), use_triton=False).close()
