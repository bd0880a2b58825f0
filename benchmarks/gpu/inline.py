"""A server's parts in this process, where the profiler can see their launches."""

import numpy as np

from benchmarks.gpu.report import DEVICE
from benchmarks.inline import InlineCache
from kvkeeper.client.worker.frame import FrameMemory
from kvkeeper.kernels.fill_ops import new_fill_ops
from kvkeeper.kernels.tables import new_pool, new_tables
from kvkeeper.kernels.triton.launcher import TritonLauncher
from kvkeeper.v1.config_pb2 import CacheConfig


def mover(arena, sets):
    """A launcher that is good only for moves."""
    tables, frame = new_tables(CacheConfig(), new_pool(CacheConfig())), arena.new_zeros(16)
    return TritonLauncher(tables, new_fill_ops(0), [frame], arena, sets, [np.zeros(16, np.uint8)])


class InlineServer(InlineCache):
    def __init__(self, config, device=DEVICE, **options):
        super().__init__(config, device, use_triton=True, **options)

    def first_frame(self):
        """The first group's arrays. Steps that run one at a time all use this frame."""
        buffers = self.cache.session.parts.frames.buffers
        frame = buffers.memory.on_device(as_tensor=True)[: buffers.layout.nbytes]
        return FrameMemory(buffers.layout, frame, frame).arrays(0, 0)
