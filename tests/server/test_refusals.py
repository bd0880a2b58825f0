"""Bad steps: each is refused by name, changes nothing, and does not hinder the next."""

import contextlib
import re
import uuid

import grpc
import pytest
import torch

from kvkeeper.client import Embedding, EpochEnded, IndexEntry, Step
from kvkeeper.v1 import step_pb2, step_pb2_grpc
from kvkeeper.v1.errors import InvalidArgument, ResourceExhausted
from tests.support.harness import Rig, attention, config, eventually, new_request, recurrent

HYBRID = config(
    attention(block_size=4),
    recurrent(drafts=1),
    max_requests=3,
    max_batch_tokens=16,
    max_model_len=24,
    max_drafts=1,
    micro_batching={"parts": 2, "decode_threshold": 99, "prefill_threshold": 99},
)
HASH = bytes(range(32))
# "a" is at position 4 in row 0, where its blocks end. "b" is at position 2 in row 1.
SET_UP = Step(
    {"a": 4, "b": 2},
    admit={"a": 0, "b": 0},
    blocks={"a": ([1], [2, 3]), "b": ([4], [5, 6])},
    publish=[IndexEntry(0, 1, 4, HASH)],
)
RAW_SET_UP = {
    "admitted_ids": ["a", "b"],
    "admitted_rows": [0, 1],
    "appended_rows": [0, 1],
    "appended_counts": [1, 2, 1, 2],
    "appended_blocks": [1, 2, 3, 4, 5, 6],
    "rows": [0, 1],
    "num_tokens": [4, 2],
    "published_groups": [0],
    "published_blocks": [1],
    "published_tokens": [4],
    "published_hashes": HASH,
}


def grow_a(pages, states, tokens=1):
    """The same step for the client and as raw fields."""
    raw = {"rows": [0, 1], "num_tokens": [tokens, 1], "appended_rows": [0]}
    raw |= {"appended_counts": [len(pages), len(states)], "appended_blocks": pages + states}
    return Step({"a": tokens, "b": 1}, blocks={"a": (pages, states)}), raw


def admit_c(computed, pages, states, tokens=1, drafts=0):
    step = Step(
        {"b": 1, "c": tokens}, {"c": computed}, {"c": (pages, states)}, drafts={"c": drafts}
    )
    raw = {"admitted_ids": ["c"], "admitted_rows": [2], "admitted_positions": [computed]}
    raw |= {"appended_rows": [2], "appended_counts": [len(pages), len(states)]}
    raw |= {"appended_blocks": pages + states, "rows": [1, 2], "num_tokens": [1, tokens]}
    return step, raw | {"num_drafts": [0, drafts]}


def copies(*pairs):
    sources, targets = zip(*pairs, strict=True)
    return Step(copies=pairs), {"copy_sources": sources, "copy_targets": targets}


def run_b(name, value, **raw):
    return Step({"b": 1})._replace(**{name: value}), {"rows": [1]} | (raw or {name: value})


