"""Writes and reads single fields. The readers are plain enough for the server to compile."""

import struct
from collections.abc import Collection

from google.protobuf.message import Message

from kvkeeper.v1.errors import InvalidArgument

VARINT, FIXED64, SIZED, FIXED32 = 0, 1, 2, 5
"""The wire types."""

_LARGEST = 1 << 62  # Numbers are capped as they are read, so that sums of them stay positive.


def varint(value: int) -> bytes:
    if value < 0x80:
        return value.to_bytes()
    if value < 0x4000:
        return (value >> 7 << 8 | 0x80 | value & 0x7F).to_bytes(2, "little")
    return (0x80 | value & 0x7F).to_bytes() + varint(value >> 7)


def tags_of(message: type[Message]) -> dict[str, bytes]:
    """The bytes that precede each field, by name. It does not cover single fixed-width numbers."""
    tags = {}
    for field in message.DESCRIPTOR.fields:
        is_number = field.type in (field.TYPE_UINT32, field.TYPE_UINT64, field.TYPE_BOOL)
        tags[field.name] = varint(field.number << 3 | (VARINT if is_number else SIZED))
    return tags


def sized(tag: bytes, payload: bytes) -> bytes:
    """A field that holds bytes, text, a packed array or a message."""
    return tag + varint(len(payload)) + payload


def pack(field: str, values: Collection[int]) -> bytes:
    """The payload of a `repeated sfixed32`. `field` names it in an error."""
    try:
        return struct.pack(f"<{len(values)}i", *values)
    except struct.error as error:
        raise InvalidArgument(f"{field}: every value must be a 32-bit integer ({error})") from None


def read_varint(message: bytes, at: int) -> tuple[int, int]:
    """Returns the value and where it ends, which is past the message if it is cut off."""
    value = 0
    for shift in range(0, 70, 7):
        if at >= len(message):
            break
        byte = message[at] + 0  # In compiled code, this makes it a signed 64-bit integer.
        at += 1
        if shift < 56:
            value |= (byte & 0x7F) << shift
        elif byte & 0x7F:
            value = _LARGEST
        if byte < 0x80:
            return value, at
    return 0, len(message) + 1


def read_field(message: bytes, at: int, end: int) -> tuple[int, int, int, int, int]:
    """Returns the field's number, its wire type, its value if it is a varint, and the start and the
    end of its payload otherwise. The number is 0 if the field is broken or runs past `end`.
    """
    tag, at = read_varint(message, at)
    number, wire_type, value, length = tag >> 3, tag & 7, 0, 0
    if wire_type == VARINT:
        value, at = read_varint(message, at)
    elif wire_type == SIZED:
        length, at = read_varint(message, at)
    elif wire_type == FIXED32 or wire_type == FIXED64:
        length = 4 if wire_type == FIXED32 else 8
    else:
        number = 0
    return number if at + length <= end else 0, wire_type, value, at, at + length
