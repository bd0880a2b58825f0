"""vLLM's whole engine inside the test's process."""

import contextlib
import os
import random
from unittest.mock import patch

from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.platforms.cpu import CpuPlatform

from tests.vllm.models import VOCABULARY

_DEFAULTS = {
    "worker_cls": "tests.vllm.on_cpu.Worker",
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "disable_log_stats": True,
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 96,
    "block_size": 32,
    "kv_cache_memory_bytes": 4 << 20,
}


@contextlib.contextmanager
def engine(model, keeper=None, cache="vllm", *, asynchronous=False, warm_up=False, **flags):
    """With `keeper`, it runs on kvkeeper."""
    if keeper:
        flags["additional_config"] = {"kvkeeper": {"cache": cache, "servers": [keeper.address]}}
    update = CpuPlatform.check_and_update_config

    def update_but_keep_asynchronous(_, config):  # It is the default on a GPU only.
        update(config)
        config.scheduler_config.async_scheduling = asynchronous

    with (
        patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"),
        patch.object(CpuPlatform, "check_and_update_config", update_but_keep_asynchronous),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(cleanup_dist_env_and_memory)
        llm = LLM(
            model,
            compilation_config={"mode": 0, "custom_ops": ["none"]},
            kernel_config={"enable_jit_warmup": warm_up},
            **_DEFAULTS | flags,
        )
        stack.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


def prompt_of(length, seed):
    return random.Random(seed).choices(range(3, VOCABULARY), k=length)


def generate(llm, prompts, max_tokens=4):
    """Each prompt's greedy tokens, and how many of its own tokens were cached."""
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    results = llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)
    return [(list(result.outputs[0].token_ids), result.num_cached_tokens) for result in results]
