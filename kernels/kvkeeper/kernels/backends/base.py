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

    The server calls `fill(tables, batch, fill_ops, group_index, *arrays)` for every frame, with the
    arrays in the order of their declaration. `Place` says where each lives. A host or private array
    is passed as itself. A device array is passed as its offset in the frame, in elements, and
    `fill` adds the fill ops that write it: at most `most_fill_ops` of them.

    A worker may write anything to a host array, so `fill` never reads one. It must leave valid
    padding up to each array's end. Frame buffers are reused, so it may note in private arrays what
    this buffer already holds, and write only the difference.
    """

    arrays: Callable[[CacheConfig, Group], Sequence[Array]]
    fill: Callable[..., None]
    most_fill_ops: Callable[[CacheConfig, Group], int] = lambda config, group: 0


class Backend(NamedTuple):
    name: str  # what `Group.backend` says to choose it
    for_attention: bool  # or else for recurrent groups
    pieces: Callable[[Group], Sequence[Piece]]
    metadata: type[GroupMetadata]  # the class through which a worker reads the arrays


@helper
def swap_used(used: Int32s, count: int) -> int:
    """Stores in `used[0]` how many elements of an array this frame uses, and returns the old count.

    Elements past the old count still hold padding, so they need not be written again.
    """
    before, used[0] = used[0], count
    return before  # type: ignore[no-any-return]


@helper
def fill_from(array: Int32s, start: int, stop: int, value: int) -> None:
    """Does `array[start:stop] = value`."""
    rest = array[start:stop]
    for i in range(len(rest)):
        rest[i] = value
