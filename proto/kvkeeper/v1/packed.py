"""Protobuf's encoding, for the two messages that every step sends.

A packed `repeated sfixed32` is a little-endian array after its tag and length, and a message is its
fields end to end. Joining those bytes spares a call per element, and a trip into the library, whose
code has left the caches since the last step.
"""

import struct
from collections.abc import Collection

from google.protobuf.message import Message

from kvkeeper.v1.errors import InvalidArgument

VARINT, FIXED64, SIZED, FIXED32 = 0, 1, 2, 5
"""The wire types."""


def varint(value: int) -> bytes:
    if value < 0x80:
        return value.to_bytes()
    if value < 0x4000:
        return (value >> 7 << 8 | 0x80 | value & 0x7F).to_bytes(2, "little")
    return (0x80 | value & 0x7F).to_bytes() + varint(value >> 7)


def tags_of(message: type[Message]) -> dict[str, bytes]:
    """What precedes each field, by name. The message has no single fixed-width number."""
    tags = {}
    for field in message.DESCRIPTOR.fields:
        is_number = field.type in (field.TYPE_UINT32, field.TYPE_UINT64, field.TYPE_BOOL)
        tags[field.name] = varint(field.number << 3 | (VARINT if is_number else SIZED))
    return tags


def sized(tag: bytes, payload: bytes) -> bytes:
    """A field of bytes, text, a column or a message."""
    return tag + varint(len(payload)) + payload


def pack(field: str, values: Collection[int]) -> bytes:
    """A column's payload. `field` names it in an error."""
    try:
        return struct.pack(f"<{len(values)}i", *values)
    except struct.error as error:
        raise InvalidArgument(f"{field}: every value must be a 32-bit integer ({error})") from None
