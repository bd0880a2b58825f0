"""Moves on the CPU: one compiled call, shared among threads when there is much to copy."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
from numpy.typing import NDArray

from kvkeeper.kernels import moves as m
from kvkeeper.kernels.compiler.jit import entry, helper, jit
from kvkeeper.kernels.cpu.addresses import memmove, stream, zero
from kvkeeper.v1.errors import FailedPrecondition, InvalidArgument, ResourceExhausted

_TILE_BYTES = 256 << 10
_BYTES_PER_THREAD = 2 << 20
"""Less than this is copied before another thread has woken up."""
_MAX_THREADS = 8
"""Enough to fill a socket's memory bandwidth."""
_STREAM_FROM_BYTES = 16 << 20
"""A call this large would not stay in the processor's caches, so its long cells bypass them."""
_LONG_CELL_BYTES = 8 << 10

_tile_source = helper(m.tile_source)
_tile_shift = helper(m.tile_shift)
_row_address = helper(m.row_address)


class CpuMover:
    """Runs moves in `arena`, for one caller at a time."""

    def __init__(self, arena: NDArray[np.uint8], sets: m.Sets) -> None:
        if not (arena.flags.c_contiguous and arena.flags.writeable):
            raise InvalidArgument("the arena must be contiguous and writable")
        self.table = m.MoveTable(sets, arena.nbytes, _TILE_BYTES)
        self._arena: NDArray[np.uint8] | None = arena
        self._addresses = (arena.ctypes.data, self.table.tiles, self.table.set_starts)
        self._move = entry(_move, *self._addresses, m.NO_MOVES, False, 0, 1)
        of_use = max(arena.nbytes // _BYTES_PER_THREAD, 1)
        self._threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS, of_use)
        self._pool = _started_pool(self._threads - 1)

    def run(self, moves: m.Moves) -> int:
        """Returns once the bytes have moved, with their number."""
        arena = self._arena  # Keeps it mapped until the end of this call.
        if arena is None:
            raise FailedPrecondition("the mover is closed")
        total = m.bytes_moved(self.table, moves)
        parts = min(total // _BYTES_PER_THREAD, self._threads)
        work = (*self._addresses, moves, total >= _STREAM_FROM_BYTES)
        if parts <= 1:
            self._move(*work, 0, 1)
            return total
        others = []
        try:
            for part in range(1, parts):
                others.append(self._pool.submit(self._move, *work, part, parts))
            self._move(*work, 0, parts)
        finally:
            wait(others)
        return total

    def close(self) -> None:
        """Ends the threads, and lets go of the arena."""
        self._arena = None
        self._pool.shutdown()


def _started_pool(threads: int) -> ThreadPoolExecutor:
    """A pool that failed to start a thread during a step would keep that move for a later one."""
    pool, started = ThreadPoolExecutor(max(threads, 1), "kvkeeper-move"), threading.Event()
    try:
        for _ in range(threads):
            pool.submit(started.wait)
    except RuntimeError as error:
        pool.shutdown(wait=False)
        raise ResourceExhausted(f"cannot start the threads that move blocks: {error}") from None
    finally:
        started.set()
    return pool


@jit
def _move(
    arena: int,  # its address
    tiles: NDArray[np.int64],  # [tiles, TILE_COLUMNS]
    set_starts: NDArray[np.int64],  # [sets + 1]
    moves: m.Moves,  # [moves, MOVE_COLUMNS]
    streams: bool,
    part: int,
    parts: int,
) -> None:
    for i in range(len(moves)):
        first = set_starts[moves[i, m.SET]]
        count = set_starts[moves[i, m.SET] + 1] - first
        share = (part + i) % parts  # Rotates, so that sets of few tiles are shared evenly too.
        for t in range(first + count * share // parts, first + count * (share + 1) // parts):
            is_window = tiles[t, m.IS_WINDOW]
            source = _tile_source(is_window, moves[i, m.SOURCE], moves[i, m.TEMPORAL_SOURCE])
            shift = _tile_shift(is_window, moves[i, m.SOURCE], moves[i, m.SHIFT])
            if source != moves[i, m.TARGET] or shift:
                _move_tile(arena, tiles, t, source, moves[i, m.TARGET], shift, streams)


@helper
def _move_tile(
    arena: int,
    tiles: NDArray[np.int64],
    t: int,
    source: int,
    target: int,
    shift: int,
    streams: bool,
) -> None:
    start, block_stride = arena + tiles[t, m.OFFSET], tiles[t, m.BLOCK_STRIDE]
    cell_bytes, lanes, rows = tiles[t, m.CELL_BYTES], tiles[t, m.LANES], tiles[t, m.ROWS]
    lane_stride, row_stride = tiles[t, m.LANE_STRIDE], tiles[t, m.ROW_STRIDE]
    if tiles[t, m.RUN_BYTES] and not shift:
        cell_bytes, lanes, rows = tiles[t, m.RUN_BYTES], 1, 1
    # Rows go in rising order, so a shift within a block reads each one before writing it.
    for row in range(rows - shift):
        to = _row_address(start, target, block_stride, row, row_stride)
        origin = _row_address(start, source, block_stride, row + shift, row_stride)
        if source < 0:
            for lane in range(lanes):
                zero(to + lane * lane_stride, cell_bytes)
        elif streams and cell_bytes >= _LONG_CELL_BYTES:
            for lane in range(lanes):
                stream(to + lane * lane_stride, origin + lane * lane_stride, cell_bytes)
        # A transposed window's cell is one element; a constant size makes its copy one instruction.
        elif cell_bytes == 2:
            _copy_lanes(to, origin, lanes, lane_stride, 2)
        elif cell_bytes == 4:
            _copy_lanes(to, origin, lanes, lane_stride, 4)
        else:
            _copy_lanes(to, origin, lanes, lane_stride, cell_bytes)


@helper
def _copy_lanes(to: int, origin: int, lanes: int, lane_stride: int, cell_bytes: int) -> None:
    for lane in range(lanes):
        memmove(to + lane * lane_stride, origin + lane * lane_stride, cell_bytes)
