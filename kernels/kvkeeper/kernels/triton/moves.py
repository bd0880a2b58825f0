"""The move kernel in Triton. A phase is one launch, with a program for each tile of each move."""

from typing import Any, NamedTuple

import numpy as np
import triton.language as tl

from kvkeeper.kernels import moves
from kvkeeper.kernels.triton import launches
from kvkeeper.kernels.triton.jit import DeviceFunction, Kernel


class MoveShape(NamedTuple):
    tile_bytes: int
    accesses: int
    """The number of loads that a program has in flight at once."""
    warps: int = 1


GPU_SHAPE = MoveShape(tile_bytes=16 << 10, accesses=1024, warps=8)
INTERPRETER_SHAPE = MoveShape(tile_bytes=1 << 20, accesses=2048)
"""The interpreter's time grows with the number of programs, so its tiles are large."""
MOST_MOVES = launches.MOST_WORK_BYTES // (moves.MOVE_FIELDS * moves.MOVE.itemsize)
"""The most moves in one launch. This is also within CUDA's limit on a grid's height, 65,535."""

# Triton's disk cache notices a changed constant only if it is a global of this type.
SET = tl.constexpr(moves.SET)
SOURCE = tl.constexpr(moves.SOURCE)
TEMPORAL_SOURCE = tl.constexpr(moves.TEMPORAL_SOURCE)
TARGET = tl.constexpr(moves.TARGET)
SHIFT = tl.constexpr(moves.SHIFT)
MOVE_FIELDS = tl.constexpr(moves.MOVE_FIELDS)
OFFSET = tl.constexpr(moves.OFFSET)
BLOCK_STRIDE = tl.constexpr(moves.BLOCK_STRIDE)
CELL_BYTES = tl.constexpr(moves.CELL_BYTES)
LANES = tl.constexpr(moves.LANES)
LANE_STRIDE = tl.constexpr(moves.LANE_STRIDE)
ROWS = tl.constexpr(moves.ROWS)
ROW_STRIDE = tl.constexpr(moves.ROW_STRIDE)
IS_WINDOW = tl.constexpr(moves.IS_WINDOW)
ACCESS_BYTES = tl.constexpr(moves.ACCESS_BYTES)
RUN_BYTES = tl.constexpr(moves.RUN_BYTES)
TILE_FIELDS = tl.constexpr(moves.TILE_FIELDS)

tile_source = DeviceFunction(moves.tile_source)
tile_shift = DeviceFunction(moves.tile_shift)
row_address = DeviceFunction(moves.row_address)


class MoveEncoder:
    """Turns moves into launches."""

    def __init__(self, sets: moves.Sets, arena_bytes: int, shape: MoveShape) -> None:
        self._table = table = moves.MoveTable(sets, arena_bytes, shape.tile_bytes)
        self._tile_counts = np.diff(table.set_starts)
        starts = len(table.set_starts) + table.set_starts * moves.TILE_FIELDS
        self.tiles = np.concatenate([starts, table.tiles.reshape(-1)])
        """The address table, as the move kernel's `tiles` argument."""

    def encode(self, phase: moves.Moves) -> tuple[bytes, int]:
        """Returns the launches and the bytes that they write. If that is 0, there is no launch."""
        if not (total := moves.bytes_moved(self._table, phase)):
            return b"", 0
        width = int(self._tile_counts[phase[:, moves.SET]].max())
        parts = (phase[first : first + MOST_MOVES] for first in range(0, len(phase), MOST_MOVES))
        return b"".join(launches.encode(launches.MOVE, (width, len(p)), [p]) for p in parts), total


def compile_move_kernel(capability: int, shape: MoveShape) -> Any:
    return move_kernel.compile(
        capability, ("u8", "i32", "i64"), shape.warps, ACCESSES=shape.accesses
    )


