"""python -m benchmarks.gpu [--rehearse] [--logs FOLDER] [PART...]"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rich.markup import escape

from benchmarks.gpu import parts
from benchmarks.gpu.report import REHEARSAL_VARIABLE
from benchmarks.gpu.runner import GRACE_SECONDS, run
from benchmarks.timing import show

SECONDS = 8 * 60 - 4 * GRACE_SECONDS
_DESCRIBE = """
from kvkeeper.server.devices import open_device
device = open_device("cuda")
import torch, triton
print(f"{device.description}, torch {torch.__version__}, Triton {triton.__version__}")
"""


def _describe_gpu():
    """In another process, so that this one holds nothing on the GPU."""
    command = sys.executable, "-c", _DESCRIBE
    found = subprocess.run(command, capture_output=True, text=True, timeout=120)
    if found.returncode:
        reason = found.stderr.strip().rpartition("\n")[2].partition(": ")[2]
        sys.exit(f"There is no GPU to use ({reason}), so nothing was checked. Try --rehearse.")
    return found.stdout.strip()


def _options():
    names = [part.name for part in (*parts.alone(False), *parts.together(False))]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(names))
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, without figures")
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="for each part's output")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(names):
        parser.error(f"{', '.join(sorted(unknown))}: the parts are {', '.join(names)}")
    options.parts = options.parts or names
    return options


def main():
    deadline, options = time.monotonic() + SECONDS, _options()
    rehearse = options.rehearse
    title = "A rehearsal on the CPU. It says nothing about a GPU." if rehearse else _describe_gpu()
    logs = options.logs or Path(tempfile.mkdtemp(prefix="kvkeeper-gpu-check-"))
    logs.mkdir(parents=True, exist_ok=True)
    print(f"{title}\nLogs go to {logs}", flush=True)
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ |= {
        REHEARSAL_VARIABLE: "1" if rehearse else "",
        "KVKEEPER_DEVICE": "cpu" if rehearse else "cuda",
        "KVKEEPER_KERNELS": "triton" if rehearse else "auto",
        "KVKEEPER_DISCOVERY": "0",
        "OMP_NUM_THREADS": "1",
        "PYTHONUNBUFFERED": "1",
    }
    if rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    def results(part):
        if part.name not in options.parts:
            return []
        if not rehearse:
            return run(part, logs, deadline)
        rows = run(part._replace(seconds=SECONDS), logs, float("inf"))
        return [row._replace(verdict=row.verdict.replace("passed", "rehearsed")) for row in rows]

    rows = [row for part in parts.alone(rehearse) for row in results(part)]
    checks = parts.together(rehearse)
    with ThreadPoolExecutor(1 if rehearse else len(checks)) as pool:
        rows += [row for found in pool.map(results, checks) for row in found]
    show(title, ("What", "Result", "Target", ""), (map(escape, row) for row in rows))
    sys.exit(any(row.verdict in ("FAILED", "missed") for row in rows))


main()
