"""The allocator's entries, against a plain dict, on both sides of the move into arrays."""

import gc
import random
import sys

import pytest

from kvkeeper.client import Index, IndexEntry, StepResult
from kvkeeper.client.allocator import Allocator, cached
from kvkeeper.client.allocator.cached import CachedBlocks
from tests.support.toy_configs import attention, toy_config

BLOCKS = range(1, 60)


@pytest.mark.parametrize(("seed", "max_recent"), [(0, 1), (1, 20), (2, 20), (3, 1000)])
def test_a_hash_finds_a_block_exactly_while_one_has_it(monkeypatch, seed, max_recent):
    monkeypatch.setattr(cached, "MAX_RECENT", max_recent)
    rng, blocks, model, clocks = random.Random(seed), CachedBlocks(60, 2), {}, []
    # These fall into few buckets, differ only at their ends, and each is given to many blocks.
    hashes = [bytes([i % 3]) + bytes(30) + bytes([i]) for i in range(24)]

    def draw(block, group):
        return IndexEntry(group, block, rng.choice([4, 8]), rng.choice(hashes))

    for _ in range(250):
        group, chosen = rng.randrange(2), rng.sample(BLOCKS, rng.choice([1, 3, 25]))
        before, action = dict(model), rng.choices(["add", "remove", "replace"], [5, 3, 1])[0]
        if action == "add":
            entries = [draw(block, group) for block in chosen]
            blocks.add(group, chosen, [e.num_tokens for e in entries], [e.hash for e in entries])
            model |= zip(chosen, entries, strict=True)
        elif action == "remove":
            blocks.remove(chosen)
            model = {block: entry for block, entry in model.items() if block not in chosen}
        else:
            model = {block: entry for block, entry in model.items() if rng.random() < 0.8}
            model |= {block: draw(block, group) for block in chosen}
            model = {b: before[b] if before.get(b) == e else e for b, e in model.items()}
            lost, gained = blocks.replace(Index(model.values()).table, [])
            assert lost.tolist() == sorted(b for b in before if model.get(b) != before[b])
            assert gained.tolist() == [b for b in model if model[b] != before.get(b)]
        clocks.append((blocks.clock, dict(model)))
        clock, then = rng.choice(clocks[-5:])
        assert all(blocks.is_unchanged(b, clock) == (model.get(b) is then[b]) for b in then)

        keys = rng.sample(hashes, rng.choice([2, 20]))
        holders = [
            {e.block for e in model.values() if (e.group, e.hash) == (group, key)} for key in keys
        ]
        run, found = blocks.find_run(group, keys), blocks.find(group, keys)
        assert len(run) == [*holders, set()].index(set())
        assert all(block in each for block, each in zip(run, holders, strict=False))
        assert all(block in (each or {0}) for block, each in zip(found, holders, strict=True))


def test_entries_cost_no_python_objects():
    def objects():
        gc.collect()
        return sys.getallocatedblocks()

    count = 10 * cached.MAX_RECENT
    config = toy_config(attention(1), num_blocks=count + 1, max_model_len=1024)
    before = objects()
    index = Index(IndexEntry(0, block, 1, b"%32d" % block) for block in range(1, count + 1))
    allocator = Allocator(config, index)
    assert objects() - before < 1000
    for number in range(count // 1024):
        allocation = allocator.open("a", allocator.prefix([number] * 1024))
        assert allocator.schedule(allocation, 1024)
        assert len(allocator.step().publish) == 1024
        allocator.complete(StepResult(0, {}, b""))
        allocator.release(allocation)
    assert objects() - before < count / 2
    assert allocator.open("b", allocator.prefix([0] * 1024)).hit == 1023