@Kernel
def move_kernel(
    arena: tl.tensor,  # uint8 [arena bytes]
    phase: tl.tensor,  # int32 [moves, MOVE_FIELDS]; the grid is (tiles of the largest set, moves)
    tiles: tl.tensor,  # int64: [sets + 1] where each set's tiles start, [tiles, TILE_FIELDS]
    ACCESSES: tl.constexpr,
) -> None:
    move = phase + tl.program_id(1) * MOVE_FIELDS
    set_start = tiles + tl.load(move + SET)
    tile_start = tl.load(set_start) + tl.program_id(0).to(tl.int64) * TILE_FIELDS
    if tile_start >= tl.load(set_start + 1):
        return
    tile = tiles + tile_start
    is_window, asked = tl.load(tile + IS_WINDOW), tl.load(move + SOURCE)
    source = tile_source(is_window, asked, tl.load(move + TEMPORAL_SOURCE))
    shift = tile_shift(is_window, asked, tl.load(move + SHIFT))
    target = tl.load(move + TARGET)
    if (source == target) & (shift == 0):
        return

    offset, block_stride = tl.load(tile + OFFSET), tl.load(tile + BLOCK_STRIDE)
    row_stride = tl.load(tile + ROW_STRIDE)
    to = row_address(offset, target, block_stride, 0, row_stride)
    origin = row_address(offset, source, block_stride, shift, row_stride)
    reads = (source >= 0).to(tl.int32)
    run_bytes, access_bytes = tl.load(tile + RUN_BYTES), tl.load(tile + ACCESS_BYTES)
    if (run_bytes > 0) & (shift == 0):
        _copy_run(arena, to, origin, reads, run_bytes, ACCESSES)
    elif access_bytes == 16:
        _copy_cells(arena, to, origin, reads, tile, shift, tl.int32, 4, ACCESSES)
    elif access_bytes == 8:
        _copy_cells(arena, to, origin, reads, tile, shift, tl.int64, 1, ACCESSES)
    elif access_bytes == 4:
        _copy_cells(arena, to, origin, reads, tile, shift, tl.int32, 1, ACCESSES)
    elif access_bytes == 2:
        _copy_cells(arena, to, origin, reads, tile, shift, tl.int16, 1, ACCESSES)
    else:
        _copy_cells(arena, to, origin, reads, tile, shift, tl.int8, 1, ACCESSES)


@DeviceFunction
def _words(
    arena: tl.tensor, access: tl.tensor, WORD: tl.constexpr, WORDS: tl.constexpr
) -> tl.tensor:
    """Returns pointers [accesses, WORDS]. Multiplying proves to Triton that rows are aligned."""
    return arena.to(tl.pointer_type(WORD)) + (
        access[:, None] * WORDS + tl.arange(0, WORDS)[None, :]
    )


@DeviceFunction
def _copy_run(
    arena: tl.tensor,
    to: tl.tensor,
    origin: tl.tensor,
    reads: tl.tensor,
    nbytes: tl.tensor,
    ACCESSES: tl.constexpr,
) -> None:
    """Copies or zeroes one aligned run of bytes. `to` and `origin` are offsets in the arena."""
    count = (nbytes // 16).to(tl.int32)
    done = 0
    while done < count:
        i = done + tl.arange(0, ACCESSES)
        data = tl.load(
            _words(arena, origin // 16 + i, tl.int32, 4), (i < count * reads)[:, None], 0
        )
        tl.store(_words(arena, to // 16 + i, tl.int32, 4), data, (i < count)[:, None])
        done += ACCESSES


@DeviceFunction
def _copy_cells(
    arena: tl.tensor,
    to: tl.tensor,
    origin: tl.tensor,
    reads: tl.tensor,  # 0 to write zeros
    tile: tl.tensor,
    shift: tl.tensor,
    WORD: tl.constexpr,
    WORDS: tl.constexpr,  # in one access
    ACCESSES: tl.constexpr,
) -> None:
    """Copies or zeroes a strided tile, with accesses of `WORDS` words of type `WORD`."""
    WIDTH: tl.constexpr = WORD.primitive_bitwidth // 8 * WORDS
    per_cell = (tl.load(tile + CELL_BYTES) // WIDTH).to(tl.int32)
    rows = tl.maximum(tl.load(tile + ROWS) - shift, 0).to(tl.int32)
    count = tl.load(tile + LANES).to(tl.int32) * rows * per_cell
    lane_stride = tl.load(tile + LANE_STRIDE) // WIDTH
    row_stride = tl.load(tile + ROW_STRIDE) // WIDTH
    done = 0
    while done < count:
        i = done + tl.arange(0, ACCESSES)
        cell = i // per_cell
        access = cell // rows * lane_stride + cell % rows * row_stride + i % per_cell
        wanted = (i < count * reads)[:, None]
        data = tl.load(_words(arena, origin // WIDTH + access, WORD, WORDS), wanted, 0)
        # A shift within a block overwrites only what this round or an earlier one has read.
        tl.debug_barrier()
        tl.store(_words(arena, to // WIDTH + access, WORD, WORDS), data, (i < count)[:, None])
        done += ACCESSES
