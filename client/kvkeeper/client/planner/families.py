"""The architectures that the planner understands, by `model_type`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from kvkeeper.client.planner import caches, schedules
from kvkeeper.client.planner.caches import Shard
from kvkeeper.client.planner.schedules import (
    CONV,
    FULL,
    HYBRID,
    LINEAR,
    SLIDING,
    Schedule,
    always,
    full_at,
    full_every,
)
from kvkeeper.v1.config_pb2 import Group

Keeps = Mapping[str, tuple[Callable[[Shard], Group], ...]]


class Family(NamedTuple):
    keeps: Keeps
    """The caches of each type of layer. Empty for an encoder."""
    schedule: Schedule = always(FULL)
    defaults: Mapping[str, Any] = {}
    """What transformers takes for a field that is left out, where that cannot be derived."""

    def with_defaults(self, **defaults: Any) -> "Family":
        return self._replace(defaults={**self.defaults, **defaults})


_FULL: Keeps = {FULL: (caches.full_attention,)}
_WINDOWS: Keeps = {**_FULL, SLIDING: (caches.sliding_attention,)}
_LATENT: Keeps = {FULL: (caches.latent_attention,)}
_MAMBA2_HYBRID: Keeps = {**_FULL, LINEAR: (caches.hybrid_mamba2,)}

# Attention-free models have no longest context of their own.
_ENDLESS = {"max_position_embeddings": 1 << 17}
_AUTO_HEAD = {"mamba_d_head": "auto"}

_DENSE = Family(_FULL)
_ONE_WINDOW = Family(_WINDOWS, schedules.one_window)
_QWEN = Family(_WINDOWS, schedules.qwen).with_defaults(
    num_key_value_heads=32, sliding_window=4096, max_window_layers=28
)
_GEMMA2 = Family(_WINDOWS, full_every(2, SLIDING)).with_defaults(
    num_key_value_heads=4, head_dim=256, sliding_window=4096
)
_QWEN3_NEXT = Family(
    {**_FULL, LINEAR: (caches.gated_delta_net,)}, full_every(4, LINEAR, "full_attention_interval")
).with_defaults(num_key_value_heads=2, head_dim=256)
_MAMBA = Family({LINEAR: (caches.mamba,)}, always(LINEAR), _ENDLESS)
_LFM2 = Family({**_FULL, CONV: (caches.short_conv,)}, full_at("full_attn_idxs", CONV))

FAMILIES = {
    **dict.fromkeys(("llama", "granite", "granitemoe", "olmo2", "gpt_neox"), _DENSE),
    "gpt2": _DENSE.with_defaults(dtype="float32"),
    "gemma": _DENSE.with_defaults(num_key_value_heads=16, head_dim=256),
    "glm4_moe": _DENSE.with_defaults(num_key_value_heads=8),
    "phi3": _ONE_WINDOW,
    "mistral": _ONE_WINDOW.with_defaults(num_key_value_heads=8, sliding_window=4096),
    "mixtral": _ONE_WINDOW.with_defaults(num_key_value_heads=8),
    "qwen2": _QWEN,
    "qwen3": _QWEN.with_defaults(head_dim=128),
    "qwen3_moe": _QWEN._replace(schedule=schedules.qwen_moe).with_defaults(num_key_value_heads=4),
    "olmo3": Family(_WINDOWS, full_every(4, SLIDING)).with_defaults(sliding_window=4096),
    "gemma2": _GEMMA2,
    # Published Gemma 3 files leave out every field that has its default value.
    "gemma3_text": _GEMMA2._replace(
        schedule=full_every(6, SLIDING, "sliding_window_pattern")
    ).with_defaults(num_hidden_layers=26, num_attention_heads=8, max_position_embeddings=131072),
    "gemma3n_text": Family(_WINDOWS, full_every(5, SLIDING)).with_defaults(
        num_key_value_heads=2, head_dim=256, sliding_window=512, num_kv_shared_layers=15
    ),
    "gpt_oss": Family(_WINDOWS, full_every(2, SLIDING)).with_defaults(
        num_key_value_heads=8, head_dim=64, sliding_window=128, dtype="bfloat16"
    ),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "kimi_k2"), Family(_LATENT)),
    "qwen3_next": _QWEN3_NEXT,
    "qwen3_5_text": _QWEN3_NEXT.with_defaults(num_key_value_heads=4),
    "qwen3_5_moe_text": _QWEN3_NEXT,
    "kimi_linear": Family(
        {**_LATENT, LINEAR: (caches.kimi_delta_attention,)},
        full_at("linear_attn_config.full_attn_layers", LINEAR, first=1),
    ).with_defaults(mamba_ssm_cache_dtype="float32"),
    "nemotron_h": Family(
        {**_MAMBA2_HYBRID, "mlp": (), "moe": ()}, schedules.nemotron_h
    ).with_defaults(
        num_key_value_heads=8, head_dim=128, mamba_chunk_size=128, mamba_ssm_cache_dtype="float32"
    ),
    "granitemoehybrid": Family(_MAMBA2_HYBRID, schedules.listed_only, _AUTO_HEAD),
    "bamba": Family(
        _MAMBA2_HYBRID, full_at("attn_layer_indices", LINEAR), _AUTO_HEAD
    ).with_defaults(num_key_value_heads=8),
    "falcon_h1": Family(
        {HYBRID: (caches.full_attention, caches.hybrid_mamba2)}, always(HYBRID), _AUTO_HEAD
    ).with_defaults(num_key_value_heads=8, mamba_d_ssm=1024),
    "jamba": Family({**_FULL, LINEAR: (caches.hybrid_mamba,)}, schedules.jamba).with_defaults(
        num_key_value_heads=8, attn_layer_period=8, attn_layer_offset=4
    ),
    **dict.fromkeys(("lfm2", "lfm2_moe"), _LFM2.with_defaults(num_key_value_heads=8)),
    **dict.fromkeys(("mamba", "falcon_mamba"), _MAMBA),
    "mamba2": Family({LINEAR: (caches.mamba2,)}, always(LINEAR), _ENDLESS),
    **dict.fromkeys(
        ("bert", "distilbert", "roberta", "xlm-roberta", "mpnet", "modernbert"), Family({})
    ),
}

TEXT_MODELS = {
    "gemma3": "gemma3_text",
    "gemma3n": "gemma3n_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
"""Multimodal models whose only cache is their `text_config`'s, and the type that it defaults to."""
