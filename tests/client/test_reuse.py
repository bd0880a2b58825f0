"""No hit is wrong, for a drafter that reads a token ahead or after a drop of the index."""

import random
import struct
from hashlib import sha256

import pytest

from kvkeeper.client import Client
from kvkeeper.client.allocator import Allocator
from kvkeeper.client.batcher import Batcher
from kvkeeper.client.index import Index
from tests.client.test_allocator import (
    DENSE,
    HYBRID,
    answer,
    hit,
    open_,
    prefill,
    remember,
    send,
    text,
)
from tests.support.toy import WrongRead
from tests.support.toy_configs import CROWDED, attention, toy_config
from tests.support.toy_engine import random_drafter
from tests.support.toy_loop import ToyLoop, is_right

# A drafter that reads ahead


@pytest.mark.parametrize(
    ("drafts", "options", "expected"),
    [
        (0, {}, 8),
        (1, {}, 4),
        (0, {"lookahead": 2}, 4),
        (0, {"reads_ahead": True}, 4),
        (1, {"reads_ahead": False}, 8),
    ],
)
def test_with_a_drafter_a_block_is_shared_only_if_the_next_token_is(drafts, options, expected):
    allocator = Allocator(toy_config(attention(), max_drafts=drafts), **options)
    remember(allocator, [*text(8), 100])
    assert [hit(allocator, [*text(8), last]) for last in (100, 200)] == [8, expected]


def test_the_hash_with_a_drafter_is_the_documented_one():
    root = sha256(2 * sha256(b"").digest()).digest()
    first = sha256(root + struct.pack("<5I", 0, 1, 2, 3, 4)).digest()
    second = sha256(first + struct.pack("<5I", 4, 5, 6, 7, 8)).digest()
    assert [entry.hash for entry in remember(Allocator(DENSE), text(9))] == [first, second]


@pytest.mark.parametrize("config", [DENSE, HYBRID], ids=["dense", "hybrid"])
def test_a_block_is_published_once_the_token_after_it_is_sampled(config):
    allocator, tokens = Allocator(config), text(4)
    assert send(allocator, open_(allocator, "a", tokens), 4).publish == []
    tokens.append(4)
    answer(allocator)
    assert len(allocator.step().publish) == len(config.groups)
    assert hit(allocator, text(5)) == 4


def test_the_toy_notices_a_drafters_wrong_block(rig):
    rig = rig(DENSE)
    batcher, loop = Batcher(DENSE, reads_ahead=False), ToyLoop(rig, reads_ahead=True)
    batcher.add("a", [*text(8), 100], 1)
    loop.run(batcher)
    batcher.add("b", [*text(8), 200], 1)
    with pytest.raises(WrongRead, match="position 7"):
        loop.run(batcher)


# A drop of the index


class Generation:
    """A cache's, without a server."""

    number = 1

    def index(self, entries=()):
        return Index(entries, self.number, lambda: self.number)


def test_after_a_drop_nothing_is_hit_and_a_running_request_publishes_no_more():
    cache = Generation()
    allocator = Allocator(HYBRID, cache.index())
    remember(allocator, text(9))
    running = open_(allocator, "a", text(30))
    assert send(allocator, running, 4).index_generation == 1
    cache.number = 2
    answer(allocator)
    steps = prefill(allocator, running, budget=8)
    assert {(step.index_generation, len(step.publish)) for step in steps} == {(2, 0)}
    assert (hit(allocator, text(30)), allocator.has_step) == (0, False)
    allocator.release(running)
    assert allocator.free_blocks == 63
    assert remember(allocator, text(9))
    assert hit(allocator, text(30)) == 8


def test_an_entry_that_is_unsent_at_a_drop_stays_so():
    cache, tokens = Generation(), text(4)
    allocator = Allocator(DENSE, cache.index())
    send(allocator, open_(allocator, "a", tokens), 4)
    tokens.append(4)
    answer(allocator)
    cache.number = 2
    assert allocator.step().publish == []


@pytest.mark.parametrize(("start", "generation", "entries"), [(0, 1, 0), (100, 2, 2)])
def test_a_hit_that_is_held_over_a_drop_is_left_to_the_server(start, generation, entries):
    cache = Generation()
    allocator = Allocator(DENSE, cache.index())
    remember(allocator, text(5))
    allocation = open_(allocator, "a", text(9, start))
    cache.number = 2
    step = send(allocator, allocation, 9 - allocation.hit)
    assert (step.index_generation, len(step.publish)) == (generation, entries)


