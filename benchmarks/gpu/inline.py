"""A server's parts in this process, where the profiler can see their launches."""

from types import SimpleNamespace

import numpy as np
import torch

from benchmarks.gpu.report import DEVICE
from kvkeeper.client.scheduler.encoder import StepEncoder
from kvkeeper.client.worker.frame import FrameMemory
from kvkeeper.kernels.backends import frame_layout
from kvkeeper.kernels.fill_ops import new_fill_ops
from kvkeeper.kernels.tables import new_tables
from kvkeeper.kernels.triton.launcher import TritonLauncher
from kvkeeper.server.devices import open_device
from kvkeeper.server.session.parts import Store
from kvkeeper.server.session.pipeline import Pipeline
from kvkeeper.v1.config_pb2 import CacheConfig

_NOBODY = SimpleNamespace(send=lambda message: None)


def mover(arena, sets):
    """A launcher that is good only for moves."""
    tables, frame = new_tables(CacheConfig()), arena.new_zeros(16)
    return TritonLauncher(tables, new_fill_ops(0), [frame], arena, sets, [np.zeros(16, np.uint8)])


class InlineServer:
    def __init__(self, config, device=DEVICE):
        self.store = Store(config, open_device(device), use_triton=True)
        self._layout = frame_layout(config)
        self._encoder, self.pipeline = StepEncoder(config, {}), Pipeline(self.store)
        self.pipeline.worker = _NOBODY

    def run(self, step):
        number = self.pipeline.next_number
        request, _ = self._encoder.encode(step, number, 1)
        self.pipeline.submit(request, _NOBODY)
        assert not self.pipeline.stats.refusals, f"step {number} was refused"
        if step.tokens:
            self.pipeline.complete(number, b"", b"")

    def first_frame(self):
        """The first group's arrays. Steps that run one at a time all use this frame."""
        memory = self.store.memory
        region = memory._gpu.tensor() if memory._gpu else torch.from_numpy(memory.host.bytes)
        frame = region[memory.placement.frames_offset :][: self._layout.nbytes]
        return FrameMemory(self._layout, frame, frame).arrays(0, 0)

    def close(self):
        self.store.close()
