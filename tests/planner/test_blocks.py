"""Block sizes, groups, and how many blocks a budget holds."""

import pytest

from kvkeeper.client import StepResult
from kvkeeper.client.batcher import Batcher
from kvkeeper.client.planner import plan
from kvkeeper.v1.errors import ResourceExhausted
from tests.planner.support import GIB, layers, model, small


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


def test_uneven_layer_counts_are_grouped_with_little_padding():
    planned = small("gemma-3-27b")
    assert layers(planned)[-1] == [f"layers.{i}" for i in range(5, 62, 6)]
    assert planned.padding(131072) < 0.01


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


def test_too_little_memory_is_told_what_it_needs():
    with pytest.raises(ResourceExhausted, match=r"memory is 40 B.* needs [\d.]+ MiB"):
        plan(model("llama-3.1-8b"), "40")


def test_a_server_makes_the_planned_cache(rig):
    planned = plan(model("gemma-3n-e4b"), "16MiB", max_model_len=256, kv_dtype="fp8")
    worker = rig(planned.config, model_fingerprint=planned.config.model_fingerprint).worker
    assert worker.config == planned.config
    assert worker.kv["layers.0"].shape == (2, planned.config.num_blocks, 16, 2, 256)
    assert worker.kv["layers.34"].data_ptr() == worker.kv["layers.19"].data_ptr()
