"""The shared memory that holds a session's frames, and the launcher that fills it."""

from typing import Any

from kvkeeper.config.geometry import is_attention
from kvkeeper.config.segments import block_segments, state_segments
from kvkeeper.ipc.frame_layout import NUM_BUFFERS
from kvkeeper.kernels.backends import frame_layout
from kvkeeper.kernels.launcher import CpuLauncher, Launcher
from kvkeeper.server.memory import SharedMemory
from kvkeeper.server.session.block_tables import BlockTables
from kvkeeper.server.store.block_store import BlockStore
from kvkeeper.v1.config_pb2 import CacheConfig
from kvkeeper.v1.local_pb2 import Welcome


class FrameBuffers:
    """A frame lies on the device, and its first part has a copy on the host.

    With the Numba kernels a frame is its own host copy. With Triton's, the two stay apart even on
    the CPU, where those kernels are interpreted.
    """

    def __init__(self, config: CacheConfig, store: BlockStore, use_triton: bool) -> None:
        self._config, self._arena, self._use_triton = config, store.arena, use_triton
        self.layout = layout = frame_layout(config)
        copies_bytes = NUM_BUFFERS * layout.host_bytes if use_triton else 0
        self.memory = memory = SharedMemory(store.device, copies_bytes, NUM_BUFFERS * layout.nbytes)
        stride = layout.host_bytes if use_triton else layout.nbytes
        self.host_frames = _cut(memory.host.bytes, stride, layout.host_bytes)
        self.placement = Welcome(
            device=store.device.name,
            host_bytes=store.arena.host.nbytes,
            device_bytes=store.arena.gpu_bytes,
            arena_offset=store.arena.device_offset,
            frames_host_bytes=memory.host.nbytes,
            frames_device_bytes=memory.gpu_bytes,
            frames_offset=memory.device_offset,
            host_frame_stride=stride,
            frame_layout=layout.digest,
        )
        """Tells a worker where the arena and the frames lie."""

    def fds_with(self, lease_fd: int) -> list[int]:
        """The descriptors that go with a Welcome. `lease_fd` is for the arena's host region."""
        return [lease_fd, self.memory.host.fd, *self._arena.gpu_fds, *self.memory.gpu_fds]

    def new_launcher(self, block_tables: BlockTables) -> Launcher:
        config, frame_bytes = self._config, self.layout.nbytes
        sets = [block_segments(config)]
        sets += [
            [] if is_attention(group) else state_segments(config, index)
            for index, group in enumerate(config.groups)
        ]
        frames = _cut(self.memory.on_device(self._use_triton), frame_bytes, frame_bytes)
        arena = self._arena.on_device(self._use_triton)
        arguments = block_tables.tables, block_tables.fill_ops, frames, arena, sets
        if not self._use_triton:
            return CpuLauncher(*arguments)

        from kvkeeper.kernels.triton.launcher import TritonLauncher

        return TritonLauncher(*arguments, self.host_frames)

    def close(self) -> None:
        self.host_frames = []
        self.memory.close()


def _cut(region: Any, stride: int, nbytes: int) -> list[Any]:
    return [region[index * stride :][:nbytes] for index in range(NUM_BUFFERS)]
