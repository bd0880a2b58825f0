"""The scheduler in a child process: jobs go in as a line of JSON, and progress comes out so."""

import contextlib
import json
import os
import select
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from subprocess import Popen

from kvkeeper.client.scheduler.blocking import TIMEOUT_SECONDS
from kvkeeper.demo.model import Job
from kvkeeper.demo.options import DemoOptions
from kvkeeper.demo.scheduler import Progress, generate
from kvkeeper.v1.errors import DeadlineExceeded


def answer_pipe(options: DemoOptions, addresses: Sequence[str], cache: str) -> None:
    """The child's end. It waits for each line to be read, so that a kill cannot come too late."""
    jobs = [Job(**fields) for fields in json.loads(sys.stdin.readline())]
    for progress in generate(options, addresses, cache, jobs):
        print(json.dumps(progress), flush=True)
        if not sys.stdin.readline():
            return


def read_pipe(
    child: Popen[bytes], jobs: Sequence[Job], check_health: Callable[[], None]
) -> Iterator[Progress]:
    """The parent's end. It extends the jobs' outputs, until the child exits."""
    assert child.stdout
    _send(child, json.dumps([asdict(job) for job in jobs]))
    while True:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not select.select([child.stdout], [], [], 0.1)[0]:
            check_health()
            if time.monotonic() > deadline:
                raise DeadlineExceeded(f"no step has finished in {TIMEOUT_SECONDS:g} s")
        if not (line := child.stdout.readline()).endswith(b"\n"):
            return
        _send(child, "")
        progress = Progress(*json.loads(line))
        progress.extend(jobs)
        yield progress


def _send(child: Popen[bytes], line: str) -> None:
    assert child.stdin
    with contextlib.suppress(BrokenPipeError):  # Its exit shows on the other pipe.
        os.write(child.stdin.fileno(), f"{line}\n".encode())