def test_an_index_that_was_dropped_after_it_was_read_is_not_trusted():
    cache = Generation()
    index = cache.index(remember(Allocator(DENSE), text(9)))
    cache.number = 2
    assert hit(Allocator(DENSE, index), text(9)) == 0


@pytest.mark.parametrize("read", ["before the drop", "after it", "as a list"])
def test_recovery_keeps_nothing_from_before_a_drop(read):
    cache = Generation()
    allocator = Allocator(DENSE, cache.index())
    allocation = open_(allocator, "a", text(20))
    before = cache.index(send(allocator, allocation, 9).publish)
    answer(allocator)
    cache.number = 2
    index = {"before the drop": before, "after it": cache.index(), "as a list": []}[read]
    assert allocator.recover({"a": 9}, index) == [allocation]
    step = send(allocator, allocation, 5)
    assert (step.admit, len(step.publish)) == ({"a": 0}, 1)


def test_a_new_server_counts_generations_from_the_start():
    allocator = Allocator(DENSE, Index([], 5))
    allocation = open_(allocator, "a", text(9))
    send(allocator, allocation, 9)
    allocator.recover({}, Index([], 1))
    step = send(allocator, allocation, 9)
    assert (step.index_generation, len(step.publish)) == (1, 2)


def test_plain_entries_start_warm_and_claim_no_generation():
    allocator = Allocator(DENSE, iter(remember(Allocator(DENSE), text(9))))
    step = send(allocator, open_(allocator, "a", text(9)), 1)
    assert (step.admit, step.index_generation) == ({"a": 8}, 0)


def test_the_loop_follows_drops_for_a_batcher_that_was_given_plain_entries(rig):
    rig = rig(DENSE)
    loop = ToyLoop(rig)

    def hits(batcher, version):
        batcher.add("a", text(9), 1)
        loop.run(batcher, version=lambda _: version)
        return batcher.counts.prefix_hit_tokens

    rig.client.drop_index(rig.name)
    assert hits(Batcher(DENSE), version=1) == 0
    batcher = Batcher(DENSE, list(rig.scheduler.index()))
    assert hits(batcher, version=1) == 8
    rig.client.drop_index(rig.name)
    assert hits(batcher, version=2) == 8


# Both, with every read checked


class Weights:
    """A request keeps the version of its admission, so a hit on any other is a wrong read."""

    def __init__(self):
        self.version, self._admitted = 0, {}

    def of(self, request):
        # Recovery gives a request new rows if it cannot go on from its own.
        rows, version = self._admitted.get(request, (None, None))
        if rows is not request.allocation.rows:
            rows, version = self._admitted[request] = request.allocation.rows, self.version
        return version


@pytest.mark.parametrize(
    ("name", "ahead"),
    [("dense", 2), ("windows", 0), ("hybrid", 3), ("unequal-blocks-and-window", 1)],
)
def test_every_read_is_right_with_a_drafter_crashes_and_drops(server, rig, name, ahead):
    rig, rng, weights = rig(CROWDED[name]), random.Random(name), Weights()
    batcher = Batcher(rig.scheduler.config, rig.scheduler.index(), drafter=random_drafter(rng))
    loop = ToyLoop(rig, lambda _: rng.random() < 0.03, reads_ahead=True)
    stories, requests = [text(48)], []

    def add():
        """Most prompts part from an earlier request at the end of a block."""
        shared = rng.choice(stories[-4:])[: rng.choice([7, 12, 16, 24, 24, 48])]
        prompt = shared + rng.choices(range(3), k=rng.randint(1, 6))
        requests.append(batcher.add(str(len(requests)), prompt, rng.randint(1, 36)))
        stories.append(requests[-1].tokens)

    with Client(server.address) as stranger:
        add()
        for _ in loop.drive(batcher, ahead, version=weights.of):
            while len(batcher.requests) < 8 and len(requests) < 70:
                add()
            if rng.random() < 0.04:
                rng.choice([rig.client, stranger]).drop_index(rig.name)
                weights.version += 1
    assert all(map(is_right, requests))
    assert weights.version
    assert loop.crashed
    assert batcher.counts.preemptions
    assert batcher.counts.prefix_hit_tokens
    assert batcher.allocator.free_blocks == rig.scheduler.config.num_blocks - 1
