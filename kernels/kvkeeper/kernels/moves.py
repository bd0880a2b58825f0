"""Moves, and the address table through which the move kernels carry them out.

A *move* zeroes a block, copies a block, or copies a recurrent state, in all layers at once. A
`Segment` is a regular pattern of bytes that every block has in the arena. A *set* is the list of
segments that one kind of move acts on: those of a whole block, or those of one group's states. A
*window* is the segment of a convolution state, which has one row for each recent token.

Moves are the rows of a C-contiguous int32 array, and each names its `SET`:

- If `SOURCE` is negative, block `TARGET` is zeroed.
- A window's rows from `SHIFT` on go from block `SOURCE` to the first rows of `TARGET`, as with
  memmove. The target's last `SHIFT` rows stay as they are.
- Any other segment goes whole from block `TEMPORAL_SOURCE` to `TARGET`.

The moves of one call form a *phase*. They run in any order, so none may read or write what another
one writes.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from kvkeeper.config.segments import Segment
from kvkeeper.kernels.compiler.jit import entry, jit
from kvkeeper.v1.errors import InvalidArgument

MOVE = np.dtype(np.int32)
SET, SOURCE, TEMPORAL_SOURCE, TARGET, SHIFT = range(MOVE_FIELDS := 5)

# A tile is the part of a segment that one thread or Triton program moves. It has all of the
# segment's rows, so that a shift never reads from another tile. Its first fields are a `Segment`'s.
(
    OFFSET,
    BLOCK_STRIDE,
    CELL_BYTES,
    LANES,
    LANE_STRIDE,
    ROWS,
    ROW_STRIDE,
    IS_WINDOW,
    ACCESS_BYTES,  # the widest load or store that is aligned everywhere in the tile
    RUN_BYTES,  # the tile's size if it is one aligned run of bytes, or else 0
) = range(TILE_FIELDS := 10)

WIDEST_ACCESS = 16

Moves = NDArray[np.int32]
Sets = Sequence[Sequence[Segment]]


def tile_source(is_window: int, source: int, temporal_source: int) -> int:
    """The block that a tile is read from. It is negative if the tile is to be zeroed."""
    return source + (1 - is_window) * (source >= 0) * (temporal_source - source)


def tile_shift(is_window: int, source: int, shift: int) -> int:
    """The number of rows that a copy skips. Only a window is shifted."""
    return is_window * (source >= 0) * shift


def row_address(offset: int, block: int, block_stride: int, row: int, row_stride: int) -> int:
    """The address of a tile's row in a block. The strides are int64, so it cannot overflow."""
    return offset + block * block_stride + row * row_stride


class MoveTable:
    """The sets of one cache, cut into tiles of about `tile_bytes`."""

    def __init__(self, sets: Sets, arena_bytes: int, tile_bytes: int) -> None:
        tiles = [[row for segment in set_ for row in _tiles(segment, tile_bytes)] for set_ in sets]
        self.tiles = np.array([row for rows in tiles for row in rows], np.int64)
        self.tiles = self.tiles.reshape(-1, TILE_FIELDS)
        self.set_starts = np.cumsum([0, *map(len, tiles)], dtype=np.int64)
        """Set s has the tiles from `set_starts[s]` up to `set_starts[s + 1]`."""

        most_rows = max((segment.rows for set_ in sets for segment in set_), default=0)
        self._window_bytes = np.zeros((len(sets), most_rows + 1), np.int64)  # [set, shift]
        self._other_bytes = np.zeros(len(sets), np.int64)
        self._blocks = np.full(len(sets), np.iinfo(MOVE).max, np.int64)
        for number, set_ in enumerate(sets):
            for segment in set_:
                row_bytes = segment.lanes * segment.cell_bytes
                if segment.is_window:
                    rows_left = np.arange(segment.rows, 0, -1)
                    self._window_bytes[number, : segment.rows] += rows_left * row_bytes
                else:
                    self._other_bytes[number] += segment.rows * row_bytes
                self._blocks[number] = min(self._blocks[number], _blocks_in(arena_bytes, segment))
        self._count = entry(_count, self._window_bytes, self._other_bytes, self._blocks, NO_MOVES)


NO_MOVES: Moves = np.empty((0, MOVE_FIELDS), MOVE)


