"""The allocator's decisions. test_recurrence.py runs them through a server and checks the bytes."""

import itertools
import random
import struct
import subprocess
import sys
from hashlib import sha256

import pytest

from kvkeeper.client.allocator import Allocator
from kvkeeper.client.allocator.pool import BlockPool
from kvkeeper.client.index.table import EMPTY
from kvkeeper.client.step import IndexEntry, StepResult
from kvkeeper.v1 import config_pb2 as pb
from kvkeeper.v1.errors import FailedPrecondition, InvalidArgument
from tests.support.toy_configs import PER_REQUEST, attention, recurrent, toy_config

DENSE = toy_config(attention(), max_drafts=3)
HYBRID = toy_config(recurrent(), attention(), max_drafts=3)


def text(length, start=0):
    return list(range(start, start + length))


def open_(allocator, name, tokens, salt=b""):
    return allocator.open(name, allocator.prefix(tokens, salt))


def send(allocator, allocation, tokens, drafts=0):
    assert allocator.schedule(allocation, tokens, drafts)
    return allocator.step()


def answer(allocator, **accepted):
    allocator.complete(StepResult(0, accepted, b""))


def prefill(allocator, allocation, budget=32):
    steps = []
    while tokens := allocator.chunk(allocation, budget):
        steps.append(send(allocator, allocation, tokens))
        answer(allocator)
    return steps


def remember(allocator, tokens, salt=b"", budget=32):
    """Runs a prompt to its end, and returns the entries that it has published."""
    allocation = open_(allocator, "remembered", tokens, salt)
    steps = prefill(allocator, allocation, budget)
    allocator.release(allocation)
    return [entry for step in steps for entry in step.publish]


def hit(allocator, tokens, salt=b""):
    allocation = open_(allocator, "probe", tokens, salt)
    allocator.release(allocation)
    return allocation.hit


def held(row):
    return [block_index for block_index, block in enumerate(row) if block]


def test_hashes_are_the_documented_chain():
    allocator = Allocator(toy_config(attention(), model_fingerprint="weights"))
    root = sha256(sha256(b"weights").digest() + sha256(b"tenant").digest()).digest()
    first = sha256(root + struct.pack("<4I", 0, 1, 2, 3)).digest()
    second = sha256(first + struct.pack("<4I", 4, 5, 6, 7)).digest()
    assert remember(allocator, text(9), b"tenant") == [(0, 1, 4, first), (0, 2, 8, second)]


def test_a_hit_needs_the_same_tokens_salt_and_model():
    index = remember(Allocator(DENSE), text(13), b"a")
    warm = Allocator(DENSE, index)
    assert hit(warm, text(20), b"a") == 12
    assert hit(warm, [*text(7), 99, *text(9, 8)], b"a") == 4
    assert hit(warm, text(20), b"b") == 0
    assert (
        hit(Allocator(toy_config(attention(), model_fingerprint="x"), index), text(20), b"a") == 0
    )


def test_the_last_token_always_runs():
    allocator = Allocator(DENSE)
    remember(allocator, text(8))
    assert hit(allocator, text(8)) == 4


def test_eviction_takes_blank_blocks_then_the_tail_of_the_least_recently_used():
    allocator = Allocator(toy_config(attention(), num_blocks=7))
    remember(allocator, text(8))
    remember(allocator, text(8, 100))
    assert hit(allocator, text(9)) == 8
    remember(allocator, text(12, 200))
    assert [hit(allocator, text(9, start)) for start in (0, 100)] == [8, 4]


@pytest.mark.parametrize("seed", range(5))
def test_the_pool_evicts_in_the_order_of_last_release(seed):
    rng, pool = random.Random(seed), BlockPool(9, 1)
    held, idle, hashes = [], [], itertools.count()
    for _ in range(2000):
        action = rng.choices(["take", "share", "release", "recover"], [1, 9, 9, 0.2])[0]
        if action == "take" and pool.num_free:
            is_full = len({*held, *idle}) == 8
            (block,) = pool.take(1)
            assert block == idle.pop(0) if is_full else block not in held + idle
            pool.cached.add(0, [block], [4], [next(hashes).to_bytes(32)])
            held.append(block)
        elif action == "share" and (held or idle):
            held.append(rng.choice(held + idle))
            pool.share(held[-1:])
            idle = [block for block in idle if block not in held]
        elif action == "release" and held:
            for block in [held.pop(rng.randrange(len(held))) for _ in range(min(2, len(held)))]:
                pool.give_back([block])
                if block not in held:
                    idle = [*(other for other in idle if other != block), block]
        elif action == "recover":
            idle = [block for block in idle if rng.random() < 0.7]
            pool.replace_entries(EMPTY, held + idle)
        assert pool.num_free == 8 - len(set(held))
    assert len(pool._idle._queue) <= 3 * 9


