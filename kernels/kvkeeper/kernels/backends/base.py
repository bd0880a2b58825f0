"""What a back end is made of."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvkeeper.ipc.frame_layout import Array
from kvkeeper.ipc.metadata import GroupMetadata
from kvkeeper.kernels.compiler.jit import helper
from kvkeeper.kernels.tables import Int32s
from kvkeeper.v1.config_pb2 import CacheConfig, Group


class Piece(NamedTuple):
    """Some arrays of a frame, and the compiled function that fills them.

    It is called as `fill(tables, batch, spans, group_index, *arrays)`. A host or private array is
    passed as itself; a device array as its offset in elements, for the spans that fill it.

    A worker may write anything to a host array, so `fill` never reads one. It must leave valid
    padding up to each array's end, and may keep what the frame already holds in private arrays.
    """

    arrays: Callable[[CacheConfig, Group], Sequence[Array]]
    fill: Callable[..., None]
    most_fill_ops: Callable[[CacheConfig, Group], int] = lambda config, group: 0


class Backend(NamedTuple):
    name: str
    for_attention: bool
    pieces: Callable[[Group], Sequence[Piece]]
    metadata: type[GroupMetadata]


@helper
def swap_used(used: Int32s, count: int) -> int:
    """Notes how much of an array is in use now. Returns how much was: the rest is still padding."""
    before, used[0] = used[0], count
    return before  # type: ignore[no-any-return]


@helper
def fill_from(array: Int32s, start: int, stop: int, value: int) -> None:
    rest = array[start:stop]
    for i in range(len(rest)):
        rest[i] = value
