"""Compiles every host kernel before the server is ready, so that no cache ever waits for one."""

import os
import tempfile

from kvkeeper.config.resolve import resolve
from kvkeeper.server.devices import open_device
from kvkeeper.server.logs import progress
from kvkeeper.v1.config_pb2 import STATE_KIND_TEMPORAL, CacheConfig
from kvkeeper.v1.errors import FailedPrecondition


def warm_up(for_gpu: bool = False) -> None:
    with progress("compiling kernels, which later starts load from disk"):
        from kvkeeper.kernels.jit import CACHE_FOLDER

        _check_writable(CACHE_FOLDER, "NUMBA_CACHE_DIR")
        if for_gpu:
            from triton import knobs

            _check_writable(knobs.cache.dir, "TRITON_CACHE_DIR")
        _build_a_small_cache()


def _check_writable(folder: str, variable: str) -> None:
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise FailedPrecondition(
            f"cannot keep compiled kernels in {folder!r} ({error.strerror}): "
            f"set {variable} to a writable folder"
        ) from None


def _build_a_small_cache() -> None:
    # Numba needs its folder as soon as a kernel is imported.
    from kvkeeper.kernels.backends import all_backends
    from kvkeeper.server.store import Store

    config = CacheConfig(num_blocks=2, max_requests=1, max_batch_tokens=1, max_model_len=1)
    for name, backend in all_backends().items():
        group = config.groups.add(layers=[name], backend=name)
        if backend.for_attention:
            group.attention.num_kv_heads = group.attention.head_size = 1
            group.attention.dtype = "float32"
        else:
            group.recurrent.states.add(shape=[1], dtype="float32", kind=STATE_KIND_TEMPORAL)
    Store(resolve(config), open_device("cpu"), use_triton=False).close()
