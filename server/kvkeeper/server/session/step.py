"""A step inside the server: its message, its parsed form, and what is known of it so far."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from google.protobuf.message import DecodeError

from kvkeeper.config.limits import HASH_BYTES
from kvkeeper.kernels.compiler.jit import entry, jit, jitable
from kvkeeper.kernels.moves import Moves
from kvkeeper.kernels.tables import Int32s
from kvkeeper.server.peers import Peer
from kvkeeper.v1.codec import steps, wire
from kvkeeper.v1.codec.entries import Entries
from kvkeeper.v1.codec.steps import FIELD_NUMBERS, Field, ParsedStep
from kvkeeper.v1.errors import InvalidArgument

_NUMBER, _PUBLISHED = Field.NUMBER.value, Field.PUBLISHED_BLOCKS.value
_ENTRY_FIELDS = Field.PUBLISHED_GROUPS.value, _PUBLISHED, Field.PUBLISHED_TOKENS.value
_HASHES = Field.PUBLISHED_HASHES.value
_INT32, _INT64, _UINT8 = map(np.dtype, (np.int32, np.int64, np.uint8))

jitable(steps.read_step, steps.walk_request, steps.walk_step, wire.read_field, wire.read_varint)


@jit
def _read_step(message: bytes, step: ParsedStep) -> int:
    return steps.read_step(message, step)


def blank_step(num_words: int = 0) -> ParsedStep:
    fields = np.empty(num_words, _INT32), np.empty(FIELD_NUMBERS, _INT64)
    return tuple.__new__(ParsedStep, (*fields, np.empty(FIELD_NUMBERS, _INT64)))


@functools.cache
def compiled_reader() -> Callable[[bytes, ParsedStep], int]:
    return entry(_read_step, b"", blank_step())


class PendingStep:
    """A step that has no answer yet."""

    # `parse` sets these.
    parsed: ParsedStep
    sizes: list[int]
    """`parsed.sizes`, which Python reads faster as a list."""
    is_parsed = publishes = False

    # These are set when the step is prepared.
    serial: int
    buffer_index: int
    launches: bytes
    """Those that finish the frame. They are empty if the frame is finished."""
    moves: Sequence[Moves]
    num_tokens: int
    decode_tokens: int
    has_drafts: bool
    times: tuple[float, float, float]
    """When validation began, when it ended, and when the frame was built."""
    has_stale_hit = False

    waiting_for = ""
    """What its scheduler has last been told that it waits for."""

    def __init__(self, message: bytes, peer: Peer, default_number: int) -> None:
        self.message, self.peer, self.number = message, peer, default_number

    def parse(self) -> None:
        """A broken step is an InvalidArgument, and a request without a step a DecodeError."""
        self.parsed = parsed = blank_step(len(self.message) >> 2)
        if (verdict := compiled_reader()(self.message, parsed)) != steps.READ:
            if verdict == steps.BAD_STEP:
                raise InvalidArgument("the step is not a valid kvkeeper.v1.Step message")
            if verdict == steps.NO_STEP:
                raise DecodeError("step: every request after the first must have one")
            raise DecodeError("a request is not a valid StreamStepsRequest")
        self.sizes = sizes = parsed.sizes.tolist()
        self.number = sizes[_NUMBER] or self.number
        self.is_parsed, self.publishes = True, sizes[_PUBLISHED] > 0

    def values(self, field: int) -> Int32s:
        """Those of a `repeated sfixed32` field."""
        start = self.parsed.starts.item(field)
        return self.parsed.words[start : start + self.sizes[field]]

    def payload(self, field: int) -> bytes:
        """That of a field of bytes."""
        if not (size := self.sizes[field]):
            return b""
        start = self.parsed.starts.item(field)
        return self.message[start : start + size]

    def published(self) -> Entries:
        """For a step that has passed validation."""
        groups, blocks, tokens = map(self.values, _ENTRY_FIELDS)
        start = self.parsed.starts.item(_HASHES)
        hashes = np.ndarray((len(blocks), HASH_BYTES), _UINT8, self.message, start)
        return Entries(groups, blocks, tokens, hashes)
