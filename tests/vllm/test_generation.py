"""vLLM says the same with kvkeeper as without."""

from unittest.mock import patch

import pytest
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.worker.gpu.block_table import BlockTables

from kvkeeper.client import Client
from tests.vllm.engines import engine, generate, prompt_of
from tests.vllm.models import SMOLLM


def two_rounds(llm):
    shared = prompt_of(70, seed=0)
    first = [shared + prompt_of(extra, seed=extra) for extra in (3, 15, 22)] + [prompt_of(58, 9)]
    preempt = Scheduler._preempt_request
    with patch.object(Scheduler, "_preempt_request", autospec=True, side_effect=preempt) as spy:
        results = generate(llm, first, 14) + generate(llm, [shared + prompt_of(9, seed=5)], 3)
    return results, spy.call_count


@pytest.mark.parametrize(
    ("kind", "asynchronous"), [("dense", True), ("hybrid", False), ("hybrid", True)]
)
def test_greedy_tokens_are_equal_with_hits_and_preemption(keeper, hybrid, kind, asynchronous):
    model, blocks = (SMOLLM, 8) if kind == "dense" else (hybrid, 16)
    flags = {"num_gpu_blocks_override": blocks, "max_model_len": 128, "asynchronous": asynchronous}
    with engine(model, **flags) as llm:
        expected = two_rounds(llm)
    with (
        engine(model, keeper, f"equal-{kind}-{asynchronous}", **flags) as llm,
        patch.object(BlockTables, "gather_block_tables", side_effect=AssertionError),
        patch.object(BlockTables, "compute_slot_mappings", side_effect=AssertionError),
    ):
        assert llm.llm_engine.vllm_config.scheduler_config.async_scheduling == asynchronous
        results, preemptions = two_rounds(llm)
    assert (results, preemptions) == expected
    assert preemptions
    assert any(cached for _, cached in results)
    assert len({token for tokens, _ in results for token in tokens}) > 10


def test_a_hybrid_runs_without_prefix_caching(keeper, hybrid):
    prompts = [prompt_of(100, seed=1), prompt_of(20, seed=2)]
    with engine(hybrid, enable_prefix_caching=False) as llm:
        expected = generate(llm, prompts)
    with engine(hybrid, keeper, "uncached", enable_prefix_caching=False) as llm:
        assert generate(llm, prompts) == expected
    with Client(keeper.address) as client:
        assert not client.index("uncached")
