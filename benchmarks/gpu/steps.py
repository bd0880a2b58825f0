"""The three step measures of `benchmarks.versus`, with our server and worker on the GPU."""

import os
import subprocess
import sys
from importlib.util import find_spec
from itertools import islice
from types import SimpleNamespace
from unittest import mock

from benchmarks.decoding import cache_config, decode_steps
from benchmarks.gpu.report import measured, sized, skipped
from benchmarks.timing import Spread
from benchmarks.versus.ours import Ours
from kvkeeper.client import Step
from kvkeeper.client.worker.worker import LAUNCHERS

_REQUESTS = sized(256, 1)
_TARGETS = {"worker": 10, "grpc": 3, "local": 5}
_OURS_ONLY = "CUDA_VISIBLE_DEVICES", "TRITON_INTERPRET", "PYTHONPATH"


def _decodes(config):
    """In the shape of `outputs_of`: every step but the last has a frame."""
    steps = decode_steps(config)
    admission, first = next(steps), next(steps)
    rows = {id_: list(row) for id_, row in admission.blocks.items()}
    for id_, more in first.blocks.items():
        rows[id_] = [old + new for old, new in zip(rows[id_], more, strict=True)]
    yield first._replace(admit=admission.admit, blocks=rows), False
    for number, step in enumerate(islice(steps, sized(320, 3))):
        yield step, number >= sized(20, 0)
    yield Step(release=list(rows)), False


def _alone(model):
    config = cache_config(_REQUESTS, 1000, 8, 3 * (model == "hybrid"), backends=("", "mamba2"))
    for launcher in LAUNCHERS:
        os.environ["KVKEEPER_LAUNCHER"] = launcher
        with (
            mock.patch("benchmarks.versus.ours.step_from", lambda step: step),
            Ours(SimpleNamespace(cache_config=config)) as ours,
        ):
            times = {name: Spread.of(ours.measure(name, _decodes(config))) for name in _TARGETS}
        result = ", ".join(f"{name} {spread.median:,.0f} µs" for name, spread in times.items())
        measured(f"Step measures, {model}, {launcher} launches", result)
    skipped("  against vLLM", "vLLM cannot be imported: ours alone, on ready steps")


def _beside_vllm(model):
    """vLLM's side runs as in the benchmark: on the CPU, without its launches."""
    ours_only = {name: os.environ[name] for name in _OURS_ONLY if name in os.environ}
    shell = subprocess.check_output(["bash", "-c", ". tests/vllm/env.sh && env -0"], text=True)
    os.environ.update(entry.split("=", 1) for entry in shell.split("\0") if entry)

    from benchmarks.versus.engine import Engine
    from benchmarks.versus.peer import Peer
    from benchmarks.versus.workloads import Workload, outputs_of

    engine = Engine(model)
    inputs = engine, Workload(model, model, _REQUESTS), 0
    with_hop, without_hop = Peer(engine).measure(outputs_of(*inputs))
    for name in _OURS_ONLY:
        del os.environ[name]
    os.environ |= ours_only
    with Ours(engine) as ours:
        for name, target in _TARGETS.items():
            time = Spread.of(ours.measure(name, outputs_of(*inputs))).median
            theirs = Spread.of(without_hop if name == "worker" else with_hop).median
            result = f"{time:,.0f} µs; vLLM {theirs:,.0f} µs: {theirs / time:.1f}x"
            measured(f"Step measure {name}, {model}", result, f"{target}x", theirs >= target * time)


if __name__ == "__main__":
    (_beside_vllm if find_spec("vllm") else _alone)(sys.argv[1])
