"""From vLLM's plan of its KV memory to a cache config that states the same views."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvkeeper.integrations.vllm.support import unsupported
from kvkeeper.v1 import config_pb2 as pb

if TYPE_CHECKING:
    from torch import Tensor
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup

_ATTENTION = "FullAttentionManager", "SlidingWindowManager", "ChunkedLocalAttentionManager"
_RECURRENT = "MambaManager"
_BACKENDS = {"MAMBA2": "mamba2", "GDN_ATTN": "gdn"}


def cache_config_from(
    kv_cache_config: KVCacheConfig,
    vllm_config: VllmConfig,
    *,
    external_states: bool = False,
    model_fingerprint: str = "",
) -> pb.CacheConfig:
    """One rank's cache, byte for byte as vLLM lays it out. Tables count vLLM's scheduler blocks.

    `kv_cache_config` is a worker's: the scheduler's has no tensors. kvkeeper moves the recurrent
    states, unless `external_states` leaves that to the worker.
    """
    parallel, scheduler = vllm_config.parallel_config, vllm_config.scheduler_config
    if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
        raise unsupported("vLLM's context parallelism")
    if not kv_cache_config.kv_cache_tensors:
        raise unsupported("a KVCacheConfig without tensors: an encoder's, or the scheduler's copy")
    for group in kv_cache_config.kv_cache_groups:
        _check(group)
    tensors = _layer_tensors(kv_cache_config, vllm_config)
    return pb.CacheConfig(
        num_blocks=kv_cache_config.num_blocks,
        max_requests=scheduler.max_num_seqs,
        max_batch_tokens=scheduler.max_num_batched_tokens,
        max_model_len=vllm_config.model_config.max_model_len,
        max_drafts=vllm_config.num_spec_tokens_for_verification,
        groups=[
            _recurrent_group(group, tensors, external_states)
            if group.manager_cls.__name__ == _RECURRENT
            else _attention_group(group, tensors)
            for group in kv_cache_config.kv_cache_groups
        ],
        model_fingerprint=model_fingerprint,
        arena_bytes=kv_cache_config.kv_cache_tensors[0].size,
    )


def _check(group: KVCacheGroup) -> None:
    manager, layer = group.manager_cls.__name__, group.layer_names[0]
    if manager not in (*_ATTENTION, _RECURRENT):
        raise unsupported(f"vLLM's {manager}, which {layer} needs")
    first, *others = group.kv_cache_specs.values()
    if any(spec != first for spec in others):
        raise unsupported(f"layers of different shapes in one group, as in that of {layer}")
    if manager != _RECURRENT and (first.tokens_per_state != 1 or not group.uses_slot_mapping):
        raise unsupported(f"compressed or self-addressed attention caches, as {layer} has")


def _layer_tensors(config: KVCacheConfig, vllm_config: VllmConfig) -> dict[str, Tensor]:
    """Each layer's tensor as vLLM lays it out, on the meta device so that it takes no memory."""
    import torch
    from vllm.v1.kv_cache_interface import create_kv_cache_views

    layout = vllm_config.cache_config.get_resolved_kv_cache_layout()
    specs = {
        layer: spec
        for group in config.kv_cache_groups
        for layer, spec in group.kv_cache_specs.items()
    }
    tensors: dict[str, Tensor] = {}
    for placed in config.kv_cache_tensors:
        arena = torch.empty(placed.size, dtype=torch.int8, device="meta")
        spec = specs[placed.layers[0]]
        views = create_kv_cache_views(arena, spec, config.num_blocks, layout, placed)
        tensors.update(zip(placed.layers, views, strict=True))
    return tensors


def _view(tensor: Tensor) -> pb.View:
    return pb.View(
        dtype=str(tensor.dtype).removeprefix("torch."),
        shape=tensor.shape,
        strides=tensor.stride(),
        offset=int(tensor.storage_offset()) * tensor.element_size(),
    )


def _attention_group(group: KVCacheGroup, tensors: dict[str, Tensor]) -> pb.Group:
    layers = [layer for layer in group.layer_names if layer in tensors]  # The rest share these.
    views = [_view(tensors[layer]) for layer in layers]
    _, heads, _, channels = views[0].shape
    latent = group.kv_cache_specs[group.layer_names[0]].head_size_v == 0
    reach = group.sliding_window_reach
    attention = pb.Attention(
        num_kv_heads=heads,
        head_size=channels if latent else channels // 2,
        dtype=views[0].dtype,
        window=reach and reach + 1,
        latent=latent,
    )
    return pb.Group(layers=layers, block_size=group.block_size, attention=attention, views=views)


def _recurrent_group(group: KVCacheGroup, tensors: dict[str, Tensor], external: bool) -> pb.Group:
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    spec = group.kv_cache_specs[group.layer_names[0]]
    views = [
        _view(state) for name in group.layer_names for state in spec.split_states(tensors[name])
    ]
    states = [
        pb.State(shape=view.shape[1:], dtype=view.dtype, kind=pb.STATE_KIND_TEMPORAL)
        for view in views[: len(spec.shapes)]
    ]
    if len(states[0].shape) == 2:  # Where a layer has a conv window, that comes first.
        transposed = is_conv_state_dim_first()
        states[0].kind = pb.STATE_KIND_CONV_TRANSPOSED if transposed else pb.STATE_KIND_CONV
    if external:
        mode, backend = pb.STATE_MODE_EXTERNAL, "state"
    else:
        caching = group.manager_config.params.enable_prefix_caching
        mode = pb.STATE_MODE_ALIGNED if caching else pb.STATE_MODE_PER_REQUEST
        backend = _BACKENDS.get(spec.mamba_type.name, "state")
    return pb.Group(
        layers=group.layer_names,
        block_size=group.block_size,
        recurrent=pb.Recurrent(states=states, mode=mode),
        backend=backend,
        views=views,
    )
