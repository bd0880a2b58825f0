"""Moves on the CPU: one compiled call, shared among threads when there is much to copy."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
from numpy.typing import NDArray

from kvkeeper.kernels.compiler.jit import entry, helper, jit
from kvkeeper.kernels.cpu.addresses import memmove, stream, zero
from kvkeeper.kernels.moves import (
    BLOCK_STRIDE,
    CELL_BYTES,
    IS_WINDOW,
    LANE_STRIDE,
    LANES,
    NO_MOVES,
    OFFSET,
    ROW_STRIDE,
    ROWS,
    RUN_BYTES,
    SET,
    SHIFT,
    SOURCE,
    TARGET,
    TEMPORAL_SOURCE,
    Moves,
    MoveTable,
    Sets,
    bytes_moved,
    row_address,
    tile_shift,
    tile_source,
)
from kvkeeper.v1.errors import FailedPrecondition, InvalidArgument, ResourceExhausted

_TILE_BYTES = 256 << 10
_BYTES_PER_THREAD = 2 << 20
"""One thread copies this much in the time that it takes to wake another."""
_MAX_THREADS = 8
"""This many threads use up a processor's memory bandwidth."""
_STREAM_FROM_BYTES = 16 << 20
"""A call this large would not stay in the processor's caches, so its long cells bypass them."""
_LONG_CELL_BYTES = 8 << 10

_tile_source = helper(tile_source)
_tile_shift = helper(tile_shift)
_row_address = helper(row_address)


class CpuMover:
    """Runs moves in `arena`, for one caller at a time."""

    def __init__(self, arena: NDArray[np.uint8], sets: Sets) -> None:
        if not (arena.flags.c_contiguous and arena.flags.writeable):
            raise InvalidArgument("the arena must be contiguous and writable")
        self.table = MoveTable(sets, arena.nbytes, _TILE_BYTES)
        self._arena: NDArray[np.uint8] | None = arena
        self._addresses = (arena.ctypes.data, self.table.tiles, self.table.set_starts)
        self._move = entry(_move, *self._addresses, NO_MOVES, False, 0, 1)
        of_use = max(arena.nbytes // _BYTES_PER_THREAD, 1)
        self._threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS, of_use)
        self._pool = _started_pool(self._threads - 1)

    def run(self, moves: Moves) -> int:
        """Runs the moves to their end, and returns the number of bytes written."""
        arena = self._arena  # Keeps it mapped until the end of this call.
        if arena is None:
            raise FailedPrecondition("the mover is closed")
        total = bytes_moved(self.table, moves)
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
    """Starts all of a pool's threads now.

    If a thread failed to start during a step, the pool would keep its work queued, and would run
    those moves in the middle of a later step.
    """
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
    tiles: NDArray[np.int64],  # [tiles, TILE_FIELDS]
    set_starts: NDArray[np.int64],  # [sets + 1]
    moves: Moves,  # [moves, MOVE_FIELDS]
    streams: bool,  # whether long copies bypass the processor's caches
    part: int,  # which share of each move's tiles this thread takes
    parts: int,
) -> None:
    for i in range(len(moves)):
        first = set_starts[moves[i, SET]]
        count = set_starts[moves[i, SET] + 1] - first
        share = (part + i) % parts  # Rotates, so that sets of few tiles are shared evenly too.
        for t in range(first + count * share // parts, first + count * (share + 1) // parts):
            is_window = tiles[t, IS_WINDOW]
            source = _tile_source(is_window, moves[i, SOURCE], moves[i, TEMPORAL_SOURCE])
            shift = _tile_shift(is_window, moves[i, SOURCE], moves[i, SHIFT])
            if source != moves[i, TARGET] or shift:
                _move_tile(arena, tiles, t, source, moves[i, TARGET], shift, streams)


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
    start, block_stride = arena + tiles[t, OFFSET], tiles[t, BLOCK_STRIDE]
    cell_bytes, lanes, rows = tiles[t, CELL_BYTES], tiles[t, LANES], tiles[t, ROWS]
    lane_stride, row_stride = tiles[t, LANE_STRIDE], tiles[t, ROW_STRIDE]
    if tiles[t, RUN_BYTES] and not shift:
        cell_bytes, lanes, rows = tiles[t, RUN_BYTES], 1, 1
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
