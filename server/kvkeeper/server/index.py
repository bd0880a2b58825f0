"""The prefix index: what the scheduler has said that each block holds.

An entry counts while no step after its own has been accepted that writes its block. So a write
cancels entries, pending ones included, without ever looking for them.
"""

import numpy as np
from numpy.typing import NDArray

from kvkeeper.config.limits import HASH_BYTES, MAX_HASHES_PER_BLOCK
from kvkeeper.kernels.columns import Columns, Field, column
from kvkeeper.kernels.jit import entry, jit
from kvkeeper.kernels.tables import UNKNOWN_TOKENS, Int64s, Kind, Records, Tables, record
from kvkeeper.server.scanner import Scanner

ENTRY = record(serial="i8", group="i4", block="i4", tokens="i4", hash=f"{HASH_BYTES}u1")
"""Serial 0 stands for no entry."""

_ALL_PUBLISHED = -1


@jit
def _publish(
    tables: Tables, newest: Records, step: Columns, message: bytes, serial: int, progress: Int64s
) -> int:
    """Goes on from entry `progress[0]`, and counts in `progress[1]` those that are untrue.

    Stops at a block that has another entry, which the caller must set aside, and returns it.
    """
    groups, blocks = column(step, Field.PUBLISHED_GROUPS), column(step, Field.PUBLISHED_BLOCKS)
    all_tokens = column(step, Field.PUBLISHED_TOKENS)
    for i in range(progress[0], len(blocks)):
        group, block, tokens = groups[i], blocks[i], all_tokens[i]
        held, own = tables.pool[block], newest[block]
        if held.written_at > serial:
            continue
        is_state = tables.groups[group].kind != Kind.ATTENTION
        if is_state and held.state_tokens != tokens and held.state_tokens != UNKNOWN_TOKENS:
            progress[1] += 1
            continue
        start = step.starts[Field.PUBLISHED_HASHES.value] + i * HASH_BYTES
        if own.serial and own.serial >= held.written_at:
            same = own.group == group and own.tokens == tokens
            for byte in range(HASH_BYTES):
                same &= own.hash[byte] == message[start + byte]
            if not same:
                progress[0] = i
                return block  # type: ignore[no-any-return]
        own.serial, own.group, own.block, own.tokens = serial, group, block, tokens
        for byte in range(HASH_BYTES):
            own.hash[byte] = message[start + byte]
    return _ALL_PUBLISHED


class PrefixIndex:
    def __init__(self, tables: Tables, scanner: Scanner) -> None:
        self._tables, self._scanner = tables, scanner
        self.newest = np.zeros(len(tables.pool), ENTRY)
        """Each block's last entry, whether it still counts or not."""
        self._older: dict[int, Records] = {}
        self._progress = np.zeros(2, np.int64)
        self._publish = entry(
            _publish, tables, self.newest, scanner.columns, b"", 0, self._progress
        )

    def publish(self, message: bytes, serial: int) -> int:
        """Adds a finished step's entries. Returns how many were left out because their block holds
        the state of another number of tokens.
        """
        self._scanner.scan(message)
        self._progress.fill(0)
        arguments = (
            self._tables,
            self.newest,
            self._scanner.columns,
            message,
            serial,
            self._progress,
        )
        while (block := self._publish(*arguments)) != _ALL_PUBLISHED:
            older, last = self._older.get(block, self.newest[:0]), self.newest[block]
            differs = (older["group"] != last["group"]) | (older["tokens"] != last["tokens"])
            kept = np.append(older[differs | (older["hash"] != last["hash"]).any(axis=1)], last)
            self._older[block] = kept[self._counts(kept)][1 - MAX_HASHES_PER_BLOCK :].astype(ENTRY)
            self.newest["serial"][block] = 0
        return int(self._progress[1])

    def _counts(self, entries: Records) -> NDArray[np.bool]:
        written_at = self._tables.pool["written_at"][entries["block"]]
        counts: NDArray[np.bool] = entries["serial"] >= np.maximum(written_at, 1)
        return counts

    def indexed(self) -> NDArray[np.bool]:
        """Whether each block has an entry."""
        return self._counts(self.newest)

    def entries(self) -> Records:
        """A copy of every entry, in no order and perhaps some twice."""
        everything = np.concatenate([*self._older.values(), self.newest], dtype=ENTRY)
        return everything[self._counts(everything)]

    def clear(self) -> None:
        self.newest["serial"] = 0
        self._older.clear()


def oldest_first(entries: Records) -> Records:
    """Also keeps only the last of equal entries."""
    entries = entries[np.lexsort((entries["tokens"], entries["serial"]))]
    (repeated,) = np.nonzero(np.bincount(entries["block"])[entries["block"]] > 1)
    keys = ((e["block"], e["group"], e["tokens"], e["hash"].tobytes()) for e in entries[repeated])
    last = dict(zip(keys, repeated, strict=True))
    return np.delete(entries, np.setdiff1d(repeated, list(last.values())))
