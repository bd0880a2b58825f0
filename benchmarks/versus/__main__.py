"""python -m benchmarks.versus [--seed N] [--plot FILE] [MODEL...]"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import show, verdict

MODELS = "dense", "hybrid", "drafts", "long"
RESULTS = Path(__file__).parents[1] / "results.json"


def target(workload, measure, requests, **_):
    """How many times faster than vLLM we mean to be."""
    if measure == "grpc":
        return 3 if requests >= 256 else 2 if workload == "hybrid" else 1
    if measure == "local":
        return 5 if requests >= 256 else 2
    return 10 if measure == "worker" else 2


def _measure(model, seed):
    """In a process of its own: vLLM sets up one engine per process."""
    with tempfile.NamedTemporaryFile() as file:
        command = [sys.executable, "-m", "benchmarks.versus.one_model", model, str(seed), file.name]
        subprocess.run(command, check=True, env={"VLLM_LOGGING_LEVEL": "ERROR"} | os.environ)
        return json.load(file)


def _row(result):
    ratio, goal = result["peer_us"] / result["ours_us"], target(**result)
    times = (f"{result[key]:,.0f}" for key in ("ours_us", "ours_p99_us", "peer_us", "peer_p99_us"))
    names = (result[key] for key in ("measure", "workload", "requests"))
    return *names, *times, f"{ratio:.1f}x", f"{goal}x", verdict(ratio >= goal)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, help="also draw the ratios, with matplotlib")
    options = parser.parse_args()
    results = [r for model in options.models or MODELS for r in _measure(model, options.seed)]
    results.sort(key=lambda result: result["measure"], reverse=True)
    RESULTS.write_text(json.dumps(results, indent=1))
    columns = "Measure", "Workload", "Requests", "Ours", "p99", "vLLM", "p99", "Ratio", "Target", ""
    show(f"Median µs per step, seed {options.seed}", columns, map(_row, results))
    print("vLLM's kernel launches are stubbed out, which favours it.")
    print("It also prepares input ids, which favours us.")
    if options.plot:
        from benchmarks.versus.plot import draw

        draw(results, target, options.plot)


if __name__ == "__main__":
    main()
