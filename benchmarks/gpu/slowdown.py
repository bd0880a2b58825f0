"""How much kvkeeper slows a worker that keeps the GPU busy, by who launches the kernels.

Steps with and without it take turns one by one, so that heat and clock speed bear on both alike.
"""

import math
from itertools import islice, product

import numpy as np
import torch

from benchmarks.decoding import ACCEPTED, cache_config, decode_steps
from benchmarks.gpu.report import DEVICE, IS_REHEARSAL, measured, sized
from benchmarks.timing import now, timed
from kvkeeper.client import Client
from kvkeeper.client.worker.worker import DEFAULT_LAUNCHER, LAUNCHERS
from kvkeeper.demo.server_process import ServerProcess

_PAIRS, _WARM_UP = sized({30: 40, 5: 120}, {30: 2, 5: 2}), sized(5, 1)
"""By the milliseconds of a forward pass."""
_MODELS = {"dense": (0, 0), "hybrid": (3, 0), "drafts": (0, 3), "hybrid with drafts": (3, 3)}
"""Their recurrent groups and drafts."""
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


def _pairs(forward, scheduler, worker, steps):
    """Seconds from one forward pass's end to the next one's: alone, and with a frame between them.

    The scheduler runs a step ahead.
    """
    counts = torch.full((_REQUESTS,), ACCEPTED, dtype=torch.int32, device=worker.device)
    accepted = counts if worker.config.max_drafts else None
    scheduler.run(next(steps))
    running, following = scheduler.submit(next(steps)), scheduler.submit(next(steps))
    frame = worker.next_frame(timeout=60)
    for step in steps:
        began = now()
        forward.start()
        forward.wait()
        between = now()
        frame.done(accepted)
        frame = worker.next_frame()
        forward.start()
        running.result()
        running, following = following, scheduler.submit(step)
        forward.wait()
        yield between - began, now() - between


def _measure(client, forward, milliseconds, model, launcher):
    state_groups, drafts = _MODELS[model]
    config = cache_config(_REQUESTS, _CONTEXT, 48, state_groups, max_drafts=drafts)
    steps = iter(list(islice(decode_steps(config), 3 + _WARM_UP + _PAIRS[milliseconds])))
    client.create_cache("busy", config)
    with (
        client.worker("busy", cuda_graphs=True, launcher=launcher) as worker,
        client.scheduler("busy") as scheduler,
    ):
        alone, served = np.array(list(_pairs(forward, scheduler, worker, steps)))[_WARM_UP:].T
        client.delete_cache("busy")
    lost = served - alone
    share, error = np.array([lost.mean(), lost.std() / math.sqrt(len(lost))]) / alone.mean()
    # Only the default way has to meet the target.
    has_target = milliseconds == 30 and launcher == DEFAULT_LAUNCHER
    measured(
        f"Slow-down, {model}, {launcher} launches",
        f"{share:+.2%} ± {error:.2%}: {lost.mean() * 1e6:.0f} µs on {alone.mean() * 1e3:.1f} ms",
        *(("1%", share <= 0.01) if has_target else ()),
    )


if __name__ == "__main__":
    with ServerProcess("--log-level", "warning") as server, Client(server.address) as client:
        for milliseconds in _PAIRS:
            forward = Forward(milliseconds / 1e3)
            for model, launcher in product(_MODELS, LAUNCHERS):
                _measure(client, forward, milliseconds, model, launcher)