def test_a_turn_that_does_not_fit_changes_nothing():
    allocator = Allocator(toy_config(attention(), attention(), num_blocks=6))
    remember(allocator, text(5))
    allocation = open_(allocator, "a", text(12, 100))
    assert not allocator.schedule(allocation, 12)
    assert (allocator.free_blocks, allocation.rows, hit(allocator, text(5))) == (5, [[], []], 4)


def test_a_prefix_computed_twice_is_found_while_either_copy_lasts():
    allocator = Allocator(toy_config(attention(), num_blocks=3))
    first, second = open_(allocator, "a", text(4)), open_(allocator, "b", text(4))
    assert allocator.schedule(first, 4)
    send(allocator, second, 4)
    answer(allocator)
    allocator.release(first)
    remember(allocator, text(4, 100))
    assert open_(allocator, "c", text(5)).rows == second.rows


def test_a_window_gives_blocks_back_once_the_step_is_answered():
    allocator = Allocator(toy_config(attention(window=6)))
    allocation = open_(allocator, "a", text(17))
    send(allocator, allocation, 17)
    assert held(allocation.rows[0]) == [0, 1, 2, 3, 4]
    answer(allocator)
    assert (held(allocation.rows[0]), allocator.free_blocks) == ([3, 4], 61)


def test_a_hit_is_where_every_group_has_one():
    config = toy_config(attention(), attention(window=6), recurrent(8))
    index = remember(Allocator(config), text(33), budget=8)

    def hit_without(*missing):
        left = [entry for entry in index if (entry.group, entry.num_tokens) not in missing]
        return hit(Allocator(config, left), text(40))

    assert hit_without() == hit_without((1, 24), (2, 24)) == 32
    assert hit_without((0, 28)) == hit_without((1, 28)) == hit_without((2, 32)) == 24
    assert hit_without((2, 32), (1, 20), (2, 16)) == 8


def test_context_parallel_blocks_span_all_ranks():
    config = toy_config(attention(), context_parallel=pb.ContextParallel(decode_ranks=3))
    assert [entry.num_tokens for entry in remember(Allocator(config), text(30))] == [12, 24]


@pytest.mark.parametrize("groups", [(), (recurrent(mode=PER_REQUEST), attention())])
def test_nothing_is_published_where_no_prefix_can_be_reused(groups):
    allocator = Allocator(toy_config(*groups))
    assert (remember(allocator, text(20)), hit(allocator, text(20))) == ([], 0)


@pytest.mark.parametrize(
    ("length", "budget", "chunks"),
    [(14, 32, [12, 2]), (12, 32, [8, 4]), (14, 7, [4, 4, 4, 2]), (10, 3, [3, 1, 3, 1, 2])],
)
def test_chunks_end_at_state_boundaries(length, budget, chunks):
    allocator = Allocator(HYBRID)
    steps = prefill(allocator, open_(allocator, "a", text(length)), budget)
    assert [step.tokens["a"] for step in steps] == chunks


def test_a_state_is_left_where_requests_part():
    allocator = Allocator(HYBRID)
    remember(allocator, text(9) + text(9, 100))
    assert hit(allocator, text(9) + text(9, 200)) == 0
    remember(allocator, text(9) + text(9, 200))
    assert hit(allocator, text(9) + text(9, 300)) == 8


def test_no_request_hits_a_block_that_its_own_step_writes():
    allocator = Allocator(HYBRID)
    assert allocator.schedule(open_(allocator, "a", text(9)), 8)
    assert hit(allocator, text(9)) == 0
    allocator.step()
    assert hit(allocator, text(9)) == 8


def test_a_boundary_inside_a_chunk_gets_no_state_entry():
    allocator = Allocator(HYBRID)
    allocation = open_(allocator, "a", text(12))
    steps = [send(allocator, allocation, tokens) for tokens in (3, 5, 3)]
    for _ in steps:
        answer(allocator)
    entries = [entry for step in (*steps, allocator.step()) for entry in step.publish]
    assert [entry.num_tokens for entry in entries if entry.group == 0] == [8]


def test_drafts_in_flight_get_blocks_for_every_possible_position():
    allocator = Allocator(HYBRID)
    allocation = open_(allocator, "a", text(6))
    prefill(allocator, allocation)
    for _ in range(3):
        send(allocator, allocation, 4, drafts=3)
    assert (allocation.low, allocation.high) == (9, 18)
    assert [held(row) for row in allocation.rows] == [list(range(1, 8)), list(range(5))]


def test_a_block_of_accepted_drafts_is_published_with_the_next_step():
    allocator, tokens = Allocator(HYBRID), text(6)
    allocation = open_(allocator, "a", tokens)
    prefill(allocator, allocation)
    tokens.append(6)
    assert send(allocator, allocation, 4, drafts=3).publish == []
    tokens += [7, 8, 9]
    answer(allocator, a=3)
    assert sorted(entry[::2] for entry in allocator.step().publish) == [(0, 8), (1, 8)]


