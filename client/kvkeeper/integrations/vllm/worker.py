"""What vLLM's worker does differently, from start-up to shutdown."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from vllm.logger import init_logger
from vllm.utils.import_utils import resolve_obj_by_qualname

from kvkeeper.client import Client
from kvkeeper.integrations.vllm import memory, private
from kvkeeper.integrations.vllm.config import cache_config_from
from kvkeeper.integrations.vllm.fingerprint import differences, fingerprint_of, weights_of
from kvkeeper.integrations.vllm.link import Link
from kvkeeper.integrations.vllm.settings import WORKER_KEY, Settings
from kvkeeper.v1.errors import FailedPrecondition

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker as Base
else:
    Base = object

logger = init_logger("vllm.kvkeeper")


def create_worker(vllm_config: Any, **kwargs: Any) -> Any:
    """vLLM calls this as its `worker_cls`. It extends the class that vLLM would have used."""
    base = resolve_obj_by_qualname(vllm_config.additional_config[WORKER_KEY])
    return _extended(base, Worker)(vllm_config=vllm_config, **kwargs)


def _extended(base: type, front: type) -> type:
    return type(f"Kvkeeper{base.__name__}", (front, base), {})


class Worker(Base):  # type: ignore[misc]
    """A mixin whose methods override those of the platform's worker class."""

    _link: Link | None = None
    _fingerprint = ""

    def init_device(self) -> None:
        settings = Settings.of(self.vllm_config)
        self._client, self._cache = Client(settings.servers[self.rank]), settings.cache
        self._existing = memory.abandoned_cache(self._client, self._cache)
        self._held_bytes = self._existing.status.memory_bytes if self._existing else 0
        with private.counting_as_free(self._held_bytes):
            super().init_device()
        memory.check_device(self._client, self.device)

    def load_model(self, **kwargs: Any) -> None:
        with private.counting_as_free(self._held_bytes):
            super().load_model(**kwargs)

    def determine_available_memory(self) -> int:
        self._fingerprint, existing = fingerprint_of(self), self._existing
        if existing and (
            other := differences(self._fingerprint, existing.config.model_fingerprint)
        ):
            raise FailedPrecondition(
                f"cache {self._cache!r} at {self._client.address} was filled by an engine that "
                f"differs in: {', '.join(other)}. Delete it, or choose another cache"
            )
        with private.counting_as_free(self._held_bytes), ExitStack() as restart:
            if existing:
                restart.enter_context(private.without_graph_profiling(self.model_runner))
            available = super().determine_available_memory()
        return memory.arena_budget(self, available, existing)

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        config = cache_config_from(
            kv_cache_config,
            self.vllm_config,
            external_states=True,
            model_fingerprint=self._fingerprint,
        )
        # This disconnects any engine on the cache, and one may have come while the weights loaded.
        memory.abandoned_cache(self._client, self._cache)
        self._client.configure_cache(self._cache, config)
        self._link = Link(self._client, self._cache, self._fingerprint)
        with private.allocating_from(self._link.arena.view(torch.int8)):
            super().initialize_from_config(kv_cache_config)

    def compile_or_warm_up_model(self) -> Any:
        # These must be imported after the platform's worker, which may patch what they import.
        from vllm.v1.worker.gpu.warmup import preserve_serving_state

        from kvkeeper.integrations.vllm.runner import Runner

        runner = self.model_runner
        # Warm-up runs made-up requests in blocks 1, 2, 3... This sends them to the null block.
        with preserve_serving_state(runner):
            times = super().compile_or_warm_up_model()
        for layer in runner.kv_caches:  # Kernels load it under a mask, which would not hide a NaN.
            layer[: len(layer) // runner.kv_cache_config.num_blocks].zero_()
        runner.__class__, runner.kvkeeper = _extended(type(runner), Runner), self._link
        return times

    def execute_model(self, output: Any) -> Any:
        if self._link and hasattr(output, "kvkeeper") and output.kvkeeper.was_reset:
            self._link.drop_index()
            # Code that changes the weights without vLLM's calls still resets the prefix cache.
            self._link.is_publishing = self._fingerprint.startswith(weights_of(self))
        return super().execute_model(output)

    def _stop_publishing(self) -> None:
        """A restart loads the first weights again, so blocks of any others must not outlive us."""
        if self._link:
            self._link.is_publishing = False
            self._link.drop_index()

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        self._stop_publishing()
        super().reload_weights(*args, **kwargs)

    def start_weight_update(self) -> None:
        self._stop_publishing()
        super().start_weight_update()

    def update_weights(self, update_info: Any) -> None:
        self._stop_publishing()
        super().update_weights(update_info)

    def reset_weights(self) -> None:
        self._stop_publishing()
        super().reset_weights()

    def shutdown(self) -> None:
        # vLLM's teardown writes no block, and may outlast the time that it is given.
        link, self._link = self._link, None
        try:
            if link:
                link.close()
                self._client.close()
        finally:
            super().shutdown()
