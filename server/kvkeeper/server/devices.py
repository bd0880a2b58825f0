"""The device that a server keeps its caches on."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from kvkeeper.ipc.free_memory import host_free_bytes
from kvkeeper.v1.errors import FailedPrecondition, InvalidArgument

_GPU_CHOICE = re.compile(
    r"cuda(:(?P<ordinal>[0-9]{1,4}))?|(?i:(?P<uuid>(GPU-|MIG-)?[0-9a-f-]{36}))"
)


@dataclass(frozen=True)
class Device:
    name: str
    """A GPU's UUID, or "cpu" for the host."""
    description: str
    free_bytes: Callable[[], int]

    @property
    def is_cuda(self) -> bool:
        return self.name != "cpu"


def open_device(choice: str) -> Device:
    """`choice` is "auto", "cpu", "cuda", "cuda:N" or a GPU's UUID."""
    if choice == "cpu":
        return Device("cpu", "the CPU", host_free_bytes)
    if choice == "auto":
        try:
            return _open_gpu(0, None)
        except FailedPrecondition as reason:
            return Device("cpu", f"the CPU ({reason})", host_free_bytes)
    if match := _GPU_CHOICE.fullmatch(choice):
        return _open_gpu(int(match["ordinal"] or 0), match["uuid"])
    raise InvalidArgument(f"device {choice!r} is none of auto, cpu, cuda, cuda:N or a GPU's UUID")


def _open_gpu(ordinal: int, uuid: str | None) -> Device:
    from kvkeeper.ipc.cuda_driver import find_gpu, visible_gpus

    gpus = [find_gpu(uuid)] if uuid else visible_gpus()
    if ordinal >= len(gpus):
        raise FailedPrecondition(f"there is no cuda:{ordinal}: the last is cuda:{len(gpus) - 1}")
    gpu = gpus[ordinal]
    if not gpu.shares_descriptors():
        raise FailedPrecondition(f"{gpu.model} cannot share its memory through a file descriptor")

    import torch  # Takes seconds, so only once there is a GPU.

    if torch.version.cuda is None:
        raise FailedPrecondition(f"torch {torch.__version__} is built without CUDA")
    if not torch.cuda.is_available():
        raise FailedPrecondition(f"torch {torch.__version__} cannot use this CUDA driver")
    return Device(gpu.uuid, f"cuda:{gpu.ordinal}, {gpu.model} ({gpu.uuid})", gpu.free_bytes)
