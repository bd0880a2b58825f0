"""A cache's shared memory, and the launcher that works on it."""

from collections.abc import Iterable
from typing import Any

from kvkeeper.config.geometry import is_attention, round_up
from kvkeeper.config.segments import block_segments, state_segments
from kvkeeper.ipc.frame_layout import NUM_BUFFERS, FrameLayout
from kvkeeper.ipc.host_memory import HostRegion
from kvkeeper.kernels.fill_ops import FillOps
from kvkeeper.kernels.launcher import CpuLauncher, Launcher
from kvkeeper.kernels.tables import Tables
from kvkeeper.server.devices import Device
from kvkeeper.v1.config_pb2 import CacheConfig
from kvkeeper.v1.local_pb2 import Welcome

_PAGE = 4096


class CacheMemory:
    """The device region is the frames, then the arena. The host region is the frames' host copies.

    On the CPU, one region is both. With the Numba kernels a frame is even its own host copy;
    with Triton's, which are then interpreted, the two stay apart as on a GPU.
    """

    def __init__(
        self, config: CacheConfig, layout: FrameLayout, device: Device, use_triton: bool
    ) -> None:
        self._config, self._layout, self._use_triton = config, layout, use_triton
        copies_bytes = round_up(NUM_BUFFERS * layout.host_bytes, _PAGE) if use_triton else 0
        frames_offset = 0 if device.is_cuda else copies_bytes
        arena_offset = frames_offset + round_up(NUM_BUFFERS * layout.nbytes, _PAGE)
        end = arena_offset + config.arena_bytes
        self.host = HostRegion.create(copies_bytes if device.is_cuda else end)
        self._gpu = None
        if device.is_cuda:
            from kvkeeper.ipc.cuda_memory import CudaRegion

            try:
                self._gpu = CudaRegion.create(end, device.name)
            except BaseException:
                self.host.close()
                raise
        self.placement = Welcome(
            device=device.name,
            host_bytes=self.host.nbytes,
            device_bytes=self._gpu.nbytes if self._gpu else 0,
            arena_offset=arena_offset,
            frames_offset=frames_offset,
            host_frame_stride=layout.host_bytes if use_triton else layout.nbytes,
            frame_layout=layout.digest,
        )
        self.host_frames = _cut(
            self.host.bytes, 0, self.placement.host_frame_stride, layout.host_bytes
        )

    @property
    def device_fds(self) -> Iterable[int]:
        return [self._gpu.fd] if self._gpu else []

    def new_launcher(self, tables: Tables, fill_ops: FillOps) -> Launcher:
        config, place, frame_bytes = self._config, self.placement, self._layout.nbytes
        sets = [block_segments(config)]
        sets += [
            [] if is_attention(g) else state_segments(config, i)
            for i, g in enumerate(config.groups)
        ]
        region: Any = self.host.bytes
        if self._use_triton:
            import torch

            region = self._gpu.tensor() if self._gpu else torch.from_numpy(region)
        frames = _cut(region, place.frames_offset, frame_bytes, frame_bytes)
        arena = region[place.arena_offset : place.arena_offset + config.arena_bytes]
        if not self._use_triton:
            return CpuLauncher(tables, fill_ops, frames, arena, sets)

        from kvkeeper.kernels.triton.launcher import TritonLauncher

        return TritonLauncher(tables, fill_ops, frames, arena, sets, self.host_frames)

    def close(self) -> None:
        self.host_frames = []
        self.host.close()
        if self._gpu:
            self._gpu.close()


def _cut(region: Any, offset: int, stride: int, nbytes: int) -> list[Any]:
    return [
        region[start : start + nbytes]
        for start in range(offset, offset + NUM_BUFFERS * stride, stride)
    ]
