"""Reads an encoded StreamStepsRequest's step straight into columns.

Protobuf's Python API would cost microseconds per column. This takes every valid encoding of a
column, packed or not and in any number of pieces, and skips fields that it does not know.
"""

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from kvkeeper.kernels.compiler.jit import entry, helper, jit
from kvkeeper.kernels.parsed_step import Field, ParsedStep, new_columns
from kvkeeper.kernels.tables import Int64s
from kvkeeper.v1.codec.wire import FIXED32, FIXED64, SIZED, VARINT
from kvkeeper.v1.errors import InvalidArgument
from kvkeeper.v1.step_pb2 import Step, StreamStepsRequest

_UNKNOWN, _NUMBER, _COLUMN, _BYTES, _STRINGS = range(5)
_SCANNED, _BAD_STEP, _BAD_REQUEST, _NO_STEP = range(4)
_JOIN, _STEP = StreamStepsRequest.JOIN_FIELD_NUMBER, StreamStepsRequest.STEP_FIELD_NUMBER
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
def _field(message: bytes, at: int, end: int) -> tuple[int, int, int, int, int]:
    """Its number, which is 0 if it is broken, its wire type, a varint's value, and where any other
    payload starts and stops.
    """
    tag, at = _varint(message, at)
    number, wire_type, value, length = tag >> 3, tag & 7, 0, 0
    if wire_type == VARINT:
        value, at = _varint(message, at)
    elif wire_type == SIZED:
        length, at = _varint(message, at)
    elif wire_type == FIXED32 or wire_type == FIXED64:
        length = 4 if wire_type == FIXED32 else 8
    else:
        number = 0
    return number if at + length <= end else 0, wire_type, value, at, at + length


@helper
def _walk_step(
    message: bytes, at: int, end: int, schema: Int64s, step: ParsedStep, copy: bool
) -> bool:
    while at < end:
        number, wire_type, value, start, at = _field(message, at, end)
        if number == 0:
            return False
        kind, field = (schema[number, 0], schema[number, 1]) if number < len(schema) else (0, 0)
        length = at - start
        if kind == _NUMBER and wire_type == VARINT:
            step.sizes[field] = value
        elif kind == _BYTES and wire_type == SIZED:
            step.starts[field], step.sizes[field] = start, length
        elif kind == _STRINGS and wire_type == SIZED:
            step.sizes[field] += 1
        elif kind == _COLUMN and (wire_type == SIZED or wire_type == FIXED32) and length % 4 == 0:
            if copy:
                out = step.words[step.starts[field] + step.sizes[field] :].view(np.uint8)
                for i in range(length):
                    out[i] = message[np.uint64(start + i)]
            step.sizes[field] += length // 4
        elif kind != _UNKNOWN:
            return False
    return True


@helper
def _walk(message: bytes, schema: Int64s, step: ParsedStep, copy: bool) -> int:
    """Measures every field. With `copy`, the columns' starts are known and they are filled."""
    step.sizes[:] = 0
    at, verdict = 0, _NO_STEP
    while at < len(message):
        number, wire_type, _, start, at = _field(message, at, len(message))
        if number == 0:
            return _BAD_REQUEST
        if number == _JOIN:
            return _NO_STEP
        if number == _STEP and wire_type == SIZED:
            if not _walk_step(message, start, at, schema, step, copy):
                return _BAD_STEP
            verdict = _SCANNED
    return verdict


@jit
def _scan(message: bytes, schema: Int64s, step: ParsedStep) -> int:
    for copy in range(2):
        verdict = _walk(message, schema, step, copy == 1)
        if verdict != _SCANNED or copy:
            break
        start = 0
        for number in range(len(schema)):
            field = schema[number, 1]
            if schema[number, 0] == _COLUMN:
                step.starts[field] = start
                start += step.sizes[field]
    return verdict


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
        self._words, self._capacity = self.columns.words.data, 4 * num_words

    def scan(self, message: bytes) -> None:
        """A broken step is an InvalidArgument, and a request without a step a DecodeError."""
        if message is self._message:
            return
        self._message = None
        if len(message) > self._capacity:
            self._grow(len(message) // 2)
        verdict = self._scan(message, self._schema, self.columns)
        if verdict == _SCANNED:
            self._message = message
        elif verdict == _BAD_STEP:
            raise InvalidArgument("the step is not a valid kvkeeper.v1.Step message")
        elif verdict == _NO_STEP:
            raise DecodeError("step: every request after the first must have one")
        else:
            raise DecodeError("a request is not a valid StreamStepsRequest")

    def column(self, field: int) -> list[int]:
        start = self.starts[field]
        return self._words[start : start + self.sizes[field]].tolist()
