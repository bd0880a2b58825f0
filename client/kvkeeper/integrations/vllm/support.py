"""Which versions and features of vLLM run on kvkeeper. The others are refused at start-up."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvkeeper.v1.errors import InvalidArgument

if TYPE_CHECKING:
    from vllm.config import VllmConfig

VERSIONS = ("0.36.0",)


def unsupported(what: str) -> InvalidArgument:
    return InvalidArgument(f"kvkeeper does not support {what}")


def check_version(version: str) -> None:
    if version.partition("+")[0] not in VERSIONS:
        raise unsupported(f"vLLM {version}: install {' or '.join(VERSIONS)}")


def check_features(config: VllmConfig) -> None:
    from vllm.platforms import current_platform

    model, cache = config.model_config, config.cache_config
    parallel, scheduler = config.parallel_config, config.scheduler_config
    executor, algorithm = parallel.distributed_executor_backend, cache.prefix_caching_hash_algo
    features = {
        f"the platform {current_platform.device_name}": not (
            current_platform.is_cuda() or current_platform.is_cpu()
        ),
        "the standalone CPU model runner": current_platform.uses_standalone_cpu_model_runner(),
        f"--distributed-executor-backend {executor}": executor not in ("uni", "mp"),
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
        "--data-parallel-size": parallel.data_parallel_size > 1,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--enable-dbo": parallel.enable_dbo,
        "--speculative-config": config.speculative_config,
        "--scheduler-cls": scheduler.scheduler_cls,
        "--worker-extension-cls": parallel.worker_extension_cls,
        "encoder-decoder models": model.is_encoder_decoder,
        "diffusion models": model.is_diffusion,
        # These allocate, free or write KV memory outside of a step.
        "--enable-extensible-kv-cache": cache.enable_extensible_kv_cache,
        "--enable-sleep-mode": model.enable_sleep_mode,
        "--enable-fault-tolerance": parallel.enable_fault_tolerance,
        "--kv-transfer-config and --kv-offloading-size": config.kv_transfer_config,
        "HiSparse": config.attention_config.hisparse_config,
        "ReplaySSM and RecoverSSM": cache.use_replayssm or cache.use_kda_recoverssm,
        # With these, a hash may not name the same bytes after a restart. An adapter is hashed by
        # its name, and a request preempted in its own step leaves hashes on blocks it never wrote.
        "--enable-lora": config.lora_config,
        "--scheduling-policy priority": scheduler.policy == "priority",
        f"--prefix-caching-hash-algo {algorithm}": not algorithm.startswith("sha256"),
    }
    if used := [name for name, is_on in features.items() if is_on]:
        raise unsupported(f"vLLM with {'; '.join(used)}")
