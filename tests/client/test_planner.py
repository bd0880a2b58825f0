"""Plans, against figures worked out from each model's published sizes and against transformers."""

import json
from pathlib import Path
from random import Random

import pytest
from click.testing import CliRunner
from google.protobuf.json_format import ParseDict

from kvkeeper.cli.plan import plan as plan_command
from kvkeeper.client import StepResult
from kvkeeper.client.batcher import Batcher
from kvkeeper.client.planner import plan
from kvkeeper.client.planner.families import FAMILIES
from kvkeeper.config.resolve import resolve
from kvkeeper.v1.config_pb2 import STATE_KIND_CONV, CacheConfig
from kvkeeper.v1.errors import InvalidArgument, NotFound, ResourceExhausted

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
MODELS = Path(__file__).parents[1] / "models"


def model(name, **changes):
    return json.loads((MODELS / f"{name}.json").read_text()) | changes


def small(name, **options):
    return plan(model(name), num_blocks=100, **options)


def layers(planned):
    return [list(group.layers) for group in planned.config.groups]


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


def test_a_hybrids_blocks_grow_until_a_page_holds_a_state():
    planned = small("qwen3-next-80b")
    # A state takes 536 tokens' room, and kernel blocks are 16 tokens.
    assert {group.block_size for group in planned.config.groups} == {544}
    assert [len(names) for names in layers(planned)] == [12] * 4
    assert [group.backend for group in planned.config.groups] == ["gdn"] * 3 + ["flash_attn"]
    assert planned.group_padding(planned.config.groups[0]) == pytest.approx(8 / 544)
    assert planned.padding(544) == pytest.approx(3 / 4 * 8 / 544)


def test_a_given_block_size_is_kept_and_attention_pages_are_padded():
    planned = small("qwen3-next-80b", block_size=64)
    assert planned.group_padding(planned.config.groups[-1]) == pytest.approx(1 - 64 / 536)


def tokens_hit_by_a_repeat(config, length):
    batcher = Batcher(config)
    for name in "ab":
        batcher.add(name, range(length), 1)
        while batch := batcher.schedule():
            batcher.complete(StepResult(0, {}, b""), [[1]] * len(batch.work))
    return batcher.counts.prefix_hit_tokens


@pytest.mark.parametrize(
    ("name", "options", "hit"),
    [
        ("qwen3-next-80b", {"max_model_len": 512}, 256),
        ("qwen3-next-80b", {"max_model_len": 560}, 272),
        ("qwen3-next-80b", {"max_model_len": 1088}, 544),
        ("qwen3-next-80b", {"max_model_len": 1024, "decode_context_parallel": 4}, 512),
        ("qwen3-next-80b", {"max_model_len": 512, "kernel_block_size": 96}, 192),
        ("mamba2-codestral-7b", {"max_model_len": 256}, 128),
        ("llama-3.1-8b", {"max_model_len": 24}, 16),
        ("llama-3.1-8b", {"max_model_len": 16}, 8),
    ],
)
def test_a_fitted_block_can_be_hit_within_the_context(name, options, hit):
    planned = small(name, **options)
    assert planned.shortest_hit == tokens_hit_by_a_repeat(planned.config, hit + 1) == hit


def test_states_that_are_never_cached_keep_the_block_with_least_padding():
    planned = small("qwen3-next-80b", max_model_len=512, state_mode="per_request")
    assert (planned.config.groups[0].block_size, planned.shortest_hit) == (544, 0)


FP8_SCHEME = {"type": "float", "num_bits": 8, "dynamic": False}


@pytest.mark.parametrize("name", ["llama-3.1-8b", "gemma-3-27b"], ids=["text", "multimodal"])
@pytest.mark.parametrize(
    ("stated", "dtype"),
    [
        ({"quantization_config": {"kv_cache_scheme": FP8_SCHEME}}, "float8_e4m3fn"),
        ({"compression_config": {"kv_cache_scheme": FP8_SCHEME}}, "float8_e4m3fn"),
        ({"quantization_config": {"kv_cache_quant_algo": "FP8"}}, "float8_e4m3fn"),
        ({"quantization_config": {"quant_method": "fp8", "kv_cache_scheme": None}}, "bfloat16"),
    ],
)
def test_a_checkpoint_chooses_its_kv_dtype_unless_one_is_given(name, stated, dtype):
    plans = (plan(model(name, **stated), num_blocks=2, kv_dtype=given) for given in ("", "fp16"))
    assert [planned.config.groups[0].attention.dtype for planned in plans] == [dtype, "float16"]


