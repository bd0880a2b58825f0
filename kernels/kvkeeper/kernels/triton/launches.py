"""Launches of the Triton kernels as bytes, so that the server or a worker can run them.

A launch is a HEADER and then its *work*: the int32 list that its kernel goes through. The work has
every block id that the kernel needs, so a launch needs no state left by an earlier one.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

HEADER = struct.Struct("<IIII")
"""The kind, the grid's width and height, and the bytes of work."""

FRAME = 0  # frame_kernel(frame, work)
MOVE = 1  # move_kernel(arena, work, tiles)
HOST_ARRAYS = 2  # No kernel and no work: the frame's host arrays are copied to the device.

MOST_WORK_BYTES = 512 << 10
"""Longer work is cut into several launches, so that a step never allocates device memory."""


def encode(kind: int, grid: tuple[int, int], work: Sequence[NDArray[Any]] = ()) -> bytes:
    header = HEADER.pack(kind, *grid, sum(part.nbytes for part in work))
    return b"".join([header, *(part.data for part in work)])


def decode(launches: bytes) -> Iterator[tuple[int, int, int, memoryview]]:
    """Yields each launch's kind, its grid's width and height, and its work."""
    view, stop = memoryview(launches), 0
    while stop < len(launches):
        kind, width, height, nbytes = HEADER.unpack_from(launches, stop)
        start = stop + HEADER.size
        stop = start + nbytes
        yield kind, width, height, view[start:stop]
