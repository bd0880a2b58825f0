"""A cache's memory, mapped into a worker as tensors."""

import os
import weakref
from contextlib import ExitStack, closing
from functools import partial

import torch
from torch import Tensor

from kvkeeper.client.transport.fork import ForkGuard
from kvkeeper.config.geometry import is_attention
from kvkeeper.ipc import lease
from kvkeeper.ipc.frame_layout import NUM_BUFFERS, FrameLayout
from kvkeeper.ipc.host_memory import HostRegion
from kvkeeper.v1.config_pb2 import CacheConfig, View
from kvkeeper.v1.errors import FailedPrecondition
from kvkeeper.v1.local_pb2 import Welcome


class Mapping:
    """The memory stays mapped while any tensor into it lives, whatever becomes of the server."""

    def __init__(
        self, config: CacheConfig, layout: FrameLayout, welcome: Welcome, fds: list[int]
    ) -> None:
        """Takes the descriptors."""
        self._lease = welcome.lease
        with ExitStack() as cleanup:
            for fd in fds:
                cleanup.callback(os.close, fd)
            try:
                self._map(config, layout, welcome, fds)
            except BaseException:
                # This process may live on, and no other worker starts while it has the lease.
                if fds:
                    lease.surrender(fds[0], self._lease)
                raise

    def _map(
        self, config: CacheConfig, layout: FrameLayout, welcome: Welcome, fds: list[int]
    ) -> None:
        if welcome.frame_layout != layout.digest:
            raise FailedPrecondition("the server lays frames out differently: run the same version")
        # The arena is a storage of its own, since engines place their views by offsets into that.
        start, stop = welcome.arena_offset, welcome.arena_offset + config.arena_bytes
        if welcome.device != "cpu":
            self.arena = _map_gpu(fds[2], welcome.device_bytes, welcome.device, start, stop)
            region = _map_gpu(fds[3], welcome.frames_device_bytes, welcome.device)
        with ExitStack() as undo:
            leased = undo.enter_context(
                closing(HostRegion.open(os.dup(fds[0]), welcome.host_bytes))
            )
            frames = HostRegion.open(os.dup(fds[1]), welcome.frames_host_bytes)
            undo.pop_all()
        self._regions = leased, frames
        guard = ForkGuard("worker", in_child=partial(_disinherit, *self._regions))
        host = torch.from_numpy(frames.bytes)
        if welcome.device == "cpu":
            region, self.arena = host, torch.from_numpy(leased.bytes[start:stop])
        # Without `surrender`, the lease lasts exactly as long as some tensor could write.
        holding = *self._regions, self._lease, self.arena.device, guard
        self._release = weakref.finalize(self.arena.untyped_storage(), _release, *holding)
        self._release.atexit = False
        self.frames = [
            region[welcome.frames_offset + buffer_index * layout.nbytes :][: layout.nbytes]
            for buffer_index in range(NUM_BUFFERS)
        ]
        self.host_frames = [
            host[buffer_index * welcome.host_frame_stride :][: layout.host_bytes]
            for buffer_index in range(NUM_BUFFERS)
        ]
        self.kv: dict[str, Tensor] = {}
        self.states: dict[str, tuple[Tensor, ...]] = {}
        for group in config.groups:
            tensors, count = list(map(self._tensor, group.views)), len(group.recurrent.states)
            owners = {layer: index for index, layer in enumerate(group.layers)}
            owners |= {layer: owners[lender] for layer, lender in group.borrowers.items()}
            for layer, index in owners.items():
                if is_attention(group):
                    self.kv[layer] = tensors[index]
                else:
                    self.states[layer] = tuple(tensors[index * count : (index + 1) * count])

    def _tensor(self, view: View) -> Tensor:
        tensor = self.arena.new_empty(0, dtype=getattr(torch, view.dtype))
        offset = view.offset // tensor.element_size()
        return tensor.set_(
            self.arena.untyped_storage(), offset, list(view.shape), list(view.strides)
        )

    def surrender(self) -> None:
        """Promises the server that this process will not write again."""
        self._release()


def _map_gpu(fd: int, nbytes: int, device: str, start: int = 0, stop: int | None = None) -> Tensor:
    from kvkeeper.ipc.cuda_memory import CudaRegion

    with closing(CudaRegion.open(os.dup(fd), nbytes, device)) as region:
        return region.tensor(start, stop)


def _disinherit(*regions: HostRegion) -> None:
    for region in regions:
        lease.disinherit(region)


def _release(
    leased: HostRegion, frames: HostRegion, number: int, device: torch.device, guard: ForkGuard
) -> None:
    if guard.is_inherited:
        return
    with closing(leased), closing(frames):
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        lease.surrender(leased.fd, number)
