"""A step and its answer. The client writes a step's fields, and the server compiles `read_step`."""

from collections.abc import Collection
from enum import IntEnum
from operator import index
from typing import NamedTuple

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from numpy.typing import NDArray

from kvkeeper.v1.codec.wire import FIXED32, SIZED, VARINT, pack, read_field, sized, tags_of, varint
from kvkeeper.v1.errors import InvalidArgument
from kvkeeper.v1.step_pb2 import Step, StepDone, StreamStepsRequest, StreamStepsResponse

Field = IntEnum(
    "Field",
    """NUMBER EPOCH RELEASED_ROWS ADMITTED_IDS ADMITTED_ROWS ADMITTED_POSITIONS APPENDED_ROWS
    APPENDED_COUNTS APPENDED_BLOCKS ROWS NUM_TOKENS NUM_DRAFTS POSITIONS KEEP_ORDER LOOKAHEAD
    WRITTEN_BLOCKS ZEROED_BLOCKS COPY_SOURCES COPY_TARGETS EMBEDDING_ROWS EMBEDDING_POSITIONS
    EMBEDDING_LENGTHS PADDED_TOKENS PADDED_REQUESTS SPLIT_POINTS PUBLISHED_GROUPS PUBLISHED_BLOCKS
    PUBLISHED_TOKENS PUBLISHED_HASHES ATTACHMENT INDEX_GENERATION""",
)
"""The field numbers of `Step`, spelled out for the type checker."""
FIELD_NUMBERS = max(Field) + 1

STEP_TAGS = tags_of(Step)
_REQUEST_TAGS, _RESPONSE_TAGS, _DONE_TAGS = map(
    tags_of, (StreamStepsRequest, StreamStepsResponse, StepDone)
)


def array_field(name: str, source: str, values: Collection[int]) -> bytes:
    """A step's `repeated sfixed32`. An error names `source`, the caller's word for the field."""
    return sized(STEP_TAGS[name], pack(source, values))


def count_field(name: str, value: int) -> bytes:
    try:
        if 0 <= (count := index(value)) < 1 << 32:
            return STEP_TAGS[name] + varint(count)
    except TypeError:
        pass
    raise InvalidArgument(f"{name}: {value!r} is not a 32-bit count")


def step_request(fields: bytes) -> bytes:
    """The StreamStepsRequest that holds a step with these encoded fields."""
    return sized(_REQUEST_TAGS["step"], fields)


def done_response(number: int, accepted: bytes, attachment: bytes) -> bytes:
    """The StreamStepsResponse that says that a step is done, without its header."""
    done = _DONE_TAGS["number"] + varint(number)
    if accepted:
        done += sized(_DONE_TAGS["accepted"], accepted)
    if attachment:
        done += sized(_DONE_TAGS["attachment"], attachment)
    return sized(_RESPONSE_TAGS["done"], done)


class ParsedStep(NamedTuple):
    """A step as compiled code reads it. `starts` and `sizes` are indexed by `Field`."""

    words: NDArray[np.int32]
    """The values of all the `repeated sfixed32` fields, one field after another."""
    starts: NDArray[np.int64]
    """Where such a field starts in `words`, or where a field of bytes starts in the message."""
    sizes: NDArray[np.int64]
    """The length of a repeated field or of a field of bytes, or else the field's value."""


READ, BAD_STEP, BAD_REQUEST, NO_STEP = range(4)
"""What `read_step` returns."""

_UNKNOWN, _NUMBER, _ARRAY, _BYTES, _STRINGS = range(5)
_KIND_OF_TYPE = {
    FieldDescriptor.TYPE_SFIXED32: _ARRAY,
    FieldDescriptor.TYPE_BYTES: _BYTES,
    FieldDescriptor.TYPE_STRING: _STRINGS,
}
_KINDS = np.array([_UNKNOWN, *(_KIND_OF_TYPE.get(f.type, _NUMBER) for f in Step.DESCRIPTOR.fields)])
_JOIN, _STEP = StreamStepsRequest.JOIN_FIELD_NUMBER, StreamStepsRequest.STEP_FIELD_NUMBER


def read_step(message: bytes, step: ParsedStep) -> int:
    """Fills `step` from an encoded StreamStepsRequest. Its `words` have room for the message.

    A repeated field may come in any number of pieces. So the first pass measures the fields, and
    the second copies them.
    """
    for copy in range(2):
        verdict = walk_request(message, step, copy == 1)
        if verdict != READ or copy:
            break
        start = 0
        for number in range(FIELD_NUMBERS):
            step.starts[number] = start
            if _KINDS[number] == _ARRAY:
                start += step.sizes[number]
    return verdict


def walk_request(message: bytes, step: ParsedStep, copy: bool) -> int:
    step.sizes[:] = 0
    at, verdict = 0, NO_STEP
    while at < len(message):
        number, wire_type, _, start, at = read_field(message, at, len(message))
        if number == 0:
            return BAD_REQUEST
        if number == _JOIN:
            return NO_STEP
        if number == _STEP and wire_type == SIZED:
            if not walk_step(message, start, at, step, copy):
                return BAD_STEP
            verdict = READ
    return verdict


def walk_step(message: bytes, at: int, end: int, step: ParsedStep, copy: bool) -> bool:
    while at < end:
        number, wire_type, value, start, at = read_field(message, at, end)
        if number == 0:
            return False
        kind, length = _KINDS[number] if number < FIELD_NUMBERS else _UNKNOWN, at - start
        if kind == _NUMBER and wire_type == VARINT:
            step.sizes[number] = value
        elif kind == _BYTES and wire_type == SIZED:
            step.starts[number], step.sizes[number] = start, length
        elif kind == _STRINGS and wire_type == SIZED:
            step.sizes[number] += 1
        elif kind == _ARRAY and (wire_type == SIZED or wire_type == FIXED32) and length % 4 == 0:
            if copy:
                out = step.words[step.starts[number] + step.sizes[number] :].view(np.uint8)
                for i in range(length):
                    out[i] = message[np.uint64(start + i)]
            step.sizes[number] += length // 4
        elif kind != _UNKNOWN:
            return False
    return True
