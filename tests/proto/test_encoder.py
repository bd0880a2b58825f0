"""The step encoder against protobuf's own parser."""

import numpy as np
import pytest

from kvkeeper.client import Embedding, IndexEntry, Step
from kvkeeper.client.scheduler.encoder import StepEncoder
from kvkeeper.v1 import step_pb2
from kvkeeper.v1.errors import InvalidArgument
from tests.support.harness import attention, config

LIVE = {"old": 3, "gone": 5}


@pytest.fixture
def encoder():
    return StepEncoder(config(attention(), attention(["other"])), LIVE)


def parsed(encoder, step, number=1):
    return step_pb2.StreamStepsRequest.FromString(encoder.encode(step, number, 7)[0]).step


def test_every_field_reads_back(encoder):
    step = Step(
        tokens={"größer": 4, "old": 3},
        admit={"größer": 16},
        blocks={"größer": [[1, 2], np.array([9])]},
        release=["gone", "never"],
        drafts={"old": 2},
        positions={"old": 11},
        keep_order=True,
        lookahead=np.int64(300),
        writes=[20],
        zero=[21, 22],
        copies=[(23, 24)],
        embeddings=[Embedding("größer", 17, 2)],
        padded_tokens=2**32 - 1,
        padded_requests=8,
        split_points=[4],
        publish=[IndexEntry(1, 9, 16, b"h" * 32)],
        attachment=b"ids",
        index_generation=3,
    )
    expected = step_pb2.Step(
        number=1,
        epoch=7,
        released_rows=[5],
        admitted_ids=["größer"],
        admitted_rows=[5],
        admitted_positions=[16],
        appended_rows=[5],
        appended_counts=[2, 1],
        appended_blocks=[1, 2, 9],
        rows=[5, 3],
        num_tokens=[4, 3],
        num_drafts=[0, 2],
        positions=[-1, 11],
        keep_order=True,
        lookahead=300,
        written_blocks=[20],
        zeroed_blocks=[21, 22],
        copy_sources=[23],
        copy_targets=[24],
        embedding_rows=[5],
        embedding_positions=[17],
        embedding_lengths=[2],
        padded_tokens=2**32 - 1,
        padded_requests=8,
        split_points=[4],
        published_groups=[1],
        published_blocks=[9],
        published_tokens=[16],
        published_hashes=b"h" * 32,
        attachment=b"ids",
        index_generation=3,
    )
    assert len(expected.ListFields()) == len(expected.DESCRIPTOR.fields)
    assert parsed(encoder, step) == expected


@pytest.mark.parametrize("size", [(1 << bits) + near for bits in (7, 14, 21) for near in (-1, 0)])
def test_lengths_and_numbers_cross_each_varint_boundary(encoder, size):
    found = parsed(encoder, Step(attachment=bytes(size)), size << 42)
    assert (len(found.attachment), found.number) == (size, size << 42)


def test_the_same_batch_gets_new_rows_when_a_request_moves(encoder):
    assert parsed(encoder, Step({"old": 1})).rows == [3]
    moved = Step({"old": 1}, release=["old", "gone"], admit={"old": 0})
    assert parsed(encoder, moved).rows == parsed(encoder, Step({"old": 1})).rows == [5]


@pytest.mark.parametrize(
    "fields",
    [
        {"attachment": "text"},
        {"lookahead": -1},
        {"lookahead": 1.5},
        {"index_generation": -1},
        {"padded_tokens": 2**32},
        {"admit": {"\ud800": 0}},
        {"admit": {7: 0}},
        {"blocks": {"old": [1, 2]}},
    ],
    ids=ascii,
)
def test_a_value_that_cannot_be_sent_is_named_and_changes_no_row(encoder, fields):
    with pytest.raises(InvalidArgument, match=f"^{next(iter(fields))}: "):
        encoder.encode(Step(release=["gone"], **fields), 1, 1)
    assert encoder.rows == LIVE
