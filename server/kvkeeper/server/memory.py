"""Memory that the server shares with workers, by file descriptor on either device."""

import mmap
from typing import Any

from kvkeeper.config.geometry import round_up
from kvkeeper.ipc.host_memory import HostRegion
from kvkeeper.server.devices import Device


class SharedMemory:
    """Some bytes on the host and some on the device, all zeros at first.

    On the CPU one region holds both, and the device's part starts at `device_offset`.
    """

    def __init__(self, device: Device, host_bytes: int, device_bytes: int) -> None:
        self._device_bytes, self._gpu = device_bytes, None
        host_bytes = round_up(host_bytes, mmap.PAGESIZE)
        self.device_offset = 0 if device.is_cuda else host_bytes
        # No region can be empty.
        self.host = HostRegion.create(host_bytes + (0 if device.is_cuda else device_bytes) or 1)
        if device.is_cuda:
            from kvkeeper.ipc.cuda_memory import CudaRegion

            try:
                self._gpu = CudaRegion.create(device_bytes or 1, device.name)
            except BaseException:
                self.host.close()
                raise
        self.gpu_bytes = self._gpu.nbytes if self._gpu else 0
        self.gpu_fds = [self._gpu.fd] if self._gpu else []

    def on_device(self, as_tensor: bool) -> Any:
        """The device's bytes. They can be a numpy array only on the CPU."""
        if self._gpu:
            return self._gpu.tensor()[: self._device_bytes]
        array = self.host.bytes[self.device_offset :][: self._device_bytes]
        if not as_tensor:
            return array

        import torch

        return torch.from_numpy(array)

    def close(self) -> None:
        self.host.close()
        if self._gpu:
            self._gpu.close()
