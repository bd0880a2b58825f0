"""How a rank's cache fits into vLLM's memory budget."""

import time
from bisect import bisect_left
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups

from kvkeeper.client import Attention, CacheConfig, Client, Group
from kvkeeper.config.resolve import resolve
from kvkeeper.integrations.vllm import private
from kvkeeper.kernels.footprint import overhead_bytes
from kvkeeper.v1.cache_pb2 import Cache
from kvkeeper.v1.errors import FailedPrecondition, NotFound, ResourceExhausted

logger = init_logger("vllm.kvkeeper")

HANDOVER_SECONDS = 30.0
"""How long the last engine's worker may take to go: it outlives a killed API server a little."""
_AUTO = -1


def abandoned_cache(client: Client, name: str) -> Cache | None:
    """Waits until no engine uses the cache, and returns it. None if there is no such cache."""
    deadline = time.monotonic() + HANDOVER_SECONDS
    try:
        while (cache := client.get_cache(name)).status.workers:
            if time.monotonic() > deadline:
                raise FailedPrecondition(
                    f"another engine is using cache {name!r} at {client.address}: "
                    "stop it, or choose another cache"
                )
            time.sleep(0.1)
    except NotFound:
        return None
    return cache


def check_device(client: Client, device: torch.device) -> None:
    ours = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "cpu"
    theirs = client.list_caches().device
    if not theirs.endswith(ours):
        raise FailedPrecondition(
            f"this rank runs on {ours}, but its server at {client.address} is on {theirs}"
        )


def arena_budget(worker: Any, available: int, existing: Cache | None) -> int:
    """The bytes that vLLM is to plan its blocks in. Its profiling has found `available` ones."""
    config = worker.vllm_config
    groups = get_global_kv_cache_groups(config, [worker.get_kv_cache_layer_configs()])
    is_arena_alone = bool(worker.cache_config.kv_cache_memory_bytes)
    if existing:
        # The arena stays as it is, but the frames follow this engine's --max-num-seqs.
        needed = existing.config.arena_bytes
        if not is_arena_alone:
            needed += _overhead(config, groups, existing.config.max_model_len)
        if needed > available:
            logger.warning(
                "kvkeeper's cache %r needs %d bytes, but vLLM's budget now leaves only %d. "
                "If memory runs out, delete the cache and start again.",
                existing.name,
                needed,
                available,
            )
        return existing.config.arena_bytes
    if config.model_config.original_max_model_len == _AUTO:
        return _budget_for_fitted_length(config, groups, available, is_arena_alone)
    if is_arena_alone:
        return available
    return available - _overhead(config, groups, config.model_config.max_model_len)


def _budget_for_fitted_length(
    config: Any, groups: list[Any], available: int, is_arena_alone: bool
) -> int:
    """vLLM fits the length to the arena, and the frames grow with the length."""

    def is_too_large(arena_bytes: int) -> bool:
        length = max(private.longest_request(config, groups, arena_bytes), 1)
        try:
            overhead = _overhead(config, groups, length)
        except ResourceExhausted:
            return True
        return not is_arena_alone and arena_bytes + overhead > available

    return bisect_left(range(1, available + 1), True, key=is_too_large)


def _overhead(config: Any, groups: list[Any], max_model_len: int) -> int:
    """An upper bound on the server's frames and tables. Of the groups, only block sizes matter."""
    scheduler = config.scheduler_config
    attention = Attention(num_kv_heads=1, head_size=1, dtype="int8")
    sketch = CacheConfig(
        num_blocks=2,
        max_requests=scheduler.max_num_seqs,
        max_batch_tokens=scheduler.max_num_batched_tokens,
        max_model_len=max_model_len,
        groups=[
            Group(layers=group.layer_names[:1], block_size=group.block_size, attention=attention)
            for group in groups
        ],
    )
    return overhead_bytes(resolve(sketch))
