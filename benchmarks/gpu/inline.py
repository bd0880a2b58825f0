"""A server's pipeline in this process, where the profiler can see its launches."""

from types import SimpleNamespace

from benchmarks.gpu.report import DEVICE
from kvkeeper.client.encoder import StepEncoder
from kvkeeper.server.devices import open_device
from kvkeeper.server.pipeline import Pipeline
from kvkeeper.server.store import Store

_NOBODY = SimpleNamespace(send=lambda message: None)


class InlineServer:
    def __init__(self, config):
        self.store = Store(config, open_device(DEVICE), use_triton=True)
        self._encoder, self._pipeline = StepEncoder(config, {}), Pipeline(self.store)
        self._pipeline.worker = _NOBODY

    def run(self, step):
        number = self._pipeline.next_number
        request, _ = self._encoder.encode(step, number, 1)
        self._pipeline.submit(request, _NOBODY)
        assert not self._pipeline.stats.refusals, f"step {number} was refused"
        if step.tokens:
            self._pipeline.complete(number, b"", b"")

    def close(self):
        self.store.close()
