"""The CUDA driver: calls that raise, GPUs by UUID, and a context for whichever thread calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple
from uuid import UUID

from cuda.bindings import driver

from kvkeeper.v1.errors import FailedPrecondition, KvkeeperError, ResourceExhausted


class NoGpu(FailedPrecondition):
    """This process has no GPU at all, as opposed to one that it cannot use."""


def call(function: Callable[..., Any], *arguments: object) -> Any:
    """Calls the driver, and returns its result, or a list if it has several."""
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        is_full = status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        kind = ResourceExhausted if is_full else KvkeeperError
        raise kind(f"{function.__name__} failed: {status.name}")
    return results[0] if len(results) == 1 else results


class Gpu(NamedTuple):
    ordinal: int
    """Its number in this process, for the driver and for torch. Other processes may differ."""
    uuid: str
    """In the form that nvidia-smi prints: GPU-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx."""
    model: str
    capability: int
    """Its compute capability: 90 for 9.0."""

    @contextmanager
    def current(self) -> Iterator[None]:
        """Runs the calling thread in the GPU's primary context, which torch and Triton use too."""
        call(driver.cuCtxPushCurrent, _primary_context(self.ordinal))
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def free_bytes(self) -> int:
        with self.current():
            free, _ = call(driver.cuMemGetInfo)
        return int(free)

    def shares_descriptors(self) -> bool:
        """Whether its memory can be exported as a file descriptor."""
        needs = "VIRTUAL_MEMORY_MANAGEMENT", "HANDLE_TYPE_POSIX_FILE_DESCRIPTOR"
        return all(_attribute(self.ordinal, f"{need}_SUPPORTED") for need in needs)

    def admits_several_processes(self) -> bool:
        """MPS lets them all in through its one context, whatever the compute mode."""
        return not _attribute(self.ordinal, "COMPUTE_MODE") or (
            driver_version() >= (12, 3) and bool(_attribute(self.ordinal, "MPS_ENABLED"))
        )


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver runs."""
    major, rest = divmod(int(call(driver.cuDriverGetVersion)), 1000)
    return major, rest // 10


@cache
def visible_gpus() -> tuple[Gpu, ...]:
    """This process's GPUs, at least one. Makes no context, so it costs no GPU memory."""
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise NoGpu("no CUDA driver can be loaded") from error
    if status != driver.CUresult.CUDA_SUCCESS:
        is_absent = status.name in ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_STUB_LIBRARY")
        raise (NoGpu if is_absent else FailedPrecondition)(f"the CUDA driver reports {status.name}")
    count = call(driver.cuDeviceGetCount)
    if count == 0:
        raise NoGpu("the CUDA driver has no device")
    return tuple(map(_describe, range(count)))


def find_gpu(uuid: str) -> Gpu:
    try:
        gpus = visible_gpus()
    except FailedPrecondition as error:
        raise FailedPrecondition(f"this process cannot see {uuid!r}: {error}") from error
    for gpu in gpus:
        if _digits(gpu.uuid) == _digits(uuid):
            return gpu
    raise FailedPrecondition(
        f"this process cannot see {uuid!r}, only {', '.join(gpu.uuid for gpu in gpus)}: "
        "check CUDA_VISIBLE_DEVICES and the GPUs given to its container"
    )


def _digits(uuid: str) -> str:
    return uuid.lower().removeprefix("gpu-").removeprefix("mig-")


def _describe(ordinal: int) -> Gpu:
    device = call(driver.cuDeviceGet, ordinal)
    # Before CUDA 13, only the second version tells the instances of a partitioned GPU apart.
    get_uuid = getattr(driver, "cuDeviceGetUuid_v2", driver.cuDeviceGetUuid)
    uuid = UUID(bytes=call(get_uuid, device).bytes)
    model = call(driver.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
    major, minor = (_attribute(ordinal, f"COMPUTE_CAPABILITY_{end}") for end in ("MAJOR", "MINOR"))
    return Gpu(ordinal, f"GPU-{uuid}", model, 10 * major + minor)


def _attribute(ordinal: int, name: str) -> int:
    attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call(driver.cuDeviceGetAttribute, attribute, call(driver.cuDeviceGet, ordinal)))


@cache
def _primary_context(ordinal: int) -> Any:
    """Kept for the life of the process: mappings and loaded kernels would go with it."""
    return call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, ordinal))
