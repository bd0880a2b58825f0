"""A hash table for compiled code, from a scope and a prefix's hash to the number of an entry.

Its owner numbers the entries, from 1, and keeps their values in arrays of its own. A scope keeps
equal hashes apart: it is the group in a prefix index. Several entries may have one key.
"""

import secrets
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvkeeper.config.limits import HASH_BYTES
from kvkeeper.kernels.compiler.jit import helper
from kvkeeper.kernels.tables import Int32s, Records, record

Words: TypeAlias = NDArray[np.uint64]
HASH_WORDS = HASH_BYTES // 8
NO_ENTRY = 0

KEY = record(
    hash=f"{HASH_WORDS}u8",
    scope="i4",
    next="i4",  # The neighbours in its bucket. With both, an entry leaves without a search.
    previous="i4",
)

_SPREAD = np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio.
_HALF = np.uint64(32)


class HashTable(NamedTuple):
    keys: Records  # [1 + capacity] KEY, by entry
    buckets: Int32s  # [a power of two] the newest entry of each
    seed: int  # Clients choose the hashes, and must not be able to choose the buckets.


def new_hash_table(capacity: int) -> HashTable:
    buckets = np.zeros(1 << capacity.bit_length(), np.int32)
    return HashTable(np.zeros(1 + capacity, KEY), buckets, secrets.randbits(62))


def as_words(hashes: NDArray[np.uint8]) -> Words:
    """An aligned, writable copy of [count, HASH_BYTES] hashes, as [count, HASH_WORDS]."""
    return hashes.copy().view(np.uint64)


@helper
def bucket_of(table: HashTable, scope: int, words: Words) -> int:
    mixed = np.uint64(table.seed + scope)
    for i in range(HASH_WORDS):
        mixed = (mixed ^ words[i]) * _SPREAD
        mixed ^= mixed >> _HALF
    return np.int64(mixed * _SPREAD >> _HALF) & (len(table.buckets) - 1)  # type: ignore[return-value]


@helper
def has_key(table: HashTable, entry: int, scope: int, words: Words) -> bool:
    key = table.keys[entry]
    is_equal: bool = key.scope == scope
    for i in range(HASH_WORDS):
        is_equal &= key.hash[i] == words[i]
    return is_equal


@helper
def find(table: HashTable, scope: int, words: Words) -> int:
    """The newest entry with this key, or NO_ENTRY."""
    entry: int = table.buckets[bucket_of(table, scope, words)]
    while entry != NO_ENTRY and not has_key(table, entry, scope, words):
        entry = table.keys[entry].next
    return entry


@helper
def insert(table: HashTable, entry: int, scope: int, words: Words) -> None:
    """`entry` is not in the table."""
    key, bucket = table.keys[entry], bucket_of(table, scope, words)
    for i in range(HASH_WORDS):
        key.hash[i] = words[i]
    key.scope, key.next, key.previous = scope, table.buckets[bucket], NO_ENTRY
    table.keys[key.next].previous = entry  # The key of NO_ENTRY takes writes that mean nothing.
    table.buckets[bucket] = entry


@helper
def erase(table: HashTable, entry: int) -> None:
    """`entry` is in the table."""
    key = table.keys[entry]
    table.keys[key.next].previous = key.previous
    if key.previous == NO_ENTRY:
        table.buckets[bucket_of(table, key.scope, key.hash)] = key.next
    else:
        table.keys[key.previous].next = key.next
