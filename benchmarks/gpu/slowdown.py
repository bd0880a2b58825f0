"""How much the server's launches slow a worker that keeps the GPU busy.

Runs with and without the server take turns, so that heat and clock speed bear on both alike.
"""

from statistics import median

import torch

from benchmarks.decoding import cache_config, decode_steps
from benchmarks.gpu.report import DEVICE, IS_REHEARSAL, measured, sized
from benchmarks.timing import now, timed
from kvkeeper.cli.server_process import ServerProcess
from kvkeeper.client import Client

_TURNS, _TURN_SECONDS = sized(9, 2), sized(0.3, 0)
_REQUESTS, _CONTEXT = sized((256, 2048), (4, 32))


class Forward:
    """Matrix products that fill the GPU for about `seconds`. `start` does not wait for them."""

    def __init__(self, seconds):
        size = sized(4096, 8)
        self._matrices = torch.randn(3, size, size, dtype=torch.bfloat16, device=DEVICE).unbind()
        self.start = self._multiply
        self.wait = (lambda: None) if IS_REHEARSAL else torch.cuda.synchronize
        self._whole(20)
        count = max(round(seconds * 100 / timed(self._whole, 100)), 1)
        if not IS_REHEARSAL:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self._multiply(count)
            self.start = graph.replay

    def _multiply(self, count=1):
        left, right, product = self._matrices
        for _ in range(count):
            torch.mm(left, right, out=product)

    def _whole(self, count):
        self._multiply(count)
        self.wait()


def _turns(forward, scheduler, worker, steps, count):
    """Seconds per step, for each turn: alone, and served. The scheduler runs a step ahead."""
    scheduler.run(next(steps))
    running, finished = scheduler.submit(next(steps)), None
    frame = worker.next_frame(timeout=60)
    for _ in range(1 + _TURNS):
        began = now()
        for _ in range(count):
            forward.start()
            forward.wait()
        between = now()
        for _ in range(count):
            forward.start()
            following = scheduler.submit(next(steps))
            if finished:
                finished.result()
            frame.done()
            frame, running, finished = worker.next_frame(), following, running
        yield (between - began) / count, (now() - between) / count
    frame.done()
    running.result()


def _measure(client, model, state_groups, milliseconds):
    config = cache_config(_REQUESTS, _CONTEXT, 48, state_groups)
    forward, count = Forward(milliseconds / 1e3), max(round(_TURN_SECONDS * 1e3 / milliseconds), 2)
    client.create_cache(model, config)
    with client.worker(model, cuda_graphs=True) as worker, client.scheduler(model) as scheduler:
        _, *turns = _turns(forward, scheduler, worker, decode_steps(config), count)
    client.delete_cache(model)
    shares = [served / alone - 1 for alone, served in turns]
    share, alone = median(shares), median(alone for alone, _ in turns)
    measured(
        f"Slow-down, {model}, {milliseconds} ms steps",
        f"{share:+.2%} ({min(shares):+.1%} to {max(shares):+.1%}) of {alone * 1e3:.1f} ms",
        *(("1%", share <= 0.01) if milliseconds == 30 else ("near 1%",)),
    )


if __name__ == "__main__":
    with ServerProcess("--log-level", "warning") as server, Client(server.address) as client:
        for milliseconds in 30, 5:
            for model, state_groups in ("dense", 0), ("hybrid", 3):
                _measure(client, model, state_groups, milliseconds)
