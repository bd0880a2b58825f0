"""A hash table from (group, hash) to a block, in arrays that take many changes at once."""

import numpy as np

from kvkeeper.client.index.table import HASH, Ints, equal_hashes
from kvkeeper.config.limits import HASH_BYTES, MAX_BLOCKS, MAX_GROUPS

_WORDS = HASH_BYTES // 8
_BUCKETS_PER_BLOCK = 4
_FEW = 8
"""Up to this many hashes are looked up faster one by one than with numpy's calls."""


class HashChains:
    """Each bucket has a doubly linked list of blocks, which block 0 ends.

    No change walks a list, so it costs nothing that many blocks have one hash, as they do when a
    prompt is repeated. The owner writes `tags` and `hashes`, and then calls `link`.
    """

    def __init__(self, num_blocks: int) -> None:
        self.tags = bytearray(num_blocks)
        """A block is found only while this is 1 + its group. So removing it is one write."""
        self.tags_array = np.frombuffer(self.tags, np.uint8)
        self.hashes = np.zeros(num_blocks, HASH)
        num_buckets = 1 << (_BUCKETS_PER_BLOCK * num_blocks - 1).bit_length()
        self._num_blocks, self._mask = num_blocks, num_buckets - 1
        # A node is a block, or num_blocks + a bucket. A block that is in no list has no previous.
        # An entry's bucket is the low bits of its hash, plus its group.
        self._next = np.zeros(num_blocks + num_buckets + MAX_GROUPS, np.int32)
        self._previous = np.zeros(num_blocks, np.int32)
        self._heads = self._next[num_blocks:]
        self._is_leaving = np.zeros(num_blocks + 1, np.bool)
        # Python reads single items much faster from these than from numpy's arrays.
        self._next_view, self._hash_bytes = self._next.data, self.hashes.view(np.uint8).data

    def find_one(self, group: int, key: bytes) -> int:
        """A block with this hash, or 0."""
        bucket = (int.from_bytes(key[:4], "little") & self._mask) + group
        return self._find_after(self._num_blocks + bucket, group, key)

    def find(self, group: int, keys: list[bytes]) -> list[int]:
        """A block or 0 for each hash."""
        if len(keys) <= _FEW:
            return [self.find_one(group, key) for key in keys]
        words = np.frombuffer(b"".join(keys), np.int64)
        firsts = self._heads[group:][words[::_WORDS] & self._mask].astype(np.intp)
        is_found = equal_hashes(self.hashes.take(firsts), words)
        is_found &= self.tags_array[firsts] == group + 1
        blocks: list[int] = firsts.tolist()
        # The first block of a list settles most lookups. The others go on one by one.
        for at in (~is_found).nonzero()[0].tolist():
            if blocks[at]:
                blocks[at] = self._find_after(blocks[at], group, keys[at])
        return blocks

    def _find_after(self, node: int, group: int, key: bytes) -> int:
        while node := self._next_view[node]:
            start = node * HASH_BYTES
            if self.tags[node] == group + 1 and self._hash_bytes[start : start + HASH_BYTES] == key:
                break
        return node

    def link(self, blocks: Ints) -> None:
        """Puts each of these distinct blocks at the head of the list that its hash now selects."""
        if not len(blocks):
            return
        self._unlink(blocks[self._previous[blocks] != 0])
        words = self.hashes.view(np.int64)[::_WORDS][blocks]
        buckets = (words & self._mask) + self.tags_array[blocks] - 1
        pairs = np.sort(buckets * MAX_BLOCKS + blocks)
        heads, blocks = pairs // MAX_BLOCKS + self._num_blocks, pairs & (MAX_BLOCKS - 1)
        # Each block goes between its bucket's head and the old first block, except that the new
        # blocks of one bucket follow each other.
        before, after = heads.copy(), self._next[heads].astype(np.intp)
        followed = np.flatnonzero(heads[1:] == heads[:-1])
        after[followed], before[followed + 1] = blocks[followed + 1], blocks[followed]
        self._next[blocks], self._previous[blocks] = after, before
        self._next[before], self._previous[after] = blocks, blocks

    def _unlink(self, blocks: Ints) -> None:
        is_leaving = self._is_leaving
        is_leaving[blocks] = True
        # Each round doubles the number of leaving neighbours that a block's link jumps over.
        for links in self._previous, self._next:
            left = blocks
            while len(left := left[is_leaving.take(links[left], mode="clip")]):
                links[left] = links[links[left]]
        before, after = self._previous[blocks], self._next[blocks]
        self._next[before], self._previous[after] = after, before
        is_leaving[blocks] = False
