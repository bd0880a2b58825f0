"""What each layer keeps, against the models' published sizes and against transformers."""

import json

import pytest

from kvkeeper.client.planner import plan
from kvkeeper.client.planner.families import FAMILIES
from kvkeeper.v1.config_pb2 import STATE_KIND_CONV
from tests.planner.support import KIB, MIB, layers, small


# Per token: layers * (K and V) * heads * head size * bytes.
# Per state: layers * (conv rows * channels * bytes + heads * head size * state size * bytes).
@pytest.mark.parametrize(
    ("name", "options", "per_token", "per_state"),
    [
        ("llama-3.1-8b", {}, 128 * KIB, 0),
        ("llama-3.1-8b", {"kv_dtype": "fp8"}, 64 * KIB, 0),
        ("llama-3.1-8b", {"dtype": "fp32"}, 256 * KIB, 0),
        ("llama-3.1-8b", {"tensor_parallel": 8}, 16 * KIB, 0),
        ("llama-3.1-70b", {"tensor_parallel": 8}, 40 * KIB, 0),
        ("llama-3.1-70b", {"tensor_parallel": 16}, 40 * KIB, 0),
        ("llama-3.1-70b", {"pipeline_parallel": 4, "dtype": "half"}, 80 * KIB, 0),
        ("qwen3-32b", {}, 64 * 2 * 8 * 128 * 2, 0),
        ("gemma-3-27b", {}, 62 * 2 * 16 * 128 * 2, 0),
        ("gemma-3-4b", {}, 34 * 2 * 4 * 256 * 2, 0),
        ("gemma-3n-e4b", {}, 20 * 2 * 2 * 256 * 2, 0),
        ("gpt-oss-120b", {}, 72 * KIB, 0),
        ("deepseek-v3", {}, 70_272, 0),
        ("deepseek-v3", {"tensor_parallel": 8}, 70_272, 0),
        ("qwen3-next-80b", {}, 24 * KIB, 36 * (3 * 8192 * 2 + MIB)),
        ("qwen3-next-80b", {"max_drafts": 2}, 24 * KIB, 36 * (5 * 8192 * 2 + MIB)),
        ("qwen3-next-80b", {"state_dtype": "fp32"}, 24 * KIB, 36 * (3 * 8192 * 2 + 2 * MIB)),
        ("qwen3-next-80b", {"kv_dtype": "fp8"}, 12 * KIB, 36 * (3 * 8192 * 2 + MIB)),
        ("qwen3-next-80b", {"tensor_parallel": 4}, 12 * KIB, 36 * (3 * 2048 * 2 + MIB // 4)),
        ("nemotron-h-8b", {}, 16 * KIB, 24 * (3 * 10_240 * 2 + 128 * 64 * 128 * 4)),
        ("granite-4.0-h-tiny", {}, 8 * KIB, 36 * (3 * 3328 * 2 + 48 * 64 * 128 * 2)),
        # Each rank keeps all of the one group's B and C.
        ("granite-4.0-h-tiny", {"tensor_parallel": 2}, 4 * KIB, 36 * (3 * 1792 * 2 + 384 * KIB)),
        ("mamba2-codestral-7b", {}, 0, 64 * (3 * 10_240 * 2 + 2 * MIB)),
    ],
)
def test_bytes_per_token_and_per_state(name, options, per_token, per_state):
    planned = small(name, **options)
    assert (planned.bytes_per_token, planned.bytes_per_state) == (per_token, per_state)


TINY = {"hidden_size": 64, "num_attention_heads": 32, "num_hidden_layers": 6}
SIZES = {"vocab_size": 8, "intermediate_size": 8, "pad_token_id": 0, "num_experts_per_tok": 1}
EXPERTS = {"num_experts": 2, "moe_intermediate_size": 8}
LATENT = {"num_key_value_heads": 32, "kv_lora_rank": 24, "qk_rope_head_dim": 4}
DEEPSEEK = LATENT | {"first_k_dense_replace": 6}
MAMBA = {"state_size": 6, "conv_kernel": 3, "expand": 2}
MIXER = {"mamba_d_state": 6, "mamba_d_conv": 3, "mamba_expand": 2}
MIXER2 = MIXER | {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_chunk_size": 4}
DELTA = EXPERTS | {
    "linear_conv_kernel_dim": 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
}
# What each family needs beyond TINY. All else is left to the defaults on both sides.
NEEDS = {
    "deepseek_v2": DEEPSEEK,
    "deepseek_v3": DEEPSEEK,
    "gpt_neox": {"hidden_size": 256},
    "glm4_moe": {"hidden_size": 128, "first_k_dense_replace": 6},
    "gpt_oss": {"num_local_experts": 2},
    "qwen2": {"use_sliding_window": True, "max_window_layers": 4},
    "qwen3_moe": EXPERTS | {"use_sliding_window": True},
    "gemma3n_text": {
        "num_hidden_layers": 12,
        "num_kv_shared_layers": 5,
        "vocab_size_per_layer_input": 8,
    },
    "qwen3_next": DELTA | {"full_attention_interval": 3},
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA,
    "kimi_linear": DEEPSEEK
    | {
        "linear_attn_config": {
            "num_heads": 2,
            "head_dim": 6,
            "short_conv_kernel_size": 3,
            "full_attn_layers": [3, 6],
            "kda_layers": [1, 2, 4, 5],
        }
    },
    "nemotron_h": {
        "hybrid_override_pattern": "M-M*-M",
        "mamba_num_heads": 4,
        "mamba_head_dim": 10,
        "ssm_state_size": 6,
        "n_groups": 2,
        "conv_kernel": 3,
    },
    "granitemoehybrid": MIXER2 | {"layer_types": ["mamba", "attention", "mamba"] * 2},
    "bamba": MIXER2 | {"attn_layer_indices": [1, 4], "hidden_size": 128},
    "falcon_h1": MIXER2,
    "jamba": MIXER | EXPERTS,
    "lfm2": {"conv_L_cache": 3, "full_attn_idxs": [2]},
    "lfm2_moe": EXPERTS | {"conv_L_cache": 3, "layer_types": ["conv", "full_attention"] * 3},
    "mamba": MAMBA,
    "falcon_mamba": MAMBA,
    "mamba2": MAMBA | {"num_heads": 8, "head_dim": 16, "n_groups": 2, "chunk_size": 4},
}


def kept_by_plan(planned):
    """{(layer, what): size}, in terms that do not depend on the order of axes."""
    kept = {}
    for group in planned.config.groups:
        spec = group.attention
        for index in (int(name.split(".")[1]) for name in group.layers):
            if group.HasField("attention"):
                vectors = 1 if spec.latent else 2
                kept[index, "kv"] = (spec.num_kv_heads, vectors * spec.head_size, spec.window)
            for state in group.recurrent.states:
                if state.kind == STATE_KIND_CONV:
                    # transformers also keeps the row that the next token pushes out.
                    kept[index, "conv"] = [state.shape[1], state.shape[0] + 1]
                else:
                    kept[index, "temporal"] = sorted(state.shape)
    return kept


def kept_by_transformers(config):
    import torch
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        output = AutoModelForCausalLM.from_config(config)(torch.tensor([[1, 2]]), use_cache=True)
    kept = {}
    for index, layer in enumerate((output.get("past_key_values") or output.cache_params).layers):
        if (keys := getattr(layer, "keys", None)) is not None:
            size = keys.shape[-1] + layer.values.shape[-1]
            kept[index, "kv"] = (keys.shape[1], size, getattr(layer, "sliding_window", 0))
        if (window := getattr(layer, "conv_states", {}).get(0)) is not None:
            kept[index, "conv"] = list(window.shape[1:])
        if (state := getattr(layer, "recurrent_states", {}).get(0)) is not None:
            kept[index, "temporal"] = sorted(state.shape[1:])
    return kept


# Kimi K2 is DeepSeek-V3 under another name, and not in transformers.
@pytest.mark.parametrize("kind", [k for k, v in FAMILIES.items() if v.keeps and k != "kimi_k2"])
def test_each_layer_keeps_what_it_keeps_in_transformers(kind):
    transformers = pytest.importorskip("transformers")
    values = TINY | SIZES | NEEDS.get(kind, {})
    config = transformers.AutoConfig.for_model(kind, **values)
    expected = kept_by_transformers(config)
    assert expected
    for saved in ({"model_type": kind, **values}, json.loads(config.to_json_string())):
        assert kept_by_plan(plan(saved, num_blocks=2, dtype="fp32", max_model_len=64)) == expected


def test_shared_layers_borrow_from_the_last_owner_of_their_type():
    groups = small("gemma-3n-e4b").config.groups
    borrowers = {name: lender for group in groups for name, lender in group.borrowers.items()}
    assert borrowers == {f"layers.{i}": f"layers.{19 if i % 5 == 4 else 18}" for i in range(20, 35)}


def test_only_a_layer_with_two_caches_has_suffixes():
    values = {"model_type": "falcon_h1", **TINY, **MIXER2, "num_hidden_layers": 1}
    planned = plan(values, num_blocks=2, dtype="bf16", max_model_len=64)
    assert layers(planned) == [["layers.0.attn"], ["layers.0.mixer"]]


def test_an_encoder_has_no_groups():
    planned = plan({"model_type": "bert", "max_position_embeddings": 512}, "1GiB")
    assert (layers(planned), planned.config.arena_bytes) == ([], 0)
    assert planned.requests_that_fit(512) == 256
