"""Nothing is served from before a drop of the index, or from another model's blocks."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from kvkeeper.client import EpochEnded, Step
from kvkeeper.client.batcher import Batcher, drive
from kvkeeper.v1.config_pb2 import STATE_MODE_EXTERNAL
from kvkeeper.v1.errors import Aborted, InvalidArgument, ResourceExhausted
from tests.failures.support import DENSE, ending, entry
from tests.support import toy_engine
from tests.support.harness import attention, config, eventually, new_request, recurrent, status
from tests.support.toy_configs import CROWDED
from tests.support.wire import TIMEOUT

FILL = new_request("a", 20, [1, 2], publish=[entry(1, 16)])
HIT = new_request("b", 16, [1, 3], computed=16, publish=[entry(3, 32)])
MISS = new_request("c", 16, [4], publish=[entry(4, 16)])


def header(rig):
    found = status(rig).header
    return found.epoch, found.index_generation


@pytest.fixture
def warm(rig):
    """Model "A" has filled block 1, and request "a" is live."""
    made = rig(DENSE)
    made.worker.bind_model("A")
    made.run(FILL)
    return made


def replace_worker(rig):
    rig.worker.close()
    rig.worker = rig.client.worker(rig.name)


def is_cold(rig):
    """Also checks that the worker goes on, with no frame left over."""
    before = rig.scheduler.index()
    with rig.step(MISS) as frame:
        assert frame["attn"].block_table[0, 0] == 4
    assert rig.scheduler.index() == [*before, entry(4, 16)]
    return not before


# Dropping the index


def test_a_step_of_an_older_generation_runs_and_publishes_nothing(warm, client):
    client.drop_index(warm.name)
    warm.run(MISS._replace(index_generation=1))
    assert (header(warm), warm.scheduler.index()) == ((1, 2), [])
    warm.run(MISS._replace(index_generation=2))
    assert warm.scheduler.index() == [entry(4, 16)]


@pytest.mark.parametrize("sent", ["before the drop", "after it"])
def test_a_stale_hit_ends_the_epoch_once_the_steps_before_it_are_done(warm, client, sent):
    stale = HIT._replace(index_generation=1, zero=[3])  # Its move keeps it from the worker.
    with warm.step(Step({"a": 1})):
        if sent == "after it":
            client.drop_index(warm.name)
        pending = warm.scheduler.submit(stale)
        eventually(lambda: status(warm).queued_steps == 2)
        if sent == "before the drop":
            client.drop_index(warm.name)
    assert ending(pending).safe_tokens == {}
    assert is_cold(warm)


ON_OLD_BYTES = {
    "an old block": Step(publish=[entry(1, 16)]),
    "a live request": Step({"a": 28}, blocks={"a": [[3]]}, publish=[entry(2, 32), entry(3, 48)]),
    "a hit": HIT,
    "a hit on a copy": HIT._replace(blocks={"b": [[5, 3]]}, copies=[(1, 5)]),
    "a hit within the step": Step(
        {"a": 12, "b": 16}, {"b": 32}, {"b": [[0, 2, 3]]}, publish=[entry(3, 48)]
    ),
}


@pytest.mark.parametrize("step", ON_OLD_BYTES.values(), ids=ON_OLD_BYTES)
def test_nothing_computed_from_dropped_bytes_is_indexed_or_safe(warm, client, step):
    client.drop_index(warm.name)
    warm.run(step)
    warm.run(MISS)
    assert warm.scheduler.index() == [entry(4, 16)]
    safe = warm.scheduler.end_epoch("a test").safe_tokens
    assert {id_: tokens for id_, tokens in safe.items() if tokens} == {"c": 16}


def test_a_state_that_an_engine_writes_itself_rests_on_its_requests_past(rig, client):
    states = rig(config(recurrent(mode=STATE_MODE_EXTERNAL)))
    states.run(new_request("a", 4, [1], writes=[1]))
    client.drop_index(states.name)
    blocks, entries = {"a": [[2]], "b": [[3]]}, [entry(2, 8), entry(3, 4)]
    states.run(Step({"a": 4, "b": 4}, {"b": 0}, blocks, writes=[2, 3], publish=entries))
    assert states.scheduler.index() == [entry(3, 4)]


@pytest.mark.parametrize("order", ["bc", "cb"])
def test_a_hit_on_what_the_same_step_computes_from_dropped_bytes_is_not_indexed(rig, client, order):
    windowed = rig(config(attention(block_size=4, window=4)))
    windowed.run(new_request("a", 4, [1]))
    client.drop_index(windowed.name)
    requests = {"b": (4, 12, [[0, 2, 3, 4]]), "c": (8, 4, [[1, 2, 3]])}
    fields = ({id_: requests[id_][i] for id_ in order} for i in range(3))
    windowed.run(Step(*fields, release=["a"], publish=[entry(4, 16)]))
    assert windowed.scheduler.index() == []


def test_a_row_of_a_cache_without_groups_is_sound_for_its_next_request(rig, client):
    bare = rig(config())
    bare.run(Step({"a": 4}, admit={"a": 0}))
    client.drop_index(bare.name)
    bare.run(Step({"b": 4}, admit={"b": 0}, release=["a"]))
    assert bare.scheduler.end_epoch("a test").safe_tokens == {"b": 4}


def test_an_old_block_is_as_good_as_new_once_it_is_written_again(warm, client):
    client.drop_index(warm.name)
    both = Step({"a": 16, "b": 16}, {"a": 0, "b": 16}, {"a": [[1]], "b": [[1, 2]]})
    warm.run(both._replace(publish=[entry(1, 16), entry(2, 32)]))
    assert warm.scheduler.index() == [entry(1, 16), entry(2, 32)]


@pytest.mark.parametrize("group", [attention(block_size=4, window=4), recurrent()])
def test_old_blocks_that_a_request_does_not_read_leave_it_sound(rig, client, group):
    made = rig(config(group))
    made.run(new_request("a", 4, [1]))
    client.drop_index(made.name)
    made.run(new_request("a", 8, [2, 3]))
    made.run(new_request("b", 4, [1, 3, 4], computed=8, publish=[entry(4, 12)]))
    assert made.scheduler.index() == [entry(4, 12)]


# Binding a model


@pytest.mark.parametrize("holds_the_frame", [False, True])
def test_a_first_start_ends_nothing_though_the_scheduler_came_first(rig, holds_the_frame):
    new = rig(DENSE)
    new.run(Step(zero=[1]))
    pending = new.scheduler.submit(FILL)
    eventually(lambda: status(new).queued_steps == 1)
    frame = new.worker.next_frame(TIMEOUT) if holds_the_frame else None
    new.worker.bind_model("A")
    (frame or new.worker.next_frame(TIMEOUT)).done()
    pending.result(TIMEOUT)
    assert (header(new), new.scheduler.index()) == ((1, 1), [entry(1, 16)])


def test_the_same_model_stays_warm_though_it_is_sent_a_frame_before_it_binds(warm):
    replace_worker(warm)
    pending = warm.scheduler.submit(HIT)
    eventually(lambda: status(warm).queued_steps == 1)
    warm.worker.dummy_frame(1, 1)
    warm.worker.bind_model("A")
    warm.worker.next_frame(TIMEOUT).done()
    pending.result(TIMEOUT)
    assert (header(warm), warm.scheduler.index()) == ((1, 1), [entry(1, 16), entry(3, 32)])


@pytest.mark.parametrize("successor", ["another model", "no model", "new weights in place"])
def test_another_model_skips_the_frames_that_it_was_sent_and_starts_cold(warm, successor):
    if successor != "new weights in place":
        replace_worker(warm)
    pending = [warm.scheduler.submit(step) for step in (HIT, Step({"a": 1}))]
    eventually(lambda: status(warm).queued_steps == 2)
    if successor == "no model":
        with pytest.raises(TimeoutError):
            warm.worker.next_frame(0)
    else:
        warm.worker.bind_model("B")
    ended = ending(pending[0])
    assert "another model" in str(ended)
    assert not any(ended.safe_tokens.values())
    assert is_cold(warm)


def test_blocks_of_unknown_origin_go_only_to_a_worker_of_unknown_model(rig):
    made = rig(DENSE)
    made.run(FILL)
    replace_worker(made)
    made.run(HIT)
    made.run(Step(release=["a", "b"]))
    assert header(made) == (1, 1)
    made.worker.bind_model("A")
    assert header(made) == (1, 2)
    assert is_cold(made)


@pytest.mark.parametrize("generation", [0, 1, 2])
def test_a_hit_on_another_models_block_never_runs_whatever_the_step_says(warm, generation):
    warm.run(Step(release=["a"]))
    warm.worker.bind_model("B")
    assert ending(warm.scheduler.submit(HIT._replace(index_generation=generation)))
    assert is_cold(warm)


@pytest.mark.parametrize("model", ["A", "B"])
@pytest.mark.parametrize("fails", [False, True], ids=["leaves", "fails"])
def test_a_standbys_model_counts_only_from_its_turn(warm, client, model, fails):
    active, warm.worker = warm.worker, client.worker(warm.name)
    warm.worker.bind_model(model)
    assert (header(warm), warm.scheduler.index()) == ((1, 1), [entry(1, 16)])
    if fails:
        warm.scheduler.submit(Step({"a": 1}))
        active.next_frame(TIMEOUT)
    active.close()
    if fails or model == "B":
        with pytest.raises(EpochEnded) as ended:
            warm.scheduler.watch(TIMEOUT)
        assert ended.value.safe_tokens == {"a": 20 if model == "A" else 0}
    assert is_cold(warm) == (model == "B")


def test_a_worker_that_changes_its_model_within_a_frame_is_dismissed(rig, client):
    made = rig(DENSE)
    made.worker.bind_model("A")
    pending = made.scheduler.submit(FILL)
    made.worker.next_frame(TIMEOUT)
    made.worker.bind_model("A")
    with pytest.raises(Aborted, match="another model"):
        made.worker.bind_model("B")
    assert ending(pending).safe_tokens == {"a": 0}
    replace_worker(made)
    made.worker.bind_model("B")
    assert is_cold(made)


@pytest.mark.parametrize("binds", ["before the index is read", "after that", "after a step"])
def test_an_engine_gets_the_right_tokens_from_another_model_in_any_start_order(rig, binds):
    made, prompt = rig(CROWDED["hybrid"]), list(range(21))
    engine = toy_engine.ToyEngine(made.worker)

    def answer(model):
        if binds == "before the index is read":
            made.worker.bind_model(model)
        batcher = Batcher(made.scheduler.config, made.scheduler.index(), made.scheduler.live)
        request, encode = batcher.add("r", prompt, 4), partial(toy_engine.encode, batcher)
        if binds == "after that":
            made.worker.bind_model(model)
        with ThreadPoolExecutor(1) as pool:
            driving = pool.submit(list, drive(batcher, made.scheduler, encode, toy_engine.decode))
            if binds == "after a step":
                eventually(lambda: status(made).queued_steps)
                made.worker.bind_model(model)
            while not driving.done():
                with contextlib.suppress(TimeoutError):
                    frame = made.worker.next_frame(0.01)
                    frame.done(*engine.run(frame))
        return request.tokens

    expected = toy_engine.generate(prompt, 4).tolist()
    assert (answer("A"), answer("A"), header(made)) == (expected, expected, (1, 1))
    made.worker.arena.fill_(1)  # The toy model checks every read, so no old block can pass.
    assert answer("B") == expected


def test_a_bad_digest_is_refused_and_changes_nothing(warm):
    with pytest.raises(ResourceExhausted, match="MAX_NAME_BYTES"):
        warm.worker.bind_model("B" * 257)
    with pytest.raises(InvalidArgument, match="must be a str, not bytes"):
        warm.worker.bind_model(b"B")
    assert not is_cold(warm)


@pytest.mark.parametrize(
    ("admitted", "hit"),
    [
        (Step(admit={"b": 0}, blocks={"b": [[1, 3]]}), Step({"b": 16}, positions={"b": 16})),
        (Step(admit={"b": 8}, blocks={"b": [[3]]}), Step({"b": 8}, copies=[(1, 3)])),
        (Step(admit={"b": 8}, blocks={"b": [[3]]}), Step(copies=[(1, 3)])),
    ],
    ids=["a jump", "a copy", "a copy in a step of its own"],
)
def test_no_later_step_brings_another_models_block_into_a_requests_past(warm, admitted, hit):
    warm.run(Step(release=["a"]))
    warm.worker.bind_model("B")
    warm.run(admitted)
    assert ending(warm.scheduler.submit(hit)).safe_tokens == {}


def test_a_model_that_has_only_loaded_blocks_has_written_them(rig):
    loaded = rig(DENSE)
    loaded.worker.bind_model("A")
    loaded.run(Step(admit={"a": 16}, blocks={"a": [[1, 2]]}, writes=[1]))
    loaded.worker.bind_model("B")
    eventually(lambda: header(loaded) == (2, 2))


def test_a_declared_block_may_hold_more_than_its_request_has_put_there(rig):
    dense = rig(DENSE)
    dense.run(new_request("a", 16, [1, 2], writes=[2], lookahead=1, publish=[entry(2, 32)]))
    assert dense.scheduler.index() == [entry(2, 32)]