# Each is (the client's step, the raw fields, what the message says).
BOTH = {
    "block-past-the-pool": (*grow_a([64], [8]), "'a': appended_blocks: block 64 is out of range"),
    "negative-block": (*grow_a([7], [-1]), "'a': appended_blocks: block -1 is out of range"),
    "too-few-blocks": (*grow_a([], [8]), "'a': appended_blocks: too few blocks: a row has 1,"),
    "too-few-state-blocks": (
        *grow_a([7], []),
        "'a': appended_blocks: too few blocks: a row has 2,",
    ),
    "row-too-long": (*grow_a([7] * 6, [8]), "'a': appended_counts: a row would have 7 blocks"),
    "past-max-model-len": (*grow_a([7], [8], 21), "'a': num_tokens: .* past max_model_len 24"),
    "past-max-batch-tokens": (*grow_a([7], [8], 16), "^num_tokens: 17 .* max_batch_tokens 16"),
    "no-tokens": (*grow_a([7], [8], 0), "'a': num_tokens: 0 is below"),
    "null-block-written": (*grow_a([0], [8]), "'a': appended_blocks: .*null block"),
    "two-writers": (*grow_a([4], [8]), "'b': appended_blocks: block 4 has two writers.*'a'"),
    "two-groups-write": (*grow_a([3], [8]), "'a': appended_blocks: block 3 has two writers"),
    "null-state-written": (*admit_c(0, [7], [0, 8]), "'c': appended_blocks: .*null block"),
    "null-state-read": (
        *admit_c(4, [1, 7], [0, 8, 9]),
        "'c': appended_blocks: .*read from the null",
    ),
    "state-read-is-written": (*admit_c(4, [1, 7], [5, 8, 9]), "'c': .*block 5, which request 'b'"),
    "admitted-too-far": (*admit_c(25, [], []), "'c': admitted_positions: 25 is above"),
    "admitted-before-0": (*admit_c(-1, [], []), "'c': admitted_positions: -1 is below"),
    "too-many-drafts": (*admit_c(1, [7], [8, 9], 3, 2), "'c': num_drafts: 2 is above"),
    "only-drafts": (*admit_c(1, [7], [8, 9], 1, 1), "'c': num_drafts: 1 is above"),
    "drafts-on-a-prefill": (*admit_c(0, [7], [8, 9], 3, 1), "'c': num_drafts: .*only on a decode"),
    "state-is-elsewhere": (*run_b("positions", {"b": 1}, positions=[1]), "'b': positions: .* at 2"),
    "lookahead-without-blocks": (*run_b("lookahead", 2), "'b': appended_blocks: too few"),
    "padded-too-far": (*run_b("padded_tokens", 17), "^padded_tokens: 17 is above"),
    "too-many-padded-rows": (*run_b("padded_requests", 4), "^padded_requests: 4 is above"),
    "too-many-parts": (*run_b("split_points", [1, 2]), "^split_points: has length 2"),
    "null-block-zeroed": (*run_b("zero", [1, 0], zeroed_blocks=[1, 0]), "^zeroed_blocks: .*null"),
    "write-past-the-pool": (
        *run_b("writes", [64], written_blocks=[64]),
        "^written_blocks: block 64",
    ),
    "copy-to-the-null-block": (*copies((1, 0)), "^copy_targets: .*null"),
    "copy-from-nowhere": (*copies((64, 1)), "^copy_sources: block 64 is out of range"),
    "copy-reads-a-copy": (*copies((1, 7), (7, 8)), "^copy_sources: block 7 is read by one copy"),
    "two-copies-to-one-block": (*copies((2, 1), (4, 1)), "^copy_targets: block 1 has two writers"),
    "embedding-of-an-idle-request": (
        Step(embeddings=[Embedding("a", 0, 1)]),
        {"embedding_rows": [0], "embedding_positions": [0], "embedding_lengths": [1]},
        "'a': embedding_rows: the request does not run",
    ),
}
CLIENT_ONLY = {
    "unknown-request": (Step({"c": 1}), "'c': tokens: unknown request"),
    "released-request": (Step({"b": 1}, release=["b"]), "'b': tokens: unknown request"),
    "blocks-of-a-stranger": (Step(blocks={"c": ([7], [8])}), "'c': blocks: unknown request"),
    "drafts-of-an-idle-request": (Step({"b": 1}, drafts={"a": 1}), "'a': drafts: it is not in"),
    "one-list-for-two-groups": (Step(blocks={"a": ([7],)}), "'a': blocks: 1 lists for 2 groups"),
    "blocks-without-lists": (Step(blocks={"a": [7, 8]}), "^blocks: .*one list per group"),
    "count-past-32-bits": (Step({"b": 2**31}, release=["a"]), "^tokens: .*32-bit"),
    "negative-lookahead": (Step({"b": 1}, lookahead=-1), "^lookahead: -1"),
    "id-that-is-no-text": (Step(admit={7: 0}), "^admit: every id must be valid text"),
    "one-string-released": (Step(release="ab"), "^release: "),
    "short-hash": (Step(publish=[IndexEntry(0, 1, 4, b"x")]), "^publish: .*32 bytes"),
    "entry-of-no-group": (Step(publish=[IndexEntry(2, 1, 4, HASH)]), "^published_groups: 2"),
}
RAW_ONLY = {
    "free-row": ({"rows": [2]}, "^rows: unknown request: row 2"),
    "row-past-the-table": ({"rows": [3]}, "^rows: row 3 is out of range"),
    "negative-row": ({"released_rows": [0, -1]}, "^released_rows: row -1 is out of range"),
    "released-and-run": ({"released_rows": [1], "rows": [1]}, "^rows: unknown request"),
    "run-twice": ({"rows": [1, 1]}, "'b': rows: the request is listed twice"),
    "appended-twice": ({"appended_rows": [1, 1], "appended_counts": [0] * 4}, "'b': appended_rows"),
    "row-admitted-twice": (
        {"admitted_ids": ["c", "d"], "admitted_rows": [2, 2]},
        "admitted_rows: .*twice",
    ),
    "id-admitted-twice": (
        {"released_rows": [0], "admitted_ids": ["c", "c"], "admitted_rows": [0, 2]},
        "'c': admitted_ids: .*twice",
    ),
    "taken-row": (
        {"admitted_ids": ["c"], "admitted_rows": [0]},
        "'c': admitted_rows: .*holds .*'a'",
    ),
    "second-row": ({"admitted_ids": ["a"], "admitted_rows": [2]}, "'a': admitted_rows: .*in row 0"),
    "negative-count": ({"appended_rows": [1], "appended_counts": [0, -1]}, "'b': appended_counts"),
} | {
    f"uneven-{name}": ({name: value}, f"^{name}: has length 1")
    for name, value in {
        **dict.fromkeys(["admitted_positions", "appended_counts", "appended_blocks"], (1,)),
        **dict.fromkeys(["num_tokens", "num_drafts", "positions", "copy_targets"], (1,)),
        **dict.fromkeys(["embedding_positions", "embedding_lengths"], (1,)),
        **dict.fromkeys(["published_groups", "published_tokens"], (1,)),
        "admitted_ids": ["c"],
        "published_hashes": b"x",
    }.items()
}


