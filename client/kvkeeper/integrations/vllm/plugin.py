"""The entry point that vLLM loads. It does nothing unless --additional-config names kvkeeper."""

import functools
import os
from importlib.metadata import version
from typing import Any

from kvkeeper.integrations.vllm.settings import KEY, WORKER_KEY, Settings
from kvkeeper.integrations.vllm.support import check_features, check_version

_GRACE_PERIOD = "VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS"


def register() -> None:
    from vllm.engine.arg_utils import EngineArgs

    create = EngineArgs.create_engine_config

    @functools.wraps(create)
    def create_engine_config(arguments: Any, *args: Any, **kwargs: Any) -> Any:
        additional = getattr(arguments, "additional_config", None)
        if not (isinstance(additional, dict) and KEY in additional):
            return create(arguments, *args, **kwargs)
        check_version(version("vllm"))
        if arguments.enable_extensible_kv_cache is None:  # On CUDA, vLLM would turn it on.
            arguments.enable_extensible_kv_cache = False
        config = create(arguments, *args, **kwargs)
        _switch_on(config)
        return config

    EngineArgs.create_engine_config = create_engine_config


def _switch_on(config: Any) -> None:
    from vllm import envs

    check_features(config)
    Settings.of(config)
    parallel, scheduler = config.parallel_config, config.scheduler_config
    config.additional_config = config.additional_config | {WORKER_KEY: parallel.worker_cls}
    parallel.worker_cls = f"{__package__}.worker.create_worker"
    kind = "AsyncScheduler" if scheduler.async_scheduling else "Scheduler"
    scheduler.scheduler_cls = f"{__package__}.scheduler.{kind}"
    # Unless this is set, a SIGTERM kills the engine at once, before its workers can detach.
    os.environ.setdefault(_GRACE_PERIOD, str(getattr(envs, _GRACE_PERIOD)))
