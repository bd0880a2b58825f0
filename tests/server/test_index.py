"""An entry of the prefix index always describes the bytes in its block."""

import random

import pytest

from kvkeeper.client import EpochEnded, IndexEntry, Step
from kvkeeper.config.limits import MAX_HASHES_PER_BLOCK
from kvkeeper.v1.errors import FailedPrecondition
from tests.support.harness import attention, config, eventually, new_request, recurrent, status
from tests.support.subprocesses import Subprocess, WorkerRole
from tests.support.wire import TIMEOUT


def entry(block, tokens=16, name=0):
    return IndexEntry(0, block, tokens, b"%32d" % name)


@pytest.fixture
def dense(rig):
    return rig(config(attention(), model_fingerprint="weights-1"))


@pytest.fixture
def filled(dense):
    """The worker has declared every block written, so any entry may be true."""
    dense.run(Step(writes=range(1, 64)))
    return dense


def test_an_entry_appears_when_its_step_is_done(dense):
    with dense.step(new_request("a", 16, [7], publish=[entry(7)])):
        assert dense.scheduler.index() == []
    assert dense.scheduler.index() == [entry(7)]


def test_a_block_whose_worker_died_has_no_entry(dense, client):
    dense.run(new_request("a", 16, [6], publish=[entry(6)]))
    dense.worker.close()
    with Subprocess(WorkerRole, client.address, dense.name) as worker:
        pending = dense.scheduler.submit(
            Step({"a": 16}, blocks={"a": [[7]]}, publish=[entry(7, 32)])
        )
        worker.take()
    with pytest.raises(EpochEnded):
        pending.result()
    assert dense.scheduler.index() == [entry(6)]


REWRITES = {
    "tokens": new_request("b", 1, [7], release=["a"]),
    "lookahead": new_request("b", 16, [8, 7], lookahead=1),
    "zero": Step(zero=[7]),
    "copy": Step(copies=[(3, 7)]),
    "declared": new_request("b", 1, [8], writes=[7]),
}


@pytest.mark.parametrize("rewrite", REWRITES.values(), ids=REWRITES)
def test_a_hash_is_dropped_if_a_step_sent_ahead_rewrites_its_block(dense, rewrite):
    with dense.step(new_request("a", 32, [6, 7], publish=[entry(6), entry(7, 32)])):
        dense.scheduler.submit(rewrite)
        eventually(lambda: status(dense).queued_steps == 2)
    assert dense.scheduler.index() == [entry(6)]


@pytest.mark.parametrize("rewrite", REWRITES.values(), ids=REWRITES)
def test_a_write_cancels_every_entry_of_its_block(dense, rewrite):
    dense.run(new_request("a", 32, [6, 7], publish=[entry(6), entry(7, 24), entry(7, 32)]))
    dense.run(rewrite)
    assert dense.scheduler.index() == [entry(6)]
    dense.run(new_request("c", 16, [7], publish=[entry(7, name=1)]))
    assert dense.scheduler.index() == [entry(6), entry(7, name=1)]


def test_reading_a_block_or_a_refused_write_keeps_its_entry(dense):
    dense.run(new_request("a", 16, [7], publish=[entry(7)]))
    dense.run(new_request("b", 1, [7, 8], computed=16, release=["a"], copies=[(7, 9)]))
    with pytest.raises(ValueError, match="too few blocks"):
        dense.run(new_request("c", 17, [7], zero=[7]))
    assert dense.scheduler.index() == [entry(7)]


def test_warm_up_keeps_cached_blocks_or_drops_their_entries(dense, client):
    with dense.step(new_request("a", 32, [1, 2], publish=[entry(1), entry(2, 32)])):
        dense.worker.kv["attn"][:, 1:3] = 5
    dense.worker.close()
    dense.scheduler = client.scheduler(dense.name)
    dense.worker = client.worker(dense.name)

    dummy = dense.worker.dummy_frame(4, 64, 32)["attn"]
    assert set(dummy.slot_mapping.tolist()) == {-1}
    assert not dummy.block_table.any()
    assert dense.scheduler.index() == [entry(1), entry(2, 32)]
    dense.run(new_request("warm-up", 16, [1], release=["a"]))
    assert dense.scheduler.index() == [entry(2, 32)]
    assert (dense.worker.kv["attn"][:, 2] == 5).all()


def test_a_block_has_several_hashes_oldest_first_and_each_once(filled):
    for entries in ([entry(7, 4), entry(7, 8)], [entry(3)], [entry(7, 4), entry(3)]):
        filled.run(Step(publish=entries))
    assert filled.scheduler.index() == [entry(7, 8), entry(7, 4), entry(3)]


