"""The prefix index: what the scheduler has said that each block holds.

An entry counts while no step after its own has been accepted that writes its block. So a write
cancels entries, pending ones included, without ever looking for them.
"""

from typing import Any

import numpy as np
from numpy.lib.recfunctions import repack_fields
from numpy.typing import NDArray

from kvkeeper.config.limits import HASH_BYTES, MAX_HASHES_PER_BLOCK
from kvkeeper.kernels.compiler.jit import entry, helper, jit
from kvkeeper.kernels.parsed_step import Field, ParsedStep, values_of
from kvkeeper.kernels.tables import CURRENT, UNKNOWN_TOKENS, Int64s, Kind, Records, Tables, record
from kvkeeper.server.session.scanner import Scanner

ENTRY = record(serial="i8", group="i4", block="i4", tokens="i4", hash=f"{HASH_BYTES}u1")
"""Serial 0 stands for no entry."""

_LEAST_ROOM = 1024


@helper
def _may_hold(tables: Tables, held: np.record, group: int, tokens: int) -> bool:
    """Whether a prefix of so many tokens can end in the block, by what steps have put there."""
    if held.state_tokens == UNKNOWN_TOKENS:
        return True
    if held.group != group or tokens > held.state_tokens:
        return False
    spec = tables.groups[group]
    if spec.kind != Kind.ATTENTION:
        return tokens == held.state_tokens  # type: ignore[no-any-return]
    return (tokens - 1) // spec.tokens_per_block == (held.state_tokens - 1) // spec.tokens_per_block  # type: ignore[no-any-return]


@jit
def _publish(
    tables: Tables,
    newest: Records,
    older: Records,
    num_older: int,
    step: ParsedStep,
    message: bytes,
    serial: int,
    progress: Int64s,
) -> int:
    """Goes on from entry `progress[0]`, and counts in `progress[1]` those that are untrue.

    Appends displaced entries to `older`, stops when that is full, and returns how many it has.
    """
    groups, blocks = (
        values_of(step, Field.PUBLISHED_GROUPS),
        values_of(step, Field.PUBLISHED_BLOCKS),
    )
    all_tokens = values_of(step, Field.PUBLISHED_TOKENS)
    for i in range(progress[0], len(blocks)):
        group, block, tokens = groups[i], blocks[i], all_tokens[i]
        held, own = tables.pool[block], newest[block]
        if held.written_at > serial or held.origin != CURRENT:
            continue
        if not _may_hold(tables, held, group, tokens):
            progress[1] += 1
            continue
        start = step.starts[Field.PUBLISHED_HASHES.value] + i * HASH_BYTES
        if own.serial and own.serial >= held.written_at:
            same = own.group == group and own.tokens == tokens
            for byte in range(HASH_BYTES):
                same &= own.hash[byte] == message[start + byte]
            if not same:
                older[num_older] = own
                num_older += 1
        own.serial, own.group, own.block, own.tokens = serial, group, block, tokens
        for byte in range(HASH_BYTES):
            own.hash[byte] = message[start + byte]
        if num_older == len(older):
            progress[0] = i + 1
            break
    return num_older


class PrefixIndex:
    def __init__(self, tables: Tables, scanner: Scanner) -> None:
        self._tables, self._scanner = tables, scanner
        self.newest = np.zeros(len(tables.pool), ENTRY)
        """Each block's last entry, whether it still counts or not."""
        self._older, self._num_older = np.zeros(_LEAST_ROOM, ENTRY), 0
        self._progress = np.zeros(2, np.int64)
        self._publish = entry(_publish, *self._arguments(b"", 0))

    def _arguments(self, message: bytes, serial: int) -> tuple[Any, ...]:
        entries = self.newest, self._older, self._num_older
        return self._tables, *entries, self._scanner.columns, message, serial, self._progress

    def publish(self, message: bytes, serial: int) -> int:
        """Adds a finished step's entries. Returns how many were left out as untrue."""
        self._scanner.scan(message)
        self._progress.fill(0)
        while True:
            if self._num_older == len(self._older):
                self._make_room()
            self._num_older = self._publish(*self._arguments(message, serial))
            if self._num_older < len(self._older):
                return int(self._progress[1])

    def _make_room(self) -> None:
        kept = _thin(self._older[self._counts(self._older)], spared=MAX_HASHES_PER_BLOCK)
        self._older, self._num_older = np.zeros(2 * len(kept) + _LEAST_ROOM, ENTRY), len(kept)
        self._older[: len(kept)] = kept

    def _counts(self, entries: Records) -> NDArray[np.bool]:
        written_at = self._tables.pool["written_at"][entries["block"]]
        counts: NDArray[np.bool] = entries["serial"] >= np.maximum(written_at, 1)
        return counts

    def indexed(self) -> NDArray[np.bool]:
        """Whether each block has an entry."""
        return self._counts(self.newest)

    def entries(self) -> Records:
        """A copy for `oldest_first`. A block's entries are in order, and may repeat."""
        everything = np.concatenate([self._older[: self._num_older], self.newest], dtype=ENTRY)
        return everything[self._counts(everything)]

    def clear(self) -> None:
        self.newest["serial"] = 0
        self._num_older = 0


def oldest_first(entries: Records) -> Records:
    entries = _thin(entries, spared=1)
    return entries[np.lexsort((entries["tokens"], entries["serial"]))]


def _thin(entries: Records, spared: int) -> Records:
    """Leaves a block with over `spared` entries its last distinct ones, up to the limit."""
    blocks = entries["block"]
    _, owners, counts = np.unique(blocks, return_inverse=True, return_counts=True)
    kept = counts[owners] <= spared
    latest_first = np.flatnonzero(~kept)[::-1]
    keys = repack_fields(entries[["block", "group", "tokens", "hash"]][latest_first])
    _, distinct = np.unique(keys.view(f"V{keys.itemsize}"), return_index=True)
    by_block = latest_first[distinct[np.lexsort((distinct, keys["block"][distinct]))]]
    age = np.arange(len(by_block)) - np.searchsorted(blocks[by_block], blocks[by_block])
    kept[by_block[age < MAX_HASHES_PER_BLOCK]] = True
    return entries[kept]
