"""Chained hashes of a request's tokens, the same in every process."""

import struct
from collections.abc import Sequence
from hashlib import sha256

from kvkeeper.v1.errors import InvalidArgument


def pack_tokens(tokens: Sequence[int]) -> bytes:
    try:
        return struct.Struct(f"<{len(tokens)}I").pack(*tokens)
    except struct.error as error:
        raise InvalidArgument("tokens must be integers from 0 to 2**32 - 1") from error


class Prefix:
    """A request's known tokens, and a hash after each `unit` of them.

    The owner appends to `tokens` as samples arrive, and never changes those that are there.
    A hash also covers the `ahead` tokens after its unit, and exists once those are known.
    """

    __slots__ = ("_ahead", "_hashes", "_root", "_unit", "tokens")

    def __init__(
        self, tokens: list[int], unit: int, fingerprint: str, salt: bytes, ahead: int = 0
    ) -> None:
        self.tokens = tokens
        self._unit, self._ahead = unit, ahead
        self._root = sha256(sha256(fingerprint.encode()).digest() + sha256(salt).digest()).digest()
        self._hashes: list[bytes] = []

    def hashes(self, tokens_per_block: int, start: int, stop: int) -> list[bytes]:
        """The hashes of the prefixes that end blocks `start` to `stop - 1`."""
        stride = tokens_per_block // self._unit
        if stop * stride > len(self._hashes):
            self._hash_up_to(stop * tokens_per_block)
        return self._hashes[(start + 1) * stride - 1 : stop * stride : stride]

    def _hash_up_to(self, num_tokens: int) -> None:
        hashes = self._hashes
        packed = pack_tokens(self.tokens[len(hashes) * self._unit : num_tokens + self._ahead])
        size = 4 * (self._unit + self._ahead)
        chain = hashes[-1] if hashes else self._root
        hashes += [
            chain := sha256(chain + packed[at : at + size]).digest()
            for at in range(0, len(packed) - size + 1, 4 * self._unit)
        ]
