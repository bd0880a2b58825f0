"""How much of each request is sound after its worker has failed."""

import pytest

from kvkeeper.client import EpochEnded, IndexEntry, Step
from kvkeeper.v1.config_pb2 import STATE_MODE_PER_REQUEST
from tests.failures.support import DENSE, ending, entry
from tests.support.harness import attention, config, eventually, new_request, recurrent, status
from tests.support.wire import TIMEOUT

HYBRID = config(attention(block_size=4), recurrent(block_size=4))


def safe_tokens_after(rig, *steps):
    """Of a worker that leaves while these steps are unanswered."""
    pending = [rig.scheduler.submit(step) for step in steps]
    eventually(lambda: status(rig).queued_steps == len(steps))
    rig.worker.close()
    return ending(pending[0]).safe_tokens


def test_attention_is_safe_up_to_the_first_failed_token(rig):
    dense = rig(DENSE)
    for block, id_ in enumerate(["runs", "rewinds", "sits out", "released", "replaced"], 1):
        dense.run(new_request(id_, 10, [block]))
    dense.run(Step({"runs": 3}, drafts={"runs": 2}), accepted=[2])
    safe = safe_tokens_after(
        dense,
        Step({"runs": 1, "rewinds": 2}, positions={"rewinds": 4}, release=["released"]),
        new_request("replaced", 16, [8]),
        new_request("hits a failed block", 1, [8, 9], computed=16),
        Step({"runs": 1}),
    )
    assert safe == {
        "runs": 12,
        "rewinds": 4,
        "sits out": 10,
        "replaced": 0,
        "hits a failed block": 0,
    }


@pytest.mark.parametrize("filling", [{"copies": [(1, 2)]}, {"writes": [2]}, {"zero": [2]}])
def test_tokens_in_a_block_that_a_failed_step_was_to_fill_are_not_safe(rig, filling):
    windows = rig(config(attention(window=8)))
    admit = {"needs it": 10, "has passed it": 26, "has not reached it": 16}
    blocks = {"needs it": [[2]], "has passed it": [[2, 3]], "has not reached it": [[1, 2]]}
    windows.run(Step(admit=admit, blocks=blocks))
    safe = safe_tokens_after(windows, Step({"has passed it": 1}, **filling))
    assert safe == admit | {"needs it": 0}


def test_a_state_that_may_be_half_written_goes_back_to_its_last_cached_boundary(rig):
    hybrid = rig(HYBRID)
    for first, id_ in ((1, "cached"), (11, "uncached"), (21, "sits out")):
        pages, states = [first, first + 1, first + 2], [first + 3, first + 4, first + 5]
        published = [entry(states[1], 8, group=1)] if id_ == "cached" else []
        hybrid.run(new_request(id_, 8, pages, states, publish=published))
        hybrid.run(Step({id_: 2}))
    safe = safe_tokens_after(hybrid, Step({"cached": 1, "uncached": 1}))
    assert safe == {"cached": 8, "uncached": 0, "sits out": 10}


def test_a_boundary_whose_block_has_gone_to_another_request_is_not_safe(rig):
    states = rig(config(recurrent(block_size=4)))
    states.run(new_request("a", 4, [1, 2], publish=[entry(1, 4)]))
    states.run(Step({"a": 1}))
    states.run(new_request("b", 4, [1], publish=[IndexEntry(0, 1, 4, bytes(32))]))
    assert safe_tokens_after(states, Step({"a": 1})) == {"a": 0, "b": 4}


def test_a_cache_without_groups_recovers_from_a_step_that_names_blocks(rig):
    encoder = rig(config(num_blocks=0))
    pending = encoder.scheduler.submit(new_request("a", 4, zero=[3], copies=[(1, 2)]))
    encoder.worker.next_frame(TIMEOUT)
    encoder.worker.close()
    with pytest.raises(EpochEnded, match="the worker failed"):
        pending.result(TIMEOUT)


def test_a_boundary_block_that_became_anothers_copy_is_not_safe(rig):
    cache = rig(config(recurrent()))
    cache.run(new_request("a", 4, [1]))
    cache.run(Step({"a": 1}, blocks={"a": [[2]]}))
    cache.run(new_request("b", 4, [3]))
    cache.run(Step(copies=[(3, 1)], publish=[IndexEntry(0, 1, 4, bytes(32))]))
    cache.scheduler.submit(Step({"a": 1}))
    cache.worker.next_frame(TIMEOUT)
    assert cache.scheduler.end_epoch("a test").safe_tokens == {"a": 0, "b": 4}


def test_a_state_that_is_updated_in_place_starts_again(rig):
    states = rig(config(recurrent(mode=STATE_MODE_PER_REQUEST)))
    states.run(new_request("runs", 9, [1]))
    states.run(new_request("sits out", 9, [2]))
    assert safe_tokens_after(states, Step({"runs": 1})) == {"runs": 0, "sits out": 9}