def bytes_moved(table: MoveTable, moves: Moves) -> int:
    """The bytes that `moves` write. Refuses moves that would leave the arena."""
    if moves.dtype != MOVE or moves.shape[1:] != (MOVE_FIELDS,) or not moves.flags.c_contiguous:
        raise InvalidArgument(f"moves must be a C-contiguous int32 array [n, {MOVE_FIELDS}]")
    total = table._count(table._window_bytes, table._other_bytes, table._blocks, moves)
    if total < 0:
        raise InvalidArgument(f"move {moves[~total].tolist()} is outside the cache")
    return total


@jit
def _count(
    window_bytes: NDArray[np.int64],  # [sets, most rows + 1] bytes of windows copied, by shift
    other_bytes: NDArray[np.int64],  # [sets] bytes of the other segments
    blocks: NDArray[np.int64],  # [sets] how many blocks lie inside the arena
    moves: Moves,  # [moves, MOVE_FIELDS]
) -> int:
    """Returns the bytes written, or `~i` if move i is the first that leaves the arena."""
    total = 0
    for i in range(len(moves)):
        set_, source, target = moves[i, SET], moves[i, SOURCE], moves[i, TARGET]
        temporal_source, shift = moves[i, TEMPORAL_SOURCE], moves[i, SHIFT]
        if not (0 <= set_ < len(blocks) and 0 <= target < blocks[set_]):
            return ~i
        if source < 0:
            total += window_bytes[set_, 0] + other_bytes[set_]
            continue
        if source >= blocks[set_] or shift < 0:
            return ~i
        if other_bytes[set_] and not 0 <= temporal_source < blocks[set_]:
            return ~i
        if source != target or shift:
            total += window_bytes[set_, min(shift, window_bytes.shape[1] - 1)]
        if temporal_source != target:
            total += other_bytes[set_]
    return total


def _blocks_in(arena_bytes: int, segment: Segment) -> int:
    """How many blocks have this segment wholly inside the arena."""
    last_cell = (segment.lanes - 1) * segment.lane_stride + (segment.rows - 1) * segment.row_stride
    room = arena_bytes - (segment.offset + last_cell + segment.cell_bytes)
    return max(room // max(segment.block_stride, 1) + 1, 0)


def _tiles(segment: Segment, tile_bytes: int) -> Iterator[tuple[int, ...]]:
    """Cuts a segment into tiles, and yields the fields of each."""
    if min(segment) < 0:
        raise InvalidArgument(f"{segment} has a negative field")
    offset, block_stride, cell_bytes, lanes, lane_stride, rows, row_stride, is_window = segment
    if cell_bytes * lanes * rows == 0:
        return
    if lane_stride == cell_bytes:
        cell_bytes, lanes = cell_bytes * lanes, 1
    # Cut only at multiples of the widest access, so that every tile is aligned like the first.
    row_budget = max(tile_bytes // rows // WIDEST_ACCESS, 1) * WIDEST_ACCESS
    cell_step = min(cell_bytes, row_budget)
    lane_step = row_budget // cell_step
    if lane_step > WIDEST_ACCESS:
        lane_step -= lane_step % WIDEST_ACCESS
    for lane in range(0, lanes, lane_step):
        for byte in range(0, cell_bytes, cell_step):
            tile_lanes = min(lane_step, lanes - lane)
            tile = Segment(
                offset + lane * lane_stride + byte,
                block_stride,
                min(cell_step, cell_bytes - byte),
                tile_lanes,
                lane_stride if tile_lanes > 1 else 0,
                rows,
                row_stride if rows > 1 else 0,
                is_window,
            )
            strides = (tile.block_stride, tile.lane_stride, tile.row_stride)
            access_bytes = math.gcd(WIDEST_ACCESS, tile.offset, tile.cell_bytes, *strides)
            yield (*tile, access_bytes, _run_bytes(tile))


def _run_bytes(tile: Segment) -> int:
    size = tile.cell_bytes
    for stride, count in sorted([(tile.lane_stride, tile.lanes), (tile.row_stride, tile.rows)]):
        if count > 1 and stride != size:
            return 0
        size *= count
    is_aligned = math.gcd(tile.offset, tile.block_stride, size) % WIDEST_ACCESS == 0
    return size if is_aligned else 0