def test_an_entry_is_not_sent_with_the_step_that_reuses_its_block():
    allocator, tokens = Allocator(toy_config(attention(), num_blocks=2)), text(3)
    allocation = open_(allocator, "a", tokens)
    send(allocator, allocation, 4)
    tokens.append(3)
    answer(allocator)
    allocator.release(allocation)
    assert send(allocator, open_(allocator, "b", text(2, 100)), 2).publish == []


def test_lookahead_gets_blocks_up_to_the_end_of_the_row():
    allocator = Allocator(toy_config(attention(), max_model_len=12), lookahead=2)
    allocation = open_(allocator, "a", text(12))
    steps = [send(allocator, allocation, tokens) for tokens in (3, 9)]
    assert [(step.lookahead, len(step.blocks["a"][0])) for step in steps] == [(2, 2), (2, 1)]


def test_a_request_released_before_its_step_is_sent_leaves_no_trace():
    allocator = Allocator(DENSE, live=["old"])
    allocation = open_(allocator, "a", text(9))
    assert allocator.schedule(allocation, 9)
    allocator.release(allocation)
    step = allocator.step()
    assert (step.release, step.tokens, step.blocks, step.publish) == (["old"], {}, {}, [])


def test_recovery_keeps_answered_attention_and_distrusts_failed_steps():
    allocator = Allocator(DENSE)
    first = open_(allocator, "a", text(20))
    index = send(allocator, first, 6).publish
    answer(allocator)
    send(allocator, first, 10)
    second = open_(allocator, "b", text(18))
    send(allocator, second, 2)
    assert (second.hit, allocator.recover({"a": 6, "b": 16}, index)) == (16, [second])
    assert (first.computed, second.computed, allocator.free_blocks) == (6, 4, 61)
    step = send(allocator, first, 2)
    assert (step.admit, step.blocks) == ({"a": 6}, {"a": [[1, 2]]})
    assert [entry.num_tokens for entry in step.publish] == [8]


@pytest.mark.parametrize(("index_survives", "resumes_at"), [(True, 8), (False, 0)])
def test_recovery_resends_the_entries_of_answered_work(index_survives, resumes_at):
    allocator, tokens = Allocator(HYBRID), text(6)
    allocation = open_(allocator, "a", tokens)
    index = [entry for step in prefill(allocator, allocation) for entry in step.publish]
    send(allocator, allocation, 4, drafts=3)
    tokens += [6, 7, 8, 9]
    answer(allocator, a=3)
    lost = send(allocator, allocation, 1).publish
    allocator.recover(*(({"a": 4}, index) if index_survives else ({}, [])))
    assert allocation.computed == resumes_at
    assert allocator.step().publish == (lost if index_survives else [])


@pytest.mark.parametrize(
    ("tokens", "drafts", "message"),
    [
        (0, 0, "0 tokens"),
        (2, 2, "more than its 2 drafts"),
        (5, 4, "max_drafts = 3"),
        (3, 1, "drafts on a prefill"),
        (93, 0, "max_model_len = 96"),
    ],
)
def test_a_bad_turn_is_refused_and_the_next_one_works(tokens, drafts, message):
    allocator = Allocator(HYBRID)
    allocation = open_(allocator, "a", text(9))
    send(allocator, allocation, 4)
    with pytest.raises(InvalidArgument, match=message):
        allocator.schedule(allocation, tokens, drafts)
    assert send(allocator, allocation, 4).tokens == {"a": 4}


def test_misuse_is_named():
    allocator = Allocator(DENSE)
    allocation = open_(allocator, "a", text(9))
    with pytest.raises(InvalidArgument, match="open already"):
        open_(allocator, "a", text(9))
    with pytest.raises(InvalidArgument, match="tokens must be integers"):
        open_(allocator, "b", text(9, -1))
    with pytest.raises(FailedPrecondition, match="no step"):
        answer(allocator)
    assert allocator.schedule(allocation, 1)
    with pytest.raises(InvalidArgument, match="has a turn"):
        allocator.schedule(allocation, 1)
    allocator.release(allocation)
    with pytest.raises(InvalidArgument, match="released"):
        allocator.schedule(allocation, 1)
    with pytest.raises(InvalidArgument, match="block 64"):
        Allocator(DENSE, [IndexEntry(0, 64, 4, bytes(32))])
    with pytest.raises(InvalidArgument, match="EXTERNAL"):
        Allocator(toy_config(recurrent(mode=pb.STATE_MODE_EXTERNAL)))


def test_it_imports_without_torch_and_numba():
    code = "import sys, kvkeeper.client.batcher; assert not {'torch', 'numba'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
