"""What is refused at start-up, before any process starts or any server is called."""

import re
from pathlib import Path
from unittest.mock import patch

import pytest
from vllm import EngineArgs

from kvkeeper.integrations import vllm as integration
from kvkeeper.integrations.vllm import cache_config_from, plugin
from kvkeeper.v1.errors import InvalidArgument
from tests.vllm.simulation import Simulation

ON = {"kvkeeper": {}}


def configure(model, additional_config, **flags):
    arguments = EngineArgs(
        model, skip_tokenizer_init=True, additional_config=additional_config, **flags
    )
    return arguments.create_engine_config()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("speculative_config", {"method": "ngram", "num_speculative_tokens": 2}),
        ("pipeline_parallel_size", 2),
        ("data_parallel_size", 2),
        ("enable_lora", True),
        ("scheduling_policy", "priority"),
        ("prefix_caching_hash_algo", "xxhash"),
        ("scheduler_cls", "vllm.v1.core.sched.scheduler.Scheduler"),
        ("worker_extension_cls", "builtins.dict"),
        ("kv_offloading_size", 1),
    ],
)
def test_a_feature_is_refused_by_its_flag(dense, name, value):
    with pytest.raises(InvalidArgument, match=f"does not support .*--{name.replace('_', '-')}"):
        configure(dense, ON, **{name: value})


def test_another_version_is_refused_only_when_switched_on(dense):
    with patch.object(plugin, "version", return_value="0.37.0"):
        with pytest.raises(InvalidArgument, match=r"vLLM 0\.37\.0: install 0\.36\.0"):
            configure(dense, ON)
        config = configure(dense, {})
    assert "kvkeeper" not in config.parallel_config.worker_cls
    assert config.scheduler_config.scheduler_cls is None


@pytest.mark.parametrize(
    ("settings", "ranks", "message"),
    [
        ({"server": "/a"}, 1, 'takes an object with "cache" and "servers"'),
        (True, 1, 'takes an object with "cache" and "servers"'),
        ({"cache": 1}, 1, "cache must be a string"),
        ({"servers": "/a"}, 1, "must list one address"),
        ({}, 2, "each of the 2 tensor-parallel ranks"),
        ({"servers": ["/a", "/a"]}, 2, "all different"),
    ],
)
def test_bad_settings_are_refused(dense, settings, ranks, message):
    with pytest.raises(InvalidArgument, match=message):
        configure(dense, {"kvkeeper": settings}, tensor_parallel_size=ranks)


def test_a_cache_of_another_kind_is_refused_by_its_manager(dense):
    from vllm.v1.core.single_type_kv_cache_manager import CrossAttentionManager

    simulation = Simulation(dense, ["full"])
    simulation.kv_cache_config.kv_cache_groups[0].manager_config = CrossAttentionManager.config()
    with pytest.raises(InvalidArgument, match=r"CrossAttentionManager, which layers\.0 needs"):
        cache_config_from(simulation.kv_cache_config, simulation.config)


def test_private_names_of_vllm_stay_in_one_file():
    private_name = re.compile(r"(?<!self)\._[a-z]|\bpatch\b|import _[a-z]")
    files = Path(integration.__file__).parent.glob("*.py")
    users = {
        file.name
        for file in files
        for line in file.read_text().replace("._replace(", "").splitlines()
        if private_name.search(line.partition("#")[0])
    }
    assert users == {"private.py"}
