"""What a block's bytes and its hash depend on, beside the tokens."""

import hashlib
import itertools
import json
from typing import Any

from vllm.config import get_layers_from_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import resolve_none_hash_seed


def fingerprint_of(worker: Any) -> str:
    """The fingerprint is a list of named digests, so that a refusal can say which one differs."""
    config = worker.vllm_config
    model, cache = config.model_config, config.cache_config
    architecture = model.hf_config.to_dict()
    for irrelevant in ("_name_or_path", "transformers_version", "dtype"):
        architecture.pop(irrelevant, None)
    layers = get_layers_from_vllm_config(config, AttentionLayerBase)
    algorithm = cache.prefix_caching_hash_algo
    parts = {
        "model": (
            architecture,
            model.max_model_len,  # Some models choose their RoPE or their attention by it.
            model.disable_sliding_window,
            model.multimodal_config and model.multimodal_config.mm_processor_kwargs,
        ),
        "dtype": (
            model.dtype,
            model.quantization,
            cache.cache_dtype,
            cache.mamba_cache_dtype,
            cache.mamba_ssm_cache_dtype,
        ),
        "layout": (
            cache.kv_cache_layout,
            # A back end may pack a page in an order of its own.
            {name: layer.get_attn_backend().get_name() for name, layer in layers.items()},
            config.parallel_config.tensor_parallel_size,
            config.parallel_config.rank,
        ),
        "hashing": (
            algorithm,
            resolve_none_hash_seed(get_hash_fn_by_name(algorithm)),
            cache.prefix_match_unit,
        ),
    }
    return " ".join([weights_of(worker), *itertools.starmap(_digest, parts.items())])


def weights_of(worker: Any) -> str:
    """The fingerprint's first part. It reads all the weights."""
    buffers = worker.get_model().named_buffers()
    scales = {name: scale.tolist() for name, scale in buffers if name.endswith("_scale")}
    return _digest("weights", (worker.compute_weight_checksums(), scales))


def differences(ours: str, theirs: str) -> list[str]:
    return [part.partition("=")[0] for part in ours.split() if part not in theirs.split()]


def _digest(name: str, value: object) -> str:
    return f"{name}={hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:32]}"
