"""Which engine may have an earlier one's blocks, and what must leave them alone."""

import contextlib
import shutil
from unittest.mock import patch

import pytest
import torch

from kvkeeper.client import Client
from kvkeeper.integrations.vllm import memory
from kvkeeper.v1.errors import AlreadyExists, FailedPrecondition
from tests.vllm import models
from tests.vllm.engines import engine, generate, prompt_of

PROMPT = prompt_of(100, seed=1)
CACHED = 96


@pytest.fixture
def client(keeper):
    with Client(keeper.address) as client:
        yield client


@pytest.fixture(scope="module")
def answer(keeper, dense):
    """From an engine that has left the cache "filled" behind."""
    with engine(dense, keeper, "filled") as llm:
        ((tokens, _),) = generate(llm, [PROMPT])
    return tokens


def arena_after_warm_up(client, model, keeper, cache):
    with engine(model, keeper, cache, warm_up=True):
        pass
    with client.worker(cache) as worker:
        return worker.arena.clone()


def test_warm_up_changes_no_byte_of_the_arena(client, keeper, hybrid):
    with engine(hybrid, keeper, "warm-up") as llm:
        generate(llm, [PROMPT])
    with client.worker("warm-up") as worker:
        before = worker.arena.clone()
    assert torch.equal(arena_after_warm_up(client, hybrid, keeper, "warm-up"), before)
    with patch("vllm.v1.worker.gpu.warmup.preserve_serving_state", contextlib.nullcontext):
        unguarded = arena_after_warm_up(client, hybrid, keeper, "warm-up")
    assert not torch.equal(unguarded, before)


def test_the_same_weights_in_another_folder_start_warm(keeper, dense, answer, tmp_path):
    with engine(str(shutil.copytree(dense, tmp_path / "moved")), keeper, "filled") as llm:
        assert generate(llm, [PROMPT]) == [(answer, CACHED)]


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_other_batch_limits_start_warm(request, client, keeper, kind):
    model, cache = request.getfixturevalue(kind), f"limits-{kind}"
    with engine(model, keeper, cache) as llm:
        ((tokens, _),) = generate(llm, [PROMPT])
        warm = generate(llm, [PROMPT])
    assert warm[0][0] == tokens
    assert warm[0][1] > 0
    for requests, batch_tokens in (8, 192), (2, 64):
        limits = {"max_num_seqs": requests, "max_num_batched_tokens": batch_tokens}
        with engine(model, keeper, cache, **limits) as llm:
            assert generate(llm, [PROMPT]) == warm
        config = client.get_cache(cache).config
        assert (config.max_requests, config.max_batch_tokens) == (requests, batch_tokens)


@pytest.mark.parametrize(
    ("part", "flags", "environment"),
    [
        ("weights", {}, {}),
        ("model", {"hf_overrides": {"rms_norm_eps": 0.1}}, {}),
        ("model", {"max_model_len": 128}, {}),
        ("weights, dtype", {"dtype": "bfloat16"}, {}),
        ("hashing", {"prefix_caching_hash_algo": "sha256_cbor"}, {}),
        ("hashing", {}, {"PYTHONHASHSEED": "7"}),
    ],
)
def test_another_engine_is_refused_by_what_differs(
    client, keeper, dense, answer, tmp_path, monkeypatch, part, flags, environment
):
    model = models.write_dense(tmp_path, seed=1) if part == "weights" else dense
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    index = client.index("filled")
    with (
        pytest.raises(FailedPrecondition, match=rf"differs in: {part}\."),
        engine(model, keeper, "filled", **flags),
    ):
        pass
    assert client.index("filled") == index != []


def test_another_layout_is_refused(keeper, dense, answer):
    supported = "vllm.v1.executor.abstract.Executor.get_supported_kv_cache_layouts"
    with (
        patch(supported, return_value=[["BLHNC"]]),  # The CPU back end has a single one.
        pytest.raises(FailedPrecondition, match=r"differs in: layout\."),
        engine(dense, keeper, "filled"),
    ):
        pass


def test_another_block_size_is_refused(keeper, dense, answer):
    with (
        pytest.raises(AlreadyExists, match="num_blocks"),
        engine(dense, keeper, "filled", block_size=64),
    ):
        pass


def test_a_second_engine_leaves_the_first_alone(client, keeper, dense, answer, monkeypatch):
    monkeypatch.setattr(memory, "HANDOVER_SECONDS", 0.2)
    with (
        client.worker("filled"),
        pytest.raises(FailedPrecondition, match="another engine is using cache 'filled'"),
        engine(dense, keeper, "filled"),
    ):
        pass


def test_resetting_the_prefix_cache_drops_the_index(client, keeper, dense):
    with engine(dense, keeper, "reset") as llm:
        generate(llm, [prompt_of(40, seed=2)])
        assert client.index("reset")
        assert llm.reset_prefix_cache()
        assert not client.index("reset")
        generate(llm, [PROMPT])
    assert [entry.num_tokens for entry in client.index("reset")] == [32, 64, 96]


def test_blocks_of_updated_weights_are_never_published(client, keeper, dense, tmp_path):
    other = models.write_dense(tmp_path, seed=1)
    with engine(dense, keeper, "update") as llm:
        ((first, _),) = generate(llm, [PROMPT])
        llm.collective_rpc("reload_weights", kwargs={"weights_path": other})
        assert not client.index("update")
        generate(llm, [prompt_of(40, seed=2)])
        llm.reset_prefix_cache()
        assert generate(llm, [PROMPT]) != [(first, 0)]
        assert not client.index("update")

        llm.collective_rpc("reload_weights", kwargs={"weights_path": dense})
        llm.reset_prefix_cache()
        assert generate(llm, [PROMPT]) == [(first, 0)]
    assert len(client.index("update")) == 3