def everything(client, name, worker):
    status = client.get_cache(name).status
    arena = worker.arena.cpu().numpy().tobytes()
    return client.requests(name), client.index(name), status.header, status.next_step, arena


def check_next_frame(frame):
    assert frame.positions.tolist() == [4, 2]
    assert frame["attn"].slot_mapping.tolist() == [40, 18]
    assert frame["attn"].block_table[:, :3].tolist() == [[1, 10, 0], [4, 0, 0]]
    assert frame["mixer"].state_indices.tolist() == [[3, 11], [5, 6]]


@pytest.fixture(scope="module")
def shared(client):
    with Rig(client, HYBRID) as rig:
        yield rig


@pytest.mark.parametrize("name", BOTH | CLIENT_ONLY)
def test_the_client_hears_why_and_nothing_changes(shared, name):
    step, *_, words = (BOTH | CLIENT_ONLY)[name]
    shared.run(SET_UP)
    shared.worker.arena.random_()
    before = everything(shared.client, shared.name, shared.worker)
    with pytest.raises(InvalidArgument, match=words):
        shared.scheduler.run(step, timeout=10)
    assert everything(shared.client, shared.name, shared.worker) == before
    assert set(shared.scheduler.live) == {"a", "b"}
    with shared.step(grow_a([10], [11])[0]) as frame:
        check_next_frame(frame)


class Stub:
    """Drives a cache with the generated stub alone."""

    def __init__(self, channel, name, worker):
        self.stub, self.name, self.worker = step_pb2_grpc.StepServiceStub(channel), name, worker

    def send(self, fields):
        request = step_pb2.RunStepRequest(cache=self.name, step=fields)
        return self.stub.RunStep.future(request, timeout=10)

    @contextlib.contextmanager
    def step(self, fields):
        call = self.send(fields)
        frame = self.worker.next_frame(timeout=10)
        yield frame
        frame.done()
        assert call.result().done.number == frame.number


