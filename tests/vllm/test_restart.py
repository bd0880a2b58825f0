"""A real `vllm serve` is killed, and its successor starts warm."""

import itertools

import pytest

from kvkeeper.client import Client
from kvkeeper.demo.server_process import ServerProcess
from tests.vllm.engines import engine, generate, prompt_of
from tests.vllm.models import SMOLLM
from tests.vllm.serving import VllmServe

FLAGS = "--max-model-len=512", "--max-num-seqs=4", "--max-num-batched-tokens=128", "--block-size=32"
ANSWER_TOKENS = 12


@pytest.mark.timeout(900)
@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_the_prefix_cache_survives_a_kill_in_mid_generation(keeper, hybrid, kind):
    model, flags = SMOLLM, [*FLAGS, "--kv-cache-memory-bytes=64M"]
    if kind == "hybrid":
        model, flags = hybrid, [*flags, "--skip-tokenizer-init"]
    # The first prompt lies in the blocks that warm-up would overwrite.
    finished, interrupted = prompt_of(300, seed=1), prompt_of(140, seed=2)
    options = {"keepers": [keeper.address], "cache": f"restart-{kind}"}

    with VllmServe(model, *flags, **options) as vllm:
        before = vllm.complete(finished, ANSWER_TOKENS)
        assert before.usage.prompt_tokens_details.cached_tokens == 0
        stream = vllm.complete(interrupted, 300, stream=True)
        tokens = (token for chunk in stream for token in chunk.choices[0].token_ids)
        started = list(itertools.islice(tokens, ANSWER_TOKENS))
        vllm.kill()

    with Client(keeper.address) as client:
        config = client.get_cache(options["cache"]).config
    (block_size,) = {group.block_size for group in config.groups}
    assert block_size <= 64

    # The existing arena fixes the block count, whatever the budget is now.
    with VllmServe(model, *flags, "--kv-cache-memory-bytes=96M", **options) as vllm:
        for prompt, answer in ((finished, before.choices[0].token_ids), (interrupted, started)):
            after = vllm.complete(prompt, ANSWER_TOKENS)
            completed = len(prompt) // block_size * block_size
            assert after.usage.prompt_tokens_details.cached_tokens == completed
            assert after.choices[0].token_ids == answer


@pytest.mark.timeout(900)
def test_each_tensor_parallel_rank_has_its_own_server(keeper, dense):
    prompt = prompt_of(100, seed=3)
    with engine(dense) as llm:
        ((answer, _),) = generate(llm, [prompt], ANSWER_TOKENS)
    flags = (
        *FLAGS,
        "--kv-cache-memory-bytes=4M",
        "--skip-tokenizer-init",
        "--tensor-parallel-size=2",
    )
    with ServerProcess("--device", "cpu") as second:
        keepers = keeper.address, second.address
        with VllmServe(dense, *flags, keepers=keepers, cache="ranks") as vllm:
            assert vllm.complete(prompt, ANSWER_TOKENS).choices[0].token_ids == answer
        with Client(keepers[0]) as one, Client(keepers[1]) as other:
            assert one.index("ranks") == other.index("ranks") != []
            assert other.get_cache("ranks").config.groups[0].attention.num_kv_heads == 1
