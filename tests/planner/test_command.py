"""What `kvkeeper plan` prints."""

import json

from click.testing import CliRunner
from google.protobuf.json_format import ParseDict

from kvkeeper.cli.main import main
from kvkeeper.config.resolve import resolve
from kvkeeper.v1.config_pb2 import CacheConfig
from tests.planner.support import GIB, MIB, MODELS


def run_plan(name, *arguments):
    result = CliRunner().invoke(main, ["plan", str(MODELS / f"{name}.json"), *arguments])
    assert result.exit_code == 0, result.output
    return result.output


def test_the_command_prints_figures_and_groups():
    table = run_plan("qwen3-next-80b", "--num-blocks", "1401", "--length", "4096")
    for text in ("24 KiB", "1,401 of 544 tokens", "100 of 4,096 tokens", "32x128x128", "1.5%"):
        assert text in table


def test_the_command_says_when_the_given_options_allow_no_hit():
    flags = "--num-blocks", "9", "--max-model-len", "64"
    assert "no prefix" in run_plan("llama-3.1-8b", *flags, "--block-size", "64")
    assert "no prefix" not in run_plan("llama-3.1-8b", *flags)


def test_the_commands_json_holds_a_config_ready_to_create():
    flags = "--memory 40GiB --backend flashinfer --graph-sizes 8,1 --micro-batches 2 --json"
    printed = json.loads(run_plan("llama-3.1-8b", *flags.split()))
    config = ParseDict(printed["config"], CacheConfig())
    assert resolve(config) == config
    assert (config.layout, config.graph_sizes) == ("flashinfer_nhd", [1, 8])
    assert config.micro_batching.parts == 2
    assert printed["num_blocks"] == (40 * GIB - printed["overhead_bytes"]) // (2 * MIB)
