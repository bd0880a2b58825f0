"""What the planner reads from a checkpoint, its fingerprint, and what it refuses."""

import json
from random import Random

import pytest

from kvkeeper.client.planner import plan
from kvkeeper.v1.errors import InvalidArgument, NotFound, ResourceExhausted
from tests.planner.support import FP8_SCHEME, KIB, MIB, model, small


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
