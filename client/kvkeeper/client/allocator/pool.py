"""The blocks of one cache, and how many requests hold each."""

from array import array

import numpy as np
from numpy.typing import NDArray

from kvkeeper.client.allocator.cached import CachedBlocks
from kvkeeper.client.allocator.eviction import LeastRecentlyUsed
from kvkeeper.client.index.table import EntryTable, Ints


class BlockPool:
    """Hands out blank blocks first, and then evicts idle ones.

    A block is *held* by requests, or else free. A free block is *idle* if it is cached, and *blank*
    if it is not. Block 0, the null block, is none of these.
    """

    def __init__(self, num_blocks: int, num_groups: int) -> None:
        self.cached = CachedBlocks(num_blocks, num_groups)
        self.num_free = max(num_blocks - 1, 0)
        """Read only."""
        self._holders = [0] * num_blocks
        self._blank = _as_stack(np.arange(num_blocks - 1, 0, -1, dtype=np.int32))
        self._idle = LeastRecentlyUsed(num_blocks)

    def take(self, count: int) -> list[int]:
        """Holds `count` blocks for a request to write. There must be that many free ones."""
        blank, holders = self._blank, self._holders
        if count == 1 and blank:
            blocks = [blank.pop()]
        else:
            blocks = blank[: -count - 1 : -1].tolist()
            del blank[len(blank) - len(blocks) :]
            if len(blocks) < count:
                evicted = self._idle.evict(count - len(blocks))
                self.cached.remove(evicted)
                blocks += evicted
        for block in blocks:
            holders[block] = 1
        self.num_free -= count
        return blocks

    def share(self, blocks: list[int]) -> None:
        """Holds cached blocks for one more request."""
        holders, were_idle = self._holders, []
        for block in blocks:
            if not holders[block]:
                were_idle.append(block)
            holders[block] += 1
        if were_idle:
            self._idle.remove(were_idle)
            self.num_free -= len(were_idle)

    def give_back(self, blocks: list[int]) -> None:
        """Lets go of a run of a row. Its end is evicted first, being useless without its start."""
        holders, is_cached, idle = self._holders, self.cached.is_cached, []
        for block in reversed(blocks):
            held = holders[block]
            if held == 1:
                holders[block] = 0
                if is_cached[block]:
                    idle.append(block)
                else:
                    self._blank.append(block)
                    self.num_free += 1
            elif held:  # Nobody holds the null block.
                holders[block] = held - 1
        if idle:
            self._idle.add(idle)
            self.num_free += len(idle)

    def replace_entries(self, table: EntryTable, kept: list[int]) -> None:
        """Trusts only the table, and the present entries of the `kept` blocks.

        A block whose entry stays as it is keeps its place in the order of eviction.
        """
        lost, gained = self.cached.replace(table, kept)
        lost, gained = self._free_among(lost), self._free_among(gained)
        self._idle.remove_array(lost)
        self._idle.add_array(gained)
        if len(lost) or len(gained):
            blank = np.concatenate([self._blank, lost], dtype=np.uint32, casting="unsafe")
            self._blank = _as_stack(
                blank[np.frombuffer(self.cached.is_cached, np.uint8)[blank] == 0]
            )

    def _free_among(self, blocks: Ints) -> Ints:
        if self.num_free == len(self._holders) - 1:
            return blocks
        holders = map(self._holders.__getitem__, blocks.data)
        is_held: NDArray[np.bool] = np.fromiter(holders, np.bool, len(blocks))
        return blocks[~is_held]


def _as_stack(blocks: Ints) -> "array[int]":
    return array("I", blocks.astype(np.uint32).tobytes())