@pytest.mark.parametrize("stated", [{}, {"quantization_config": {"quant_method": "modelopt"}}])
def test_an_older_modelopt_checkpoint_chooses_it_in_a_file_of_its_own(tmp_path, stated):
    (tmp_path / "config.json").write_text(json.dumps(model("llama-3.1-8b") | stated))
    quantization = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(quantization))
    assert plan(tmp_path, num_blocks=2).bytes_per_token == 64 * KIB


def test_uneven_layer_counts_are_grouped_with_little_padding():
    planned = small("gemma-3-27b")
    assert layers(planned)[-1] == [f"layers.{i}" for i in range(5, 62, 6)]
    assert planned.padding(131072) < 0.01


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


@pytest.mark.parametrize("name", ["llama-3.1-8b", "qwen3-next-80b", "mamba2-codestral-7b"])
def test_the_budget_is_filled_but_never_passed(name):
    planned = plan(model(name), 0.5, free_bytes=80 * GIB)
    larger = plan(model(name), num_blocks=planned.config.num_blocks + 1)
    assert planned.config.arena_bytes < planned.total_bytes <= 40 * GIB < larger.total_bytes


def test_pipeline_stages_split_the_layers_and_agree_on_blocks_and_groups():
    stages = [
        plan(model("gemma-3-27b"), "8GiB", pipeline_parallel=4, pipeline_rank=rank)
        for rank in range(4)
    ]
    held = [sorted(int(n[7:]) for names in layers(stage) for n in names) for stage in stages]
    assert held == [list(range(*ends)) for ends in [(0, 15), (15, 31), (31, 47), (47, 62)]]
    shapes = {
        (stage.config.num_blocks, *(group.attention.window for group in stage.config.groups))
        for stage in stages
    }
    assert len(shapes) == 1
    assert 7.9 * GIB < max(stage.total_bytes for stage in stages) <= 8 * GIB


@pytest.mark.parametrize(
    ("name", "options", "blocks"),
    [
        ("llama-3.1-8b", {}, 256),
        ("llama-3.1-8b", {"decode_context_parallel": 2, "prefill_context_parallel": 2}, 64),
        ("gpt-oss-120b", {}, 256 + 9),
        ("qwen3-next-80b", {}, 8 + 3 * 2),
        ("qwen3-next-80b", {"state_mode": "per_request", "max_drafts": 2}, 8 + 3 * 3),
    ],
)
def test_requests_fit_by_the_blocks_that_they_hold(name, options, blocks):
    plans = [plan(model(name), num_blocks=10 * blocks + null, **options) for null in (0, 1)]
    assert [planned.requests_that_fit(4096) for planned in plans] == [9, 10]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_gives_one_plan_however_it_is_saved(tmp_path, encoding):
    file, values = tmp_path / "config.json", model("nemotron-h-8b")
    file.write_text(json.dumps(values))
    expected = plan(tmp_path, num_blocks=9)
    resaved = dict(reversed(values.items())) | {"transformers_version": "9"}
    file.write_text(json.dumps(resaved, indent="\t"), encoding=encoding, newline="\r\n")
    assert plan(str(file), num_blocks=9) == expected


def test_other_weights_dtypes_and_shards_get_other_fingerprints():
    variants = [{}, {"kv_dtype": "fp8"}, {"kv_dtype": "fp8", "dtype": "fp16"}]
    variants += [{"tensor_parallel": 2, "tensor_rank": rank} for rank in (0, 1)]
    plans = [small("llama-3.1-8b", **options) for options in variants]
    for changes in ({"_name_or_path": "a/tuned-copy"}, {"rope_theta": 1}):
        plans.append(plan(model("llama-3.1-8b", **changes), num_blocks=2))
    fingerprints = [planned.config.model_fingerprint for planned in plans]
    assert len(set(fingerprints)) == len(plans)
    assert small("llama-3.1-8b", max_requests=1).config.model_fingerprint == fingerprints[0]


