"""The order in which cached blocks are evicted."""

from array import array
from collections.abc import Callable

import numpy as np

from kvkeeper.client.index.table import Ints


class LeastRecentlyUsed:
    """A queue of the idle blocks, which are cached and held by no request. The oldest goes first.

    A block that is removed stays in the array, and is skipped when it reaches the front.
    """

    def __init__(self, num_blocks: int) -> None:
        self._queue, self._front = array("I"), 0
        self._skips = array("I", [0]) * num_blocks
        """For each block, how many of its places in the queue are to be skipped."""
        self._num_skips = 0
        self.add: Callable[[list[int]], None] = self._queue.fromlist
        """Takes blocks that have just become idle. The first of them is evicted first."""

    def add_array(self, blocks: Ints) -> None:
        """Like `add`, for the many blocks that a read of the index brings."""
        self._queue.frombytes(blocks.astype(np.uint32).tobytes())

    def remove(self, blocks: list[int]) -> None:
        """Takes out blocks that are idle no longer."""
        skips = self._skips
        for block in blocks:
            skips[block] += 1
        self._count_skips(len(blocks))

    def remove_array(self, blocks: Ints) -> None:
        """Like `remove`, for many distinct blocks."""
        np.asarray(self._skips)[blocks] += 1
        self._count_skips(len(blocks))

    def _count_skips(self, count: int) -> None:
        self._num_skips += count
        if self._num_skips > len(self._skips):
            self._drop_skipped()

    def evict(self, count: int) -> list[int]:
        """Removes and returns this many blocks. The queue must have them."""
        queue, skips, front = self._queue, self._skips, self._front
        blocks: list[int] = []
        while missing := count - len(blocks):
            assert front + missing <= len(queue)
            for block in queue[front : front + missing]:
                if skips[block]:
                    skips[block] -= 1
                    self._num_skips -= 1
                else:
                    blocks.append(block)
            front += missing
        if front > len(skips):
            del queue[:front]
            front = 0
        self._front = front
        return blocks

    def _drop_skipped(self) -> None:
        """Bounds the array. An idle block's true place is its last one."""
        queue, skips = np.asarray(self._queue[self._front :]), np.asarray(self._skips)
        places = np.arange(len(queue), dtype=np.int32)
        last_places = np.zeros(len(skips), np.int32)
        last_places[queue] = places
        is_idle = np.bincount(queue, minlength=len(skips)) > skips
        kept = queue[np.sort(last_places[is_idle])]
        self._queue[:], self._front = array("I", kept.tobytes()), 0
        skips.fill(0)
        self._num_skips = 0
