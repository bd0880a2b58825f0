"""A real vLLM engine around a tiny model, with its Triton launches stubbed out."""

import tempfile

import transformers
from triton.runtime.jit import KernelInterface
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from benchmarks.versus.workloads import BATCH_TOKENS, DRAFTS
from kvkeeper.integrations.vllm import cache_config_from

_SIZES = {
    "vocab_size": 512,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 1 << 17,
    "dtype": "bfloat16",
}


def _dense(layers):
    return transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"], num_hidden_layers=layers, **_SIZES
    )


def _hybrid():
    """Three Mamba2 groups and an attention group."""
    return transformers.GraniteMoeHybridConfig(
        architectures=["GraniteMoeHybridForCausalLM"],
        num_hidden_layers=8,
        layer_types=["mamba", "mamba", "mamba", "attention"] * 2,
        num_local_experts=0,
        num_experts_per_tok=0,
        shared_intermediate_size=32,
        mamba_n_heads=2,
        mamba_d_state=128,
        **_SIZES,
    )


_NGRAM = {"method": "ngram", "num_speculative_tokens": DRAFTS, "prompt_lookup_max": 2}
_MODELS = {
    "dense": (lambda: _dense(8), {}),
    "hybrid": (_hybrid, {"block_size": 256}),
    "drafts": (lambda: _dense(8), {"speculative_config": _NGRAM}),
    "long": (lambda: _dense(1), {"max_model_len": 1 << 17, "max_num_seqs": 64}),
}


class Engine:
    def __init__(self, model):
        KernelInterface.__getitem__ = lambda kernel, grid: _no_launch
        write, options = _MODELS[model]
        defaults = {"block_size": 32, "max_model_len": 4096, "max_num_seqs": 1024}
        with tempfile.TemporaryDirectory() as folder:
            write().save_pretrained(folder)
            self.config = EngineArgs(
                folder,
                load_format="dummy",
                skip_tokenizer_init=True,
                enforce_eager=True,
                async_scheduling=False,
                enable_prefix_caching=True,
                max_num_batched_tokens=BATCH_TOKENS,
                kv_cache_memory_bytes=1 << 30,
                worker_cls="tests.vllm.on_cpu.Worker",
                kernel_config={"enable_jit_warmup": False},
                compilation_config={"custom_ops": ["none"]},
                **(defaults | options),
            ).create_engine_config()
            self._core = EngineCore(self.config, UniProcExecutor, False)
        self.runner = self._core.model_executor.driver_worker.worker.model_runner
        self.hasher = self._core.request_block_hasher
        self.max_model_len = self.config.model_config.max_model_len
        self.cache_config = cache_config_from(self.runner.kv_cache_config, self.config)

    def new_scheduler(self):
        first = self._core.scheduler
        block_size, hash_size = resolve_kv_cache_block_sizes(first.kv_cache_config, self.config)
        return type(first)(
            vllm_config=self.config,
            kv_cache_config=first.kv_cache_config,
            structured_output_manager=first.structured_output_manager,
            block_size=block_size,
            hash_block_size=hash_size,
        )


def _no_launch(*arguments, **options):
    pass