def test_a_folders_fingerprint_follows_its_weights_and_not_their_times(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(model("llama-3.1-8b")))
    fingerprints = []
    for seed in (0, 1, 0):
        (tmp_path / "model.safetensors").write_bytes(bytes(4096) + Random(seed).randbytes(MIB))
        fingerprints.append(plan(tmp_path, num_blocks=2).config.model_fingerprint)
    assert fingerprints[0] == fingerprints[2] != fingerprints[1]


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"model_type": "deepseek_v32"}, {}, "'deepseek_v32'"),
        ({"model_type": None}, {}, "no model_type"),
        ({"model_type": "bert", "is_decoder": True}, {}, "is_decoder"),
        ({"add_cross_attention": True}, {}, "add_cross_attention"),
        ({"is_causal": False}, {}, "is_causal"),
        ({"quantization_config": {"kv_cache_quant_algo": "NVFP4"}}, {}, "algo.*NVFP4"),
        ({"quantization_config": {"kv_cache_scheme": FP8_SCHEME | {"type": "int"}}}, {}, "scheme"),
        ({"quantization_config": "fp8"}, {}, "quantization_config"),
        ({"layer_types": ["chunked_attention"] * 32}, {}, "chunked_attention"),
        ({"layer_types": ["full_attention"]}, {}, "1 layer_types"),
        ({"num_hidden_layers": "32"}, {}, "num_hidden_layers"),
        ({"num_key_value_heads": 1.5}, {}, "num_key_value_heads"),
        ({"hidden_size": None}, {}, "no hidden_size"),
        ({"torch_dtype": None}, {}, "no dtype"),
        ({}, {"dtype": "fp8"}, "dtype"),
        ({}, {"tensor_parallel": 3}, "does not divide"),
        ({}, {"tensor_parallel": 0}, "tensor_parallel"),
        ({}, {"pipeline_rank": 1}, "pipeline_rank"),
        ({}, {"pipeline_parallel": 33}, "32 layers"),
        ({}, {"max_drafts": -1}, "max_drafts"),
        ({}, {"state_mode": "all"}, "state_mode"),
        ({}, {"memory": "1GiB"}, "either memory or num_blocks"),
    ],
)
def test_what_cannot_be_planned_is_refused_by_name(changes, options, cause):
    with pytest.raises(InvalidArgument, match=cause):
        plan(model("llama-3.1-8b", **changes), num_blocks=2, **options)


def test_any_value_in_any_field_gives_a_plan_or_a_refusal():
    outcomes = set()
    for name in ("gemma-3n-e4b", "deepseek-v3", "nemotron-h-8b", "granite-4.0-h-tiny"):
        for field in model(name):
            for value in (None, 0, -1, 1, 2**32 - 1, float("nan"), "x", [[]], {"a": 1}):
                try:
                    outcomes.add(type(plan(model(name, **{field: value}), num_blocks=2)).__name__)
                except (InvalidArgument, ResourceExhausted) as refusal:
                    outcomes.add(type(refusal).__name__)
    assert outcomes == {"Plan", "InvalidArgument", "ResourceExhausted"}


def test_a_missing_or_broken_file_is_named(tmp_path):
    with pytest.raises(NotFound, match=r"config\.json"):
        plan(tmp_path, "1GiB")
    with pytest.raises(NotFound, match="no file or folder"):
        plan(str(tmp_path / "typo"), "1GiB")
    (tmp_path / "config.json").write_text('{\n"model_type": "llama"\n"a": 1}')
    with pytest.raises(InvalidArgument, match=r"not valid JSON.*line 3"):
        plan(tmp_path, "1GiB")


def test_too_little_memory_is_told_what_it_needs():
    with pytest.raises(ResourceExhausted, match=r"memory is 40 B.* needs [\d.]+ MiB"):
        plan(model("llama-3.1-8b"), "40")


def test_a_server_makes_the_planned_cache(rig):
    planned = plan(model("gemma-3n-e4b"), "16MiB", max_model_len=256, kv_dtype="fp8")
    worker = rig(planned.config, model_fingerprint=planned.config.model_fingerprint).worker
    assert worker.config == planned.config
    assert worker.kv["layers.0"].shape == (2, planned.config.num_blocks, 16, 2, 256)
    assert worker.kv["layers.34"].data_ptr() == worker.kv["layers.19"].data_ptr()


def run_plan(name, *arguments):
    result = CliRunner().invoke(plan_command, [str(MODELS / f"{name}.json"), *arguments])
    assert result.exit_code == 0, result.output
    return result.output


def test_the_command_prints_figures_and_groups():
    table = run_plan("qwen3-next-80b", "--num-blocks", "1401", "--length", "4096")
    for text in ("24 KiB", "1,401 of 544 tokens", "100 of 4,096 tokens", "32x128x128", "1.5%"):
        assert text in table


def test_the_command_says_when_the_given_options_allow_no_hit():
    flags = "--num-blocks", "9", "--max-model-len", "64"
    assert "no prefix" in run_plan("llama-3.1-8b", *flags, "--block-size", "64")
    assert "no prefix" not in run_plan("llama-3.1-8b", *flags)


def test_the_commands_json_holds_a_config_ready_to_create():
    flags = "--memory 40GiB --backend flashinfer --graph-sizes 8,1 --micro-batches 2 --json"
    printed = json.loads(run_plan("llama-3.1-8b", *flags.split()))
    config = ParseDict(printed["config"], CacheConfig())
    assert resolve(config) == config
    assert (config.layout, config.graph_sizes) == ("flashinfer_nhd", [1, 8])
    assert config.micro_batching.parts == 2
    assert printed["num_blocks"] == (40 * GIB - printed["overhead_bytes"]) // (2 * MIB)