def test_past_the_cap_a_block_loses_its_oldest_hash(filled):
    entries = [entry(7, name=name) for name in range(MAX_HASHES_PER_BLOCK + 3)]
    filled.run(Step(publish=entries))
    assert filled.scheduler.index() == entries[3:]


def test_repeating_hashes_pushes_no_other_one_out(filled):
    filled.run(Step(publish=[entry(7, 4)]))
    filled.run(Step(publish=[entry(7, 8), entry(7, 12)] * MAX_HASHES_PER_BLOCK))
    assert filled.scheduler.index() == [entry(7, 4), entry(7, 8), entry(7, 12)]


@pytest.mark.parametrize(("num_blocks", "names"), [(2, 100), (2, 400), (60, 3), (60, 400)])
def test_each_block_keeps_its_latest_distinct_hashes_since_it_was_written(
    filled, num_blocks, names
):
    rng, blocks = random.Random(names), range(1, num_blocks + 1)
    history = {block: [] for block in blocks}
    for _ in range(30):
        written = rng.sample(blocks, rng.choice([0, 0, 1]))
        published = [
            entry(rng.choice(blocks), rng.choice([8, 16]), rng.randrange(names))
            for _ in range(rng.choice([1, 50, 2000]))
        ]
        filled.run(Step(writes=written, publish=published))
        history |= {block: [] for block in written}
        for each in published:
            history[each.block].append(each)
        latest = (list(dict.fromkeys(reversed(own))) for own in history.values())
        expected = [each for own in latest for each in own[:MAX_HASHES_PER_BLOCK]]
        assert sorted(filled.scheduler.index()) == sorted(expected)


UNTRUE = {
    "more tokens than it has": entry(7, 32),
    "a block that nothing wrote": entry(9, 16),
    "another block's tokens": entry(7, 16),
    "another group's block": entry(16, 16),
    "a zeroed block": entry(10, 16),
    "more than its source had": entry(11, 20),
    "only a drafter's tokens": entry(8, 33),
}


@pytest.mark.parametrize("untrue", UNTRUE.values(), ids=UNTRUE)
def test_an_entry_is_dropped_if_no_step_has_put_its_tokens_in_the_block(rig, untrue):
    two = rig(config(attention(), attention(["other"])))
    two.run(new_request("a", 19, [6, 7, 8], [16, 17, 18], lookahead=16))
    two.run(new_request("b", 16, [10], [20]))
    true = [entry(6, 3), entry(6, 16), entry(7, 19), entry(11, 19)]
    two.run(Step(zero=[10], copies=[(7, 11)], publish=[untrue, *true]))
    assert two.scheduler.index() == true


@pytest.mark.parametrize("accepted", [1, 2, 3, 4])
def test_only_accepted_drafts_count_towards_an_entry(rig, accepted):
    made = rig(config(attention(), max_drafts=3))
    made.run(new_request("a", 14, [1, 2]))
    entries = [entry(1, 15), entry(1, 16), entry(2, 17), entry(2, 18)]
    made.run(Step({"a": 4}, drafts={"a": 3}, publish=entries), [accepted])
    assert made.scheduler.index() == entries[:accepted]


def test_a_state_is_indexed_only_at_the_tokens_that_it_holds(rig):
    states = rig(config(recurrent(block_size=4)))
    states.run(new_request("a", 8, [1, 2], publish=[entry(1, 4), entry(2, 8)]))
    assert states.scheduler.index() == [entry(2, 8)]


def test_dropping_the_index_forgets_pending_entries_too(dense, client):
    dense.run(new_request("a", 16, [6], publish=[entry(6, 8), entry(6)]))
    with dense.step(new_request("b", 16, [7], publish=[entry(7)])):
        queued = dense.scheduler.submit(Step(publish=[entry(8)]))
        eventually(lambda: status(dense).queued_steps == 2)
        client.drop_index(dense.name)
    queued.result(TIMEOUT)
    assert dense.scheduler.index() == []
    dense.run(new_request("c", 16, [6], publish=[entry(6)]))
    assert dense.scheduler.index() == [entry(6)]


def test_an_engine_with_other_weights_is_refused_and_disturbs_nobody(dense, client):
    for connect in (client.scheduler, client.worker):
        with pytest.raises(FailedPrecondition, match="'weights-1', not 'weights-2'"):
            connect(dense.name, model_fingerprint="weights-2")
    assert dense.run(new_request("a", 1, [1])).number == 1
    for connect in (client.scheduler, client.worker):
        connect(dense.name, model_fingerprint="weights-1").close()
