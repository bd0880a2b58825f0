"""Index entries and lists of blocks, between their messages and numpy arrays."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kvkeeper.v1.cache_pb2 import BlockList, IndexEntries
from kvkeeper.v1.codec.wire import read_field, sized, tags_of
from kvkeeper.v1.errors import InvalidArgument

_HASH_BYTES = 32
_ENTRY_TAGS, _IDS_TAG = tags_of(IndexEntries), tags_of(BlockList)["ids"]


class Entries(NamedTuple):
    """`IndexEntries` as arrays of equal length."""

    groups: NDArray[np.int32]
    blocks: NDArray[np.int32]
    num_tokens: NDArray[np.int32]
    hashes: NDArray[np.uint8]  # [entries, 32]

    @classmethod
    def from_message(cls, message: IndexEntries) -> Self:
        """The arrays are read-only."""
        groups, blocks, num_tokens, hashes = _payloads(message)
        numbers = [np.frombuffer(each, np.int32) for each in (groups, blocks, num_tokens)]
        if any(len(each) * _HASH_BYTES != len(hashes) for each in numbers):
            raise InvalidArgument("the fields of the index entries differ in length")
        groups_, blocks_, tokens_ = numbers
        return cls(groups_, blocks_, tokens_, hashes_from(hashes))

    def to_message(self) -> IndexEntries:
        payloads = (field.tobytes() for field in (*self[:3], self.hashes))
        return IndexEntries.FromString(b"".join(map(sized, _ENTRY_TAGS.values(), payloads)))


def hashes_from(joined: bytes | memoryview) -> NDArray[np.uint8]:
    if len(joined) % _HASH_BYTES:
        raise InvalidArgument(f"hashes: {len(joined)} bytes are not a multiple of {_HASH_BYTES}")
    return np.frombuffer(joined, np.uint8).reshape(-1, _HASH_BYTES)


def blocks_from_message(message: BlockList) -> NDArray[np.int32]:
    return np.frombuffer(_payloads(message)[0], np.int32)


def blocks_to_message(blocks: NDArray[np.int32]) -> BlockList:
    return BlockList.FromString(sized(_IDS_TAG, blocks.tobytes()))


def _payloads(message: IndexEntries | BlockList) -> list[memoryview]:
    """Each field's bytes. The library writes a field in one piece, however it came."""
    encoded, at = message.SerializeToString(), 0
    payloads = dict.fromkeys(message.DESCRIPTOR.fields_by_number, memoryview(b""))
    while at < len(encoded):
        number, _, _, start, at = read_field(encoded, at, len(encoded))
        if number in payloads:
            payloads[number] = memoryview(encoded)[start:at]
    return list(payloads.values())
