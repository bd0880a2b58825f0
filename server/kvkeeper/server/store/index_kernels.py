"""The prefix index's arrays, and the compiled functions that change and read them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvkeeper.config.limits import HASH_BYTES, MAX_HASHES_PER_BLOCK
from kvkeeper.kernels.compiler.jit import helper, jit
from kvkeeper.kernels.hash_table import NO_ENTRY, HashTable, Words, erase, find, has_key, insert
from kvkeeper.kernels.tables import CURRENT, UNKNOWN_TOKENS, Int32s, Int64s, Kind, Records, record
from kvkeeper.v1.codec.entries import Entries

ENTRY = record(
    revision="i8",  # When it was added. It is 0 once the entry has been removed.
    block="i4",
    tokens="i4",
    older="i4",  # The block's entry before this one. Removed entries are linked by it too.
)
STATE = record(
    revision="i8",
    used="i8",  # The highest entry number that has been handed out.
    removed="i8",  # The first of the removed entries, which are handed out again.
    untrue="i8",  # Counts the entries that `add` has left out as untrue.
)


class Arrays(NamedTuple):
    state: Records  # [1] STATE
    table: HashTable  # Its scopes are the groups.
    entries: Records  # [1 + capacity] ENTRY, numbered as in the table
    pool: Records  # [num_blocks] BLOCK, of which the index writes only `newest_entry`
    groups: Records  # [groups] GROUP
    log: Int32s  # [changes] the block that revision r changed is at r % changes
    words: Words  # [HASH_WORDS] scratch for one hash, which may lie unaligned in its message


@helper
def _log_change(index: Arrays, block: int) -> int:
    state = index.state[0]
    state.revision += 1
    index.log[state.revision % len(index.log)] = block
    return state.revision  # type: ignore[no-any-return]


@helper
def _discard(index: Arrays, entry: int) -> int:
    """Returns the block's entry before this one. The caller mends the block's list."""
    state, own = index.state[0], index.entries[entry]
    older: int = own.older
    erase(index.table, entry)
    own.revision, own.older, state.removed = 0, state.removed, entry
    return older


@helper
def _take_words(index: Arrays, hashes: NDArray[np.uint8], i: int) -> None:
    scratch = index.words.view(np.uint8)
    for byte in range(HASH_BYTES):
        scratch[byte] = hashes[i, byte]


@helper
def _ends_in(group: np.record, tokens: int, held_tokens: int) -> bool:
    """Whether a prefix ends in a block that holds the end of one of `held_tokens` tokens."""
    if group.kind != Kind.ATTENTION:
        return tokens == held_tokens
    per_block: int = group.tokens_per_block
    return tokens <= held_tokens and (tokens - 1) // per_block == (held_tokens - 1) // per_block


@helper
def _is_valid(index: Arrays, group: int, block: int, tokens: int, serial: int) -> bool:
    """Whether an entry that the step with this serial has published may enter the index.

    This is the only test of an entry. One that passes stays valid until its block is written
    again or the index is dropped, and both of those remove it.
    """
    held = index.pool[block]
    if held.written_at > serial or held.origin != CURRENT:
        return False
    if held.state_tokens == UNKNOWN_TOKENS:  # The worker has declared the write, and is trusted.
        return True
    is_true: bool = held.group == group and _ends_in(index.groups[group], tokens, held.state_tokens)
    index.state[0].untrue += not is_true
    return is_true


@helper
def _make_way(index: Arrays, group: int, block: int, tokens: int) -> None:
    """Discards the block's entry that equals the new one, or else its oldest if it has too many."""
    newer, entry, count = NO_ENTRY, index.pool[block].newest_entry, 1
    while entry != NO_ENTRY:
        own = index.entries[entry]
        is_equal = own.tokens == tokens and has_key(index.table, entry, group, index.words)
        if is_equal or count == MAX_HASHES_PER_BLOCK:
            if newer == NO_ENTRY:
                index.pool[block].newest_entry = _discard(index, entry)
            else:
                index.entries[newer].older = _discard(index, entry)
            return
        newer, entry, count = entry, own.older, count + 1


@jit
def add(index: Arrays, new: Entries, serial: int, start: int) -> int:
    """Adds the valid ones from `start` on. Returns where it stopped, early if it has no room."""
    state = index.state[0]
    for i in range(start, len(new.blocks)):
        if state.removed == NO_ENTRY and state.used + 1 == len(index.entries):
            return i
        group, block, tokens = new.groups[i], new.blocks[i], new.num_tokens[i]
        if not _is_valid(index, group, block, tokens, serial):
            continue
        _take_words(index, new.hashes, i)
        _make_way(index, group, block, tokens)
        if state.removed == NO_ENTRY:
            state.used += 1
            entry = state.used
        else:
            entry, state.removed = state.removed, index.entries[state.removed].older
        own, held = index.entries[entry], index.pool[block]
        own.revision, own.block, own.tokens = _log_change(index, block), block, tokens
        own.older, held.newest_entry = held.newest_entry, entry
        insert(index.table, entry, group, index.words)
    return len(new.blocks)


@jit
def remove(index: Arrays, blocks: Int32s) -> None:
    for block in blocks:
        held = index.pool[block]
        if held.newest_entry != NO_ENTRY:
            _log_change(index, block)
        while held.newest_entry != NO_ENTRY:
            held.newest_entry = _discard(index, held.newest_entry)


@jit
def look_up(index: Arrays, group: int, hashes: NDArray[np.uint8], blocks: Int32s) -> None:
    for i in range(len(blocks)):
        _take_words(index, hashes, i)
        blocks[i] = index.entries[find(index.table, group, index.words)].block


@jit
def list_entries(index: Arrays, blocks: Int32s, entries: Int32s) -> int:
    """Returns how many entries these blocks have, and lists as many of them as fit."""
    count = 0
    for block in blocks:
        entry = index.pool[block].newest_entry
        while entry != NO_ENTRY:
            if count < len(entries):
                entries[count] = entry
            entry, count = index.entries[entry].older, count + 1
    return count


@jit
def read(
    index: Arrays, entries: Int32s, revisions: Int64s, out: Entries, found: NDArray[np.bool]
) -> int:
    """Copies out those of the entries that still have these revisions. Returns their count."""
    count, words = 0, index.words.view(np.uint8)
    for i, entry in enumerate(entries):
        own, key = index.entries[entry], index.table.keys[entry]
        found[i] = entry <= index.state[0].used and own.revision == revisions[i]
        if found[i]:
            out.groups[count], out.blocks[count] = key.scope, own.block
            out.num_tokens[count] = own.tokens
            for word in range(len(index.words)):
                index.words[word] = key.hash[word]
            for byte in range(HASH_BYTES):
                out.hashes[count, byte] = words[byte]
            count += 1
    return count
