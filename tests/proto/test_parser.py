"""The server's parser of steps against protobuf's own parser."""

import random
import struct

import pytest
from google.protobuf.message import DecodeError

from kvkeeper.server.session.step import Parser, PendingStep
from kvkeeper.v1.codec.steps import Field
from kvkeeper.v1.errors import InvalidArgument
from kvkeeper.v1.step_pb2 import Step, StreamStepsRequest
from tests.support.wire import as_request

FIELDS = Step.DESCRIPTOR.fields
VARINT, FIXED64, SIZED, FIXED32 = 0, 1, 2, 5
ROWS = Step.ROWS_FIELD_NUMBER


pytestmark = pytest.mark.usefixtures("server")  # It has compiled the parser.


def parse(request):
    step = PendingStep(request, None, 0)
    step.parse(Parser())
    return step


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def encoded(number, wire_type, payload):
    length = varint(len(payload)) if wire_type == SIZED else b""
    return varint(number << 3 | wire_type) + length + payload


def ours(message):
    step, found = parse(as_request(message)), {}
    for field in FIELDS:
        if field.type == field.TYPE_SFIXED32:
            found[field.name] = step.values(field.number).tolist()
        elif field.type == field.TYPE_BYTES:
            found[field.name] = step.payload(field.number)
        else:
            found[field.name] = step.sizes[field.number]
    found["keep_order"] = bool(found["keep_order"])
    return found


def protobufs(message):
    step = Step.FromString(message)
    found = {field.name: getattr(step, field.name) for field in FIELDS}
    found |= {f.name: list(found[f.name]) for f in FIELDS if f.type == f.TYPE_SFIXED32}
    return found | {"admitted_ids": len(step.admitted_ids)}


def random_piece(rng):
    """A field in any valid encoding, or one that no version of Step has yet."""
    field = rng.choice(FIELDS)
    if rng.random() < 0.15:
        wire_type, payload = rng.choice(
            [(VARINT, varint(2**64 - 1)), (FIXED64, bytes(8)), (SIZED, b"odd"), (FIXED32, bytes(4))]
        )
        return encoded(rng.choice([len(FIELDS) + 1, 1000, 2**29 - 1]), wire_type, payload)
    match field.type:
        case field.TYPE_SFIXED32 if rng.random() < 0.3:
            return encoded(field.number, FIXED32, rng.randbytes(4))
        case field.TYPE_SFIXED32 | field.TYPE_BYTES:
            return encoded(field.number, SIZED, rng.randbytes(4 * rng.choice([0, 1, 3, 40])))
        case field.TYPE_STRING:
            return encoded(field.number, SIZED, rng.choice(["", "a", "größer"]).encode())
    bits = 56 if field.type == field.TYPE_UINT64 else 32
    return encoded(field.number, VARINT, varint(rng.getrandbits(rng.randint(1, bits))))


def random_message(rng):
    return b"".join(random_piece(rng) for _ in range(rng.choice([0, 1, 5, 60])))


def test_every_valid_encoding_reads_as_protobuf_reads_it():
    rng = random.Random(0)
    for _ in range(1000):
        message = random_message(rng)
        assert ours(message) == protobufs(message)


def test_a_repeated_field_may_come_in_packed_and_unpacked_pieces():
    pieces = (SIZED, struct.pack("<2i", 1, -2)), (FIXED32, struct.pack("<i", 3)), (SIZED, b"")
    between = Step(num_tokens=[9]).SerializeToString()
    found = ours(between.join(encoded(ROWS, *piece) for piece in pieces))
    assert (found["rows"], found["num_tokens"]) == ([1, -2, 3], [9, 9])


def test_damaged_messages_are_refused_or_read_as_protobuf_reads_them():
    rng, refused, agreed = random.Random(1), 0, 0
    for _ in range(3000):
        message = bytearray(random_message(rng) or rng.randbytes(9))
        at = rng.randrange(len(message))
        message[at : at + rng.choice([0, 1, 1, len(message)])] = rng.randbytes(rng.randrange(3))
        try:
            found = ours(bytes(message))
            expected = protobufs(bytes(message))
        except InvalidArgument:
            refused += 1
        except DecodeError:
            pass  # An id that is not UTF-8, say, which our parser only counts.
        else:
            # Protobuf wraps a number that is too large for its field. Kept large, it is refused.
            wrapped = {n for n, value in found.items() if isinstance(value, int) and value >= 2**32}
            assert all(found[name] == expected[name] for name in found.keys() - wrapped)
            agreed += 1
    assert min(refused, agreed) > 500


@pytest.mark.parametrize(
    "message",
    [
        pytest.param(encoded(ROWS, SIZED, bytes(5)), id="part-of-a-value"),
        pytest.param(encoded(ROWS, SIZED, bytes(8))[:-1], id="cut-off"),
        pytest.param(varint(ROWS << 3 | SIZED) + varint(2**64 - 1), id="huge-length"),
        pytest.param(encoded(1, VARINT, b"\x80" * 11 + b"\x01"), id="endless-number"),
        pytest.param(encoded(0, VARINT, b"\x01"), id="field-zero"),
        pytest.param(encoded(ROWS, 7, b""), id="no-such-wire-type"),
    ],
)
def test_what_protobuf_refuses_is_refused(message):
    with pytest.raises(DecodeError):
        Step.FromString(message)
    with pytest.raises(InvalidArgument, match="not a valid"):
        parse(as_request(message))


def test_a_repeated_field_of_another_type_is_refused_where_protobuf_would_drop_it():
    message = encoded(ROWS, VARINT, varint(3))
    assert not Step.FromString(message).rows
    with pytest.raises(InvalidArgument):
        parse(as_request(message))


def test_the_codec_numbers_the_fields_as_the_contract_does():
    assert {field.name.lower(): field.value for field in Field} == {
        f.name: f.number for f in FIELDS
    }
    assert [field.number for field in FIELDS] == list(Field)


def test_each_step_keeps_its_own_parsed_form():
    steps = Step(rows=range(300_000), lookahead=2), Step(rows=[4])
    large, small = (parse(as_request(step.SerializeToString())) for step in steps)
    assert (large.values(ROWS).tolist(), small.values(ROWS).tolist()) == (steps[0].rows, [4])


def test_a_step_in_pieces_is_merged_as_protobuf_merges_it():
    steps = Step(number=1, rows=[1], appended_blocks=[7]), Step(number=2, rows=[2, 3])
    unknown = encoded(99, SIZED, b"odd")
    request = unknown.join(as_request(step.SerializeToString()) for step in steps)
    step = parse(request)
    merged = StreamStepsRequest.FromString(request).step
    assert step.values(ROWS).tolist() == merged.rows == [1, 2, 3]
    assert step.number == merged.number == 2
    assert step.values(Field.APPENDED_BLOCKS).tolist() == [7]


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        (b"", "must have one"),
        (as_request(b"") + StreamStepsRequest(join={}).SerializeToString(), "must have one"),
        (as_request(b"\x08\x01")[:-1], "not a valid StreamStepsRequest"),
    ],
)
def test_a_request_must_hold_a_whole_step(request_, words):
    with pytest.raises(DecodeError, match=words):
        parse(request_)


def test_a_field_may_not_run_past_the_end_of_its_step():
    with pytest.raises(InvalidArgument):
        parse(as_request(encoded(ROWS, SIZED, bytes(4))[:-4]) + encoded(3, SIZED, bytes(2)))
