"""Reads an encoded Step straight into columns.

Protobuf's Python API would cost microseconds per column. This takes every valid encoding of a
column, packed or not and in any number of pieces, and skips fields that it does not know.
"""

import numpy as np
from google.protobuf.descriptor import FieldDescriptor

from kvkeeper.kernels.columns import Columns, Field, new_columns
from kvkeeper.kernels.jit import entry, helper, jit
from kvkeeper.kernels.tables import Int64s
from kvkeeper.v1.errors import InvalidArgument
from kvkeeper.v1.step_pb2 import Step

_UNKNOWN, _NUMBER, _COLUMN, _BYTES, _STRINGS = range(5)
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_LARGEST = 1 << 62  # Numbers are capped, so that sums of them stay positive.


def _schema() -> Int64s:
    """(kind, column) by field number."""
    kinds = {
        FieldDescriptor.TYPE_SFIXED32: _COLUMN,
        FieldDescriptor.TYPE_BYTES: _BYTES,
        FieldDescriptor.TYPE_STRING: _STRINGS,
    }
    schema = np.zeros((max(Step.DESCRIPTOR.fields_by_number) + 1, 2), np.int64)
    for field in Step.DESCRIPTOR.fields:
        schema[field.number] = kinds.get(field.type, _NUMBER), Field[field.name.upper()]
    return schema


@helper
def _varint(message: bytes, at: int) -> tuple[int, int]:
    """The value and where it ends: past the message if it is cut off."""
    value = 0
    for shift in range(0, 70, 7):
        if at >= len(message):
            break
        byte = message[at] + 0  # As a signed 64-bit integer.
        at += 1
        if shift < 56:
            value |= (byte & 0x7F) << shift
        elif byte & 0x7F:
            value = _LARGEST
        if byte < 0x80:
            return value, at
    return 0, len(message) + 1


@helper
def _walk(message: bytes, schema: Int64s, step: Columns, copy: bool) -> bool:
    """Measures every field. With `copy`, the columns' starts are known and they are filled."""
    step.sizes[:] = 0
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        number, wire_type, value = tag >> 3, tag & 7, 0
        if wire_type == _VARINT:
            value, at = _varint(message, at)
            length = 0
        elif wire_type == _SIZED:
            length, at = _varint(message, at)
        elif wire_type == _FIXED32 or wire_type == _FIXED64:
            length = 4 if wire_type == _FIXED32 else 8
        else:
            return False
        if number == 0 or at + length > len(message):
            return False
        kind, field = (schema[number, 0], schema[number, 1]) if number < len(schema) else (0, 0)
        if kind == _NUMBER and wire_type == _VARINT:
            step.sizes[field] = value
        elif kind == _BYTES and wire_type == _SIZED:
            step.starts[field], step.sizes[field] = at, length
        elif kind == _STRINGS and wire_type == _SIZED:
            step.sizes[field] += 1
        elif kind == _COLUMN and (wire_type == _SIZED or wire_type == _FIXED32) and length % 4 == 0:
            if copy:
                out = step.words[step.starts[field] + step.sizes[field] :].view(np.uint8)
                for i in range(length):
                    out[i] = message[np.uint64(at + i)]
            step.sizes[field] += length // 4
        elif kind != _UNKNOWN:
            return False
        at += length
    return True


@jit
def _scan(message: bytes, schema: Int64s, step: Columns) -> bool:
    if not _walk(message, schema, step, False):
        return False
    start = 0
    for number in range(len(schema)):
        if schema[number, 0] == _COLUMN:
            step.starts[schema[number, 1]] = start
            start += step.sizes[schema[number, 1]]
    return _walk(message, schema, step, True)


class Scanner:
    """Holds the columns of one step at a time."""

    def __init__(self) -> None:
        self._schema = _schema()
        self._message: bytes | None = None
        self._grow(1 << 14)
        self._scan = entry(_scan, b"", self._schema, self.columns)

    def _grow(self, num_words: int) -> None:
        self.columns = new_columns(num_words)
        self.starts, self.sizes = self.columns.starts.data, self.columns.sizes.data
        self._capacity = 4 * num_words

    def scan(self, message: bytes) -> None:
        if message is self._message:
            return
        self._message = None
        if len(message) > self._capacity:
            self._grow(len(message) // 2)
        if not self._scan(message, self._schema, self.columns):
            raise InvalidArgument("the step is not a valid kvkeeper.v1.Step message")
        self._message = message
