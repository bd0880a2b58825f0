"""python -m benchmarks.index [BLOCKS]: a warm start and a recovery with a full prefix index."""

import contextlib
import gc
import itertools
import subprocess
import sys
import threading

from benchmarks.timing import now, show, timed, verdict
from kvkeeper.client import Attention, CacheConfig, Client, EpochEnded, Group, Step
from kvkeeper.client.batcher import Batcher
from kvkeeper.demo.server_process import ServerProcess

_CACHE, _BLOCK_SIZE, _PROMPT_BLOCKS, _BATCH = "full", 4, 512, 16
_prompt_numbers = itertools.count()


def _config(num_blocks):
    """Pages are tiny: what is measured does not depend on their size."""
    attention = Attention(num_kv_heads=1, head_size=1, dtype="float16")
    length = _PROMPT_BLOCKS * _BLOCK_SIZE
    return CacheConfig(
        groups=[Group(layers=["layer"], block_size=_BLOCK_SIZE, attention=attention)],
        num_blocks=num_blocks,
        max_requests=_BATCH,
        max_model_len=length,
        max_batch_tokens=_BATCH * length,
    )


class _Engine:
    """A new process's scheduler, batcher and worker, as far as the client can tell."""

    def __init__(self, client):
        self._client, self._scheduler = client, client.scheduler(_CACHE)
        self._worker = client.worker(_CACHE)

    def start_warm(self):
        scheduler = self._scheduler
        self._batcher = Batcher(scheduler.config, scheduler.index(), scheduler.live)

    def _submit_prompts(self):
        for number in itertools.islice(_prompt_numbers, _BATCH):
            self._batcher.add(str(number), [number] * (_PROMPT_BLOCKS * _BLOCK_SIZE), 0)
        return self._submit()

    def _submit(self):
        batch = self._batcher.schedule()
        return batch, self._scheduler.submit(batch.step)

    def _finish(self, batch, pending):
        self._worker.next_frame().done()
        self._batcher.complete(pending.result(), [[]] * len(batch.work))

    def replace_every_entry(self):
        for _ in range(0, self._scheduler.config.num_blocks, _BATCH * _PROMPT_BLOCKS):
            self._finish(*self._submit_prompts())

    def recover(self):
        """Loses the worker in a step. Returns the seconds that the documented call takes."""
        _, pending = self._submit_prompts()
        self._worker.next_frame()
        self._worker.close()
        try:
            pending.result()
        except EpochEnded as ended:
            began = now()
            self._batcher.recover(ended.safe_tokens, self._scheduler.index())
            seconds = now() - began
        self._worker = self._client.worker(_CACHE)
        self._finish(*self._submit())
        return seconds

    def close(self):
        self._scheduler.close()
        self._worker.close()


@contextlib.contextmanager
def _engine(address):
    with Client(address) as client, contextlib.closing(_Engine(client)) as engine:
        yield engine


def _objects():
    """Counts all small objects, also those that the garbage collector does not track."""
    gc.collect()
    return sys.getallocatedblocks()


def _time_row(name, seconds, target_ms):
    return name, f"{seconds * 1e3:,.1f} ms", f"{target_ms} ms", verdict(seconds * 1e3 <= target_ms)


def _objects_row(name, count, num_blocks):
    """What does not grow with the index, such as the recent entries, is far below the limit."""
    return name, f"{count / num_blocks:.3f}", "none", verdict(count < num_blocks / 20)


def _scheduler_rows(address, num_blocks):
    with _engine(address) as engine:
        engine.start_warm()
        engine.replace_every_entry()
    with _engine(address) as engine:
        before = _objects()
        yield _time_row("A new scheduler is warm", timed(engine.start_warm), 500)
        yield _objects_row("Python objects per entry then", _objects() - before, num_blocks)
        yield _time_row("Recovery after a warm start", engine.recover(), 100)
        engine.replace_every_entry()
        yield _time_row("Recovery after its steps have replaced every entry", engine.recover(), 100)
        yield _objects_row("Python objects per entry then", _objects() - before, num_blocks)


def _stall_rows(address):
    command = [sys.executable, "-m", "benchmarks.index", "--probe", address]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with Client(address) as client, subprocess.Popen(command, **pipes) as probe:

        def longest_step():
            probe.stdin.write(b"\n")
            return float(probe.stdout.readline())

        for name, call in (
            ("the status is taken", client.get_cache),
            ("the index is read", client.index),
            ("the index is dropped", client.drop_index),
        ):
            longest_step()
            call(_CACHE)
            yield _time_row(f"The longest step while {name}", longest_step(), 10)


def _probe(address):
    """Runs empty steps. For each line of input, prints the longest since the line before."""
    is_asked, has_ended = threading.Event(), threading.Event()

    def listen():
        for _ in sys.stdin:
            is_asked.set()
        has_ended.set()

    with Client(address) as client, client.scheduler(_CACHE) as scheduler:
        threading.Thread(target=listen).start()
        longest = 0
        while not has_ended.wait(0.001):
            longest = max(longest, timed(scheduler.run, Step()))
            if is_asked.is_set():
                is_asked.clear()
                print(longest, flush=True)
                longest = 0


def run(num_blocks=1_000_000):
    with ServerProcess("--log-level", "error") as server:
        with Client(server.address) as client:
            client.create_cache(_CACHE, _config(num_blocks))
        rows = [*_scheduler_rows(server.address, num_blocks), *_stall_rows(server.address)]
    show(f"A full index of {num_blocks:,} blocks", ("", "Measured", "Target", ""), rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--probe"]:
        _probe(sys.argv[2])
    else:
        run(*map(int, sys.argv[1:]))
