"""A cache's memory, mapped into a worker as tensors."""

import os

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from kvkeeper.config.geometry import is_attention
from kvkeeper.ipc import lease
from kvkeeper.ipc.frame_layout import SLOTS, FrameLayout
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
        if welcome.frame_layout != layout.digest:
            for fd in fds:
                os.close(fd)
            raise FailedPrecondition("the server lays frames out differently: run the same version")
        self._lease = welcome.lease
        self._host = HostRegion.open(fds[0], welcome.host_bytes)
        host = region = torch.from_numpy(self._host.bytes)
        if welcome.device != "cpu":
            from kvkeeper.ipc.cuda_memory import CudaRegion

            gpu = CudaRegion.open(fds[1], welcome.device_bytes, welcome.device)
            region = gpu.tensor()
            gpu.close()
        # Its own storage, since engines place their views by offsets into that.
        self.arena = from_dlpack(region[welcome.arena_offset :][: config.arena_bytes])
        self.frames = [
            region[welcome.frames_offset + slot * layout.nbytes :][: layout.nbytes]
            for slot in range(SLOTS)
        ]
        self.host_frames = [
            host[slot * welcome.host_frame_stride :][: layout.host_bytes] for slot in range(SLOTS)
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
        lease.surrender(self._host.fd, self._lease)
        self._host.close()
