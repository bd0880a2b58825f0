"""Runs a part in processes of its own, so that no crash or hang stops the others."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu.report import Row, rows_in

ROOT = Path(__file__).parents[2]
GRACE_SECONDS = 3
_TEST_COUNTS = re.compile(r"^(\d+ \w+(?:, \d+ \w+)*) in [\d.]+s", re.MULTILINE)
_SANITIZER_ERRORS = re.compile(r"ERROR SUMMARY: [1-9]\d* errors?")


class Part(NamedTuple):
    name: str
    command: Sequence[str]
    seconds: float
    what: str = ""
    """What a check shows. A measurement has none, and prints its own rows."""
    variables: Mapping[str, str] = {}


def run(part, logs, deadline):
    """Returns the part's rows, with those that it printed before a failure."""
    what, seconds = part.what or part.name, min(part.seconds, deadline - time.monotonic())
    if not shutil.which(part.command[0]):
        return [Row(what, f"{part.command[0]} is not installed", verdict="skipped")]
    if seconds <= 0:
        return [Row(what, "no time was left", verdict="FAILED")]
    log, began = logs / f"{part.name}.log", time.monotonic()
    problem = _execute(part, log, seconds)
    output = log.read_text(errors="replace")
    rows, counts = rows_in(output), "".join(_TEST_COUNTS.findall(output)[-1:])
    if errors := _SANITIZER_ERRORS.search(output):
        problem = errors[0]
    if not problem and not (rows or part.what):
        problem = "it reported nothing"
    if not problem and counts and "passed" not in counts:
        problem = "no test ran"
    print(f"{part.name}: {problem or 'ran'}, {time.monotonic() - began:.0f} s", flush=True)
    if problem:
        print(output[-2000:], flush=True)
        return [*rows, Row(what, "; ".join(filter(None, (problem, counts))), verdict="FAILED")]
    return rows or [Row(what, counts, verdict="passed")]


def _execute(part, log, seconds):
    """Returns what went wrong, if anything did."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            part.command,
            cwd=ROOT,
            env=os.environ | dict(part.variables),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        status = process.wait(seconds)
        return f"exit status {status}" if status else ""
    except subprocess.TimeoutExpired:
        return f"not done in {seconds:.0f} s"
    finally:
        # A server that is left over would disturb the next measurement.
        for number in signal.SIGINT, signal.SIGKILL:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(GRACE_SECONDS)
