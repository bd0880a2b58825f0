"""`drive` on a real server, with the toy model's worker in the same thread."""

import contextlib
from functools import partial
from types import SimpleNamespace

from kvkeeper.client.batcher import drive
from tests.support.toy_engine import ToyEngine, decode, encode, generate


class ToyLoop:
    """Stands in for the scheduler, and runs a step's frame when its result is awaited.

    The worker is replaced in the middle of each step for which `crashes(step)` is true.
    """

    def __init__(self, rig, crashes=lambda step: False, reads_ahead=False):
        self.index, self.crashed, self.steps = rig.scheduler.index, 0, []
        self._rig, self._crashes, self._reads_ahead = rig, crashes, reads_ahead
        self._engine = ToyEngine(rig.worker, reads_ahead)

    @property
    def live(self):
        return self._rig.scheduler.live

    def drive(self, batcher, ahead=0, **encoding):
        return drive(batcher, self, partial(encode, batcher, **encoding), decode, ahead=ahead)

    def run(self, batcher, ahead=0, **encoding):
        """All outputs. Each request that finishes must have the right tokens."""
        outputs = [output for step in self.drive(batcher, ahead, **encoding) for output in step]
        assert all(request.error or is_right(request) for request, _ in outputs)
        return outputs

    def submit(self, step):
        self.steps.append(step)
        return SimpleNamespace(result=partial(self._result, step, self._rig.scheduler.submit(step)))

    def _result(self, step, pending):
        rig, frame = self._rig, None
        while step.tokens and frame is None and not pending.done():
            with contextlib.suppress(TimeoutError):
                frame = rig.worker.next_frame(timeout=0.005)
        if frame is not None:
            report = self._engine.run(frame)
            if self._crashes(step):
                rig.worker.close()
                rig.worker, self.crashed = rig.client.worker(rig.name), self.crashed + 1
                self._engine = ToyEngine(rig.worker, self._reads_ahead)
            else:
                frame.done(*report)
        return pending.result()


def is_right(request):
    prompt = request.tokens[: request.prompt_length]
    return request.tokens == generate(prompt, request.max_new_tokens).tolist()
