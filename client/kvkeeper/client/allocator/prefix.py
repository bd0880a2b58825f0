"""Chained hashes of a request's tokens, the same in every process."""

from array import array
from collections.abc import Sequence
from hashlib import sha256

import numpy as np

from kvkeeper.v1.errors import InvalidArgument


def pack_tokens(tokens: Sequence[int]) -> "array[int]":
    packed = array("I")
    try:
        packed.fromlist(tokens if isinstance(tokens, list) else list(tokens))
    except (TypeError, OverflowError) as error:
        raise InvalidArgument("tokens must be integers from 0 to 2**32 - 1") from error
    return packed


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
        start, stop = len(hashes) * self._unit, num_tokens + self._ahead
        if not start and len(self.tokens) <= stop + self._unit:  # This spares a prompt a copy.
            packed = pack_tokens(self.tokens)[:stop].tobytes()
        else:
            packed = pack_tokens(self.tokens[start:stop]).tobytes()
        size, stride = 4 * (self._unit + self._ahead), 4 * self._unit
        chain = hashes[-1] if hashes else self._root
        if len(packed) == size:  # A decode fills one unit at a time.
            hashes.append(sha256(chain + packed).digest())
        elif len(packed) > size:
            count = (len(packed) - size) // stride + 1
            units = np.ndarray(count, f"V{size}", packed, strides=stride).tolist()
            hashes += [chain := sha256(chain + unit).digest() for unit in units]
