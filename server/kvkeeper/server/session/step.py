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

USUAL_BYTES = 1 << 18
"""A larger message gets a parser of its own, which is not kept."""

jitable(steps.read_step, steps.walk_request, steps.walk_step, wire.read_field, wire.read_varint)


@jit
def _read_step(message: bytes, step: ParsedStep) -> int:
    return steps.read_step(message, step)


class Parser:
    """Holds the parsed form of one step. Allocating it takes longer than parsing does, so a step
    that is done hands its parser on to a later one.
    """

    def __init__(self, message_bytes: int = 0) -> None:
        self.capacity = max(message_bytes, USUAL_BYTES)
        starts, sizes = np.empty((2, FIELD_NUMBERS), np.int64)
        self.parsed = ParsedStep(np.empty(self.capacity // 4, np.int32), starts, sizes)
        # Python reads a memoryview faster than an array.
        self.starts, self.sizes = starts.data, sizes.data
        self.read = _compiled_reader()


@functools.cache
def _compiled_reader() -> Callable[[bytes, ParsedStep], int]:
    return entry(_read_step, b"", ParsedStep(np.empty(0, np.int32), *np.empty((2, 0), np.int64)))


class PendingStep:
    """A step that has no answer yet."""

    # `parse` sets these.
    parser: Parser
    sizes: "memoryview[int]"
    """Each field's length, or its value if it is a number."""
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

    def parse(self, parser: Parser) -> None:
        """A broken step is an InvalidArgument, and a request without a step a DecodeError."""
        if len(self.message) > parser.capacity:
            parser = Parser(len(self.message))
        if (verdict := parser.read(self.message, parser.parsed)) != steps.READ:
            if verdict == steps.BAD_STEP:
                raise InvalidArgument("the step is not a valid kvkeeper.v1.Step message")
            if verdict == steps.NO_STEP:
                raise DecodeError("step: every request after the first must have one")
            raise DecodeError("a request is not a valid StreamStepsRequest")
        self.parser, self.sizes = parser, (sizes := parser.sizes)
        self.number = sizes[_NUMBER] or self.number
        self.is_parsed, self.publishes = True, sizes[_PUBLISHED] > 0

    def values(self, field: int) -> Int32s:
        """Those of a `repeated sfixed32` field."""
        start = self.parser.starts[field]
        return self.parser.parsed.words[start : start + self.sizes[field]]

    def payload(self, field: int) -> bytes:
        """That of a field of bytes."""
        if not (size := self.sizes[field]):
            return b""
        start = self.parser.starts[field]
        return self.message[start : start + size]

    def published(self) -> Entries:
        """For a step that has passed validation."""
        groups, blocks, tokens = map(self.values, _ENTRY_FIELDS)
        start = self.parser.starts[_HASHES]
        hashes = np.ndarray((len(blocks), HASH_BYTES), np.uint8, self.message, start)
        return Entries(groups, blocks, tokens, hashes)
