"""The order in which cached blocks are evicted."""

from array import array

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

    def add(self, blocks: list[int]) -> None:
        """Takes blocks that have just become idle. The first of them is evicted first."""
        self._queue.fromlist(blocks)

    def add_array(self, blocks: Ints) -> None:
        """The same, for the many blocks that a read of the index brings."""
        self._queue.frombytes(blocks.astype(np.uint32).tobytes())

    def remove(self, blocks: list[int]) -> None:
        """Takes out blocks that are idle no longer."""
        skips = self._skips
        for block in blocks:
            skips[block] += 1
        self._num_skips += len(blocks)
        if self._num_skips > len(skips):
            self._drop_skipped()

    def remove_array(self, blocks: Ints) -> None:
        np.asarray(self._skips)[blocks] += 1
        self._num_skips += len(blocks)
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
        queue, skips = np.asarray(self._queue)[self._front :], np.asarray(self._skips)
        places = np.arange(len(queue), dtype=np.int32)
        last_places = np.zeros(len(skips), np.int32)
        last_places[queue] = places
        is_idle = np.bincount(queue, minlength=len(skips)) > skips
        kept = queue[np.sort(last_places[is_idle])]
        self._queue, self._front = array("I", kept.tobytes()), 0
        skips.fill(0)
        self._num_skips = 0
