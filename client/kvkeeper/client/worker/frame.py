"""A frame: the attention metadata that a worker gets for each step."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from kvkeeper.ipc.frame_layout import COMMON, HEADER_FIELDS, FrameLayout
from kvkeeper.ipc.metadata import SHAPE, Arrays, Metadata, header_value
from kvkeeper.ipc.signals import DONE, SIGNAL
from kvkeeper.kernels.backends import backend_of
from kvkeeper.v1.codec.wire import pack
from kvkeeper.v1.config_pb2 import CacheConfig


class FrameMemory:
    """One frame buffer on the device, and the host's copy of its host arrays."""

    def __init__(self, layout: FrameLayout, device: Tensor, host: Tensor) -> None:
        self.layout, self._device, self._host = layout, device, host

    def header(self, section: int) -> memoryview:
        start = self.layout.offset(section, COMMON, "header")
        return self._host.numpy().data[start : start + 4 * len(HEADER_FIELDS)].cast("i")

    def arrays(self, section: int, group: int) -> Arrays:
        return Arrays(lambda name: self._find(section, group, name))

    def _find(self, section: int, group: int, name: str) -> Tensor:
        source = self._host if name.endswith("_host") else self._device
        name = name.removesuffix("_host")
        owner = group if (group, name) in self.layout.arrays else COMMON
        if (array := self.layout.arrays.get((owner, name))) is None:
            raise AttributeError(f"this group's frames have no {name}")
        start = self.layout.offset(section, owner, name)
        return (
            source[start : start + array.nbytes].view(getattr(torch, array.dtype)).view(array.shape)
        )


class Batch(Metadata):
    """A batch's or a micro-batch's metadata. Index it by a layer's name for that layer's."""

    def __init__(
        self, config: CacheConfig, memory: FrameMemory, section: int, shared: dict[str, Any]
    ) -> None:
        header = memory.header(section)
        super().__init__(config, header, memory.arrays(section, COMMON))
        self.groups: list[Any] = [
            backend_of(group).metadata(config, header, memory.arrays(section, index), group, shared)
            for index, group in enumerate(config.groups)
        ]
        """Each group's metadata, of the class that its back end defines."""
        self._group_of = {
            layer: index
            for index, group in enumerate(config.groups)
            for layer in (*group.layers, *group.borrowers)
        }

    def __getitem__(self, layer: str) -> Any:
        return self.groups[self._group_of[layer]]

    def _with_header(self, header: memoryview) -> Self:
        other = super()._with_header(header)
        other.groups = [group._with_header(header) for group in self.groups]
        return other


class Frame(Batch):
    """One step's batch. The object and its tensors are used again once it is done."""

    number = 0
    """The step's number, or 0 in a dummy frame."""
    attachment = b""
    _num_parts: int = header_value("num_parts")

    def __init__(
        self,
        config: CacheConfig,
        memory: FrameMemory,
        shared: dict[str, Any],
        report: Callable[[int, bytes], None],
    ) -> None:
        super().__init__(config, memory, 0, shared)
        sections = range(1, memory.layout.num_sections)
        self._parts = [Batch(config, memory, section, shared) for section in sections]
        self._report = report

    @property
    def parts(self) -> list[Batch]:
        """The micro-batches, or the frame itself if the batch stays whole."""
        return self._parts[: self._num_parts] or [self]

    def _begin(self, number: int, attachment: bytes) -> None:
        """Turns to a new step. The views of the last one stay if the batch's shape is the same."""
        self.number, self.attachment = number, attachment
        for batch in self, *self._parts:
            if (shape := SHAPE.unpack_from(batch._header)) != batch._shape:
                for metadata in batch, *batch.groups:
                    metadata._reshape(shape)

    def done(self, accepted: Tensor | Sequence[int] | None = None, attachment: bytes = b"") -> None:
        """Reports the step once the current CUDA stream has finished it, and does not wait further.

        `accepted` has 1 + the drafts accepted for each request, in batch order. A step with drafts
        needs it. `attachment` goes to the scheduler.
        """
        if accepted is None:
            self._report(self.number, SIGNAL.pack(DONE, 0, self.number) + attachment)
            return
        counts = accepted.tolist() if isinstance(accepted, Tensor) else accepted
        if len(counts) == self.padded_requests:
            counts = counts[: self.num_requests]
        signal = SIGNAL.pack(DONE, len(counts), self.number)
        self._report(self.number, signal + pack("accepted", counts) + attachment)
