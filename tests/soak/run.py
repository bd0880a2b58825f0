"""Rounds of steps and faults on one server, which must end each round as small as it began."""

import contextlib
import os
import random
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

from kvkeeper.client import Client
from kvkeeper.demo.server_process import ServerProcess
from tests.soak.engine import WORKER_TIMEOUT, Engine
from tests.soak.roles import Board
from tests.support.harness import eventually
from tests.support.subprocesses import forks
from tests.support.toy_configs import CROWDED
from tests.support.wire import TIMEOUT, Proxy


class Footprint(NamedTuple):
    kibibytes: int
    descriptors: int
    threads: int

    @classmethod
    def of(cls, pid):
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        status = {name: rest for name, *rest in map(str.split, lines)}
        held = int(status["RssAnon:"][0]) + int(status["RssShmem:"][0])
        return cls(held, len(os.listdir(f"/proc/{pid}/fd")), int(status["Threads:"][0]))


SLACK = Footprint(kibibytes=8 << 10, descriptors=2, threads=8)
"""gRPC's thread pools and malloc's heap grow to the most that was ever needed at once."""


def soak(steps, faults, rounds, seed=0, caches=tuple(CROWDED), report=print):
    """Rounds take the caches in turn. Returns how often each fault happened."""
    rng, board = random.Random(seed), forks.RawValue(Board)
    done, timings, began = Counter(), defaultdict(list), time.monotonic()
    with (
        tempfile.TemporaryFile() as log,
        ServerProcess("--worker-timeout", str(WORKER_TIMEOUT), log=log) as server,
        Proxy(server.folder) as proxy,
        Client(server.address) as client,
    ):

        def engine_on(cache):
            return contextlib.closing(Engine(server, proxy, cache, board, rng, timings))

        for cache in caches:
            client.create_cache(cache, CROWDED[cache])
        baseline = None
        for round_ in range(1, rounds + 1):
            cache = caches[round_ % len(caches)]
            with engine_on(cache) as engine:
                count = faults * round_ // rounds - done.total()
                first, last = steps * (round_ - 1) // rounds, steps * round_ // rounds
                for at in sorted(rng.choices(range(first, last), k=count)):
                    engine.run_until(at)
                    fault = rng.choice(engine.faults())
                    fault()
                    done[fault.__name__] += 1
                engine.run_until(last)
            footprint = _at_rest(client, cache, server.process.pid, baseline)
            baseline = baseline or footprint
            report(
                f"{time.monotonic() - began:5.0f} s {board.steps:9,} steps {done.total():5,} faults"
                f"  server: {footprint.kibibytes / 1024:.1f} MiB, {footprint.descriptors} "
                f"descriptors, {footprint.threads} threads  ({cache})"
            )
        with engine_on(caches[0]) as engine:
            engine.run_until(0)
            eventually(lambda: client.get_cache(caches[0]).status.workers == 2, TIMEOUT)
            engine.kill_server()
        log.seek(0)
        _, trouble, details = log.read().partition(b"Traceback")
        assert not trouble, details[:4000].decode()

    report(f"{board.requests:,} requests finished with the right tokens")
    report(", ".join(f"{count} {name}" for name, count in done.most_common()))
    for what, seconds in timings.items():
        report(f"{what}, after SIGKILL: {_summary(seconds)}")
    return done


def _at_rest(client, cache, pid, baseline):
    """The server's footprint once it has seen a round's processes go."""

    def is_deserted():
        status = client.get_cache(cache).status
        return not status.workers and not status.has_scheduler

    eventually(is_deserted, TIMEOUT)
    deadline = time.monotonic() + TIMEOUT
    while True:
        time.sleep(0.05)
        now = Footprint.of(pid)
        limits = zip(now, baseline or now, SLACK, strict=True)
        if all(value <= first + slack for value, first, slack in limits):
            return now
        assert time.monotonic() < deadline, f"the server has grown from {baseline} to {now}"


def _summary(seconds):
    millis = sorted(1000 * each for each in seconds)
    return (
        f"median {statistics.median(millis):.1f} ms, 99th percentile "
        f"{millis[len(millis) * 99 // 100]:.1f} ms, most {millis[-1]:.1f} ms, of {len(millis)}"
    )