@pytest.fixture(scope="module")
def stub(client):
    client.create_cache(name := uuid.uuid4().hex, HYBRID)
    with grpc.insecure_channel(client.address) as channel, client.worker(name) as worker:
        yield Stub(channel, name, worker)
    client.delete_cache(name)


@pytest.mark.parametrize("name", BOTH | RAW_ONLY)
def test_the_generated_stub_hears_why_and_nothing_changes(client, stub, name):
    *_, fields, words = (BOTH | RAW_ONLY)[name]
    with stub.step(RAW_SET_UP):
        stub.worker.arena.random_()
    before = everything(client, stub.name, stub.worker)
    error = stub.send(fields).exception()
    assert error.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert re.search(words, error.details())
    assert everything(client, stub.name, stub.worker) == before
    with stub.step(grow_a([10], [11])[1]) as frame:
        check_next_frame(frame)


@pytest.mark.parametrize(
    ("admit", "words"),
    [({"c": 0, "d": 0}, "'d': admit: .*max_requests"), ({"x" * 257: 0}, "admitted_ids: .*256")],
)
def test_an_admission_past_a_limit_is_refused(shared, admit, words):
    shared.run(SET_UP)
    with pytest.raises(ResourceExhausted, match=words):
        shared.scheduler.run(Step(admit=admit))
    assert {r.id for r in shared.scheduler.requests()} == set(shared.scheduler.live) == {"a", "b"}


def test_a_cache_that_does_not_fit_is_told_the_bytes_asked_for_and_the_bytes_free(client):
    huge = config(attention(num_kv_heads=64, head_size=1024), num_blocks=1 << 20)
    with pytest.raises(ResourceExhausted) as refusal:
        client.create_cache("huge", huge)
    asked, free = sorted(map(int, re.findall(r"\d{7,}", str(refusal.value))), reverse=True)
    assert asked >= 8 << 40 > free
    assert "huge" not in [cache.name for cache in client.list_caches().caches]


@pytest.mark.parametrize("accepted", [[0], [3], [-1], [2**31 - 1], [1, 1], None])
def test_an_impossible_accepted_count_fails_the_step_and_moves_nothing(rig, accepted):
    hybrid = rig(HYBRID)
    hybrid.run(new_request("a", 3, [1, 7], [2, 3, 4]))
    pending = hybrid.scheduler.submit(Step({"a": 2}, drafts={"a": 1}))
    frame = hybrid.worker.next_frame(timeout=10)
    before = hybrid.worker.arena.random_().clone()
    frame.done(accepted)
    words = "'a': accepted: .* outside 1 to 2" if len(accepted or ()) == 1 else "counts for 1 req"
    with pytest.raises(EpochEnded, match=words):
        pending.result()
    assert torch.equal(hybrid.worker.arena, before)


def test_an_impossible_count_is_explained_after_a_later_step_has_released_its_request(rig):
    dense = rig(config(attention()))
    pending = dense.scheduler.submit(new_request("a", 3, [1]))
    dense.scheduler.submit(Step(release=["a"]))
    frame = dense.worker.next_frame(timeout=10)
    eventually(lambda: not dense.scheduler.requests())
    frame.done([2])
    with pytest.raises(EpochEnded, match="was in row 0: accepted: 2 is outside 1 to 1"):
        pending.result()


def test_a_refused_step_does_not_make_another_requests_state_look_safe(rig):
    states = rig(config(recurrent()))
    states.run(new_request("a", 4, [1]))
    states.run(Step({"a": 1}, blocks={"a": ([2],)}))
    states.run(new_request("b", 4, [1], publish=[IndexEntry(0, 1, 4, HASH)]))
    with pytest.raises(InvalidArgument, match="two writers"):
        states.run(Step({"a": 4, "c": 1}, admit={"c": 0}, blocks={"a": ([1],), "c": ([1],)}))
    states.scheduler.submit(Step({"a": 1}))
    states.worker.next_frame(timeout=10)
    assert states.scheduler.end_epoch("a test").safe_tokens["a"] == 0
