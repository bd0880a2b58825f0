"""A real server: what its calls cost, and what one user costs another."""

import asyncio
import contextlib
import itertools
import os
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from benchmarks.decoding import cache_config, decode_steps
from benchmarks.timing import Spread, now, repeat, show, timed, verdict
from kvkeeper.client import Client
from kvkeeper.client.planner import plan
from kvkeeper.demo.server_process import ServerProcess

_MODEL = "tests/models/llama-3.1-8b.json"
_STEPS = 2000


@contextlib.contextmanager
def _decoding(client, name, requests):
    config = cache_config(requests, 2048)
    client.create_cache(name, config)
    with client.worker(name) as worker:
        yield worker, itertools.islice(decode_steps(config), _STEPS)
    client.delete_cache(name)


def _round_trips(client, name, requests, local=True):
    """Submit, take the frame, report it, and read the result, all on this thread."""
    seconds = []
    with (
        _decoding(client, name, requests) as (worker, steps),
        client.scheduler(name, local=local) as scheduler,
    ):
        scheduler.run(next(steps))
        for step in steps:
            began = now()
            pending = scheduler.submit(step)
            worker.next_frame().done()
            pending.result()
            seconds.append(now() - began)
    return Spread.of(seconds)


async def _async_round_trips(client, name, requests):
    seconds = []
    with _decoding(client, name, requests) as (worker, steps):
        async with await client.async_scheduler(name) as scheduler:
            await scheduler.run(next(steps))
            for step in steps:
                began = now()
                pending = await scheduler.submit(step)
                worker.next_frame().done()
                await pending.result()
                seconds.append(now() - began)
    return Spread.of(seconds)


@contextlib.contextmanager
def _meanwhile(task, address):
    command = [sys.executable, "-m", __name__, task, address]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        try:
            yield
        finally:
            process.kill()


def _cpu_seconds(pid):
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def _python(code):
    return repeat(lambda: subprocess.run([sys.executable, "-c", code], check=True), 5).median / 1e3


def _calls(client):
    yield "Import the scheduler client", f"{_python('import kvkeeper.client') - _python(''):.0f} ms"
    yield "Plan Llama 3.1 8B", repeat(lambda: plan(_MODEL, "40GiB"), 20)
    for memory in ("256MiB", "4GiB"):
        seconds = timed(
            client.create_cache, memory, plan(_MODEL, memory, max_model_len=1024).config
        )
        yield f"Create a cache of {memory}", f"{seconds * 1e3:,.0f} ms"
        attach = repeat(lambda name=memory: client.worker(name).close(), 10).median / 1e3
        yield "Attach to it", f"{attach:.1f} ms", "50 ms", verdict(attach < 50)
        with client.worker(memory) as worker:
            seconds = timed(worker.arena[::4096].fill_, 1)
        yield "First write to each of its pages", f"{seconds * 1e3:,.0f} ms"
        client.delete_cache(memory)


def _neighbours(server, client):
    alone = _round_trips(client, "timed", 32)
    yield "A step of 32 decodes, alone", alone
    for name, task, address in (
        ("Beside a busy cache", "steps", server.address),
        ("While /metrics is scraped 20 times a second", "scrapes", server.metrics_url),
    ):
        with _meanwhile(task, address):
            beside = _round_trips(client, "timed", 32)
        yield name, beside, "2x", verdict(beside.median <= 2 * alone.median)
    with _decoding(client, "idle", 32), client.scheduler("idle", local=False):
        before = _cpu_seconds(server.process.pid)
        time.sleep(10)
        share = (_cpu_seconds(server.process.pid) - before) / 10
    yield "Idle, with both clients", f"{share:.1%} of a core", "1%", verdict(share < 0.01)


def run():
    began = now()
    with ServerProcess("--log-level", "warning") as server:
        start = now() - began
        with Client(server.address) as client:
            rows = [
                ("Start to ready", f"{start:.1f} s", "5 s", verdict(start < 5)),
                *_calls(client),
            ]
            show("Calls", ("", "Time", "Target", ""), rows)
            rows = [
                (
                    requests,
                    _round_trips(client, "timed", requests),
                    asyncio.run(_async_round_trips(client, "timed", requests)),
                    _round_trips(client, "timed", requests, local=False),
                )
                for requests in (1, 256)
            ]
            show("A step, there and back", ("Decodes", "Local", "Local, asyncio", "gRPC"), rows)
            show("Sharing a server", ("", "Time", "Target", ""), _neighbours(server, client))


def _disturb(task, address):
    if task == "scrapes":
        print(flush=True)
        while True:
            urllib.request.urlopen(address).read()
            time.sleep(0.05)
    with Client(address) as client:
        _round_trips(client, "busy", 1)  # Past all imports.
        print(flush=True)
        while True:
            _round_trips(client, "busy", 256)


if __name__ == "__main__":
    _disturb(*sys.argv[1:])
