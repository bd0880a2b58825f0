"""The index's lookups, pins and log of changes, against a plain list of entries."""

import random

import numpy as np
import pytest

from kvkeeper.client import IndexEntry, Step
from kvkeeper.config.limits import MAX_HASHES_PER_BLOCK
from kvkeeper.config.resolve import resolve
from kvkeeper.kernels.tables import UNKNOWN_TOKENS, new_groups, new_pool
from kvkeeper.server.store import index as index_module
from kvkeeper.server.store.index import PrefixIndex
from kvkeeper.v1.cache_pb2 import LookupIndexRequest, ReadIndexRequest
from kvkeeper.v1.codec.entries import Entries, hashes_from
from kvkeeper.v1.errors import InvalidArgument
from tests.failures.support import entry
from tests.support.harness import attention, config, new_request

BLOCKS = 12
pytestmark = pytest.mark.usefixtures("server")  # It has compiled the kernels.


def as_arrays(entries):
    *numbers, hashes = zip(*entries, strict=True)
    return Entries(*np.array(numbers, np.int32), hashes_from(b"".join(hashes)))


def as_list(entries):
    return list(
        map(IndexEntry, *(each.tolist() for each in entries[:3]), map(bytes, entries.hashes))
    )


def everything(index):
    pins = index.pin(np.arange(BLOCKS, dtype=np.int32))
    return pins.select(np.argsort(pins.revisions))


@pytest.mark.parametrize("seed", range(3))
def test_the_index_equals_a_list(seed, monkeypatch):
    monkeypatch.setattr(index_module, "_LEAST_CHANGES", 50)
    monkeypatch.setattr(index_module, "_GROWTH", 7)
    cache = resolve(config(attention(), attention(["other"]), num_blocks=BLOCKS))
    pool, rng = new_pool(cache), random.Random(seed)
    pool["state_tokens"] = UNKNOWN_TOKENS
    index, expected, patched = PrefixIndex(pool, new_groups(cache)), [], 0
    keys = [rng.randbytes(32) for _ in range(200)]
    for _ in range(300):
        revision, before, pins, touched = index.revision, expected.copy(), everything(index), set()
        for _ in range(rng.randint(1, 3)):
            if (roll := rng.random()) < 0.7:
                count = rng.choice([1, 1, 3, 3, 3, 20, 20, 150])
                block = min(rng.randrange(1, 3 * BLOCKS), BLOCKS - 1)
                new = [IndexEntry(rng.randrange(2), block, 16, k) for k in rng.sample(keys, count)]
                index.add(as_arrays(new), serial=1)
                for each in new:
                    if each in expected:
                        expected.remove(each)
                    elif (
                        len(own := [e for e in expected if e.block == block])
                        == MAX_HASHES_PER_BLOCK
                    ):
                        expected.remove(own[0])
                    expected.append(each)
                touched.update(new)
            elif roll < 0.99:
                blocks = [rng.randrange(1, BLOCKS) for _ in range(2)]
                index.remove(np.array(blocks, np.int32))
                expected = [each for each in expected if each.block not in blocks]
            else:
                index.clear()
                expected = []
        assert as_list(index.read(everything(index))[0]) == expected
        intact = set(expected) - touched
        assert index.read(pins)[1].tolist() == [each in intact for each in before]
        newest = {each.hash: each.block for each in expected if each.group == 1}
        found = index.look_up(1, hashes_from(b"".join(keys)))
        assert found.tolist() == [newest.get(key, 0) for key in keys]
        if (changed := index.changed_blocks(revision)) is not None:
            assert {each.block for each in set(before) ^ set(expected)} <= set(changed.tolist())
            assert len(changed) == index.revision - revision <= 50
            patched += 1
    assert 100 < patched < 300


def read(rig, earlier=None, **request):
    if earlier:
        request = {
            "since_revision": earlier.revision,
            "incarnation": earlier.header.incarnation,
        } | request
    messages = list(
        rig.client._endpoint.index.ReadIndex(ReadIndexRequest(cache=rig.name, **request))
    )
    for message in messages[1:]:
        messages[0].MergeFrom(message)
    return messages[0]


def test_a_read_since_a_revision_has_only_the_changed_blocks(rig):
    dense = rig(config(attention()))
    dense.run(new_request("a", 48, [1, 2, 3], publish=[entry(b, 16 * b) for b in (1, 2, 3)]))
    first = read(dense)
    assert (first.only_changes, first.entries.blocks) == (False, [1, 2, 3])
    same = read(dense, first)
    assert (same.only_changes, same.changed_blocks.ids, same.entries.blocks) == (True, [], [])
    dense.run(new_request("b", 17, [9, 2], publish=[entry(9, 16)]))
    changes = read(dense, first)
    assert (changes.changed_blocks.ids, changes.entries.blocks) == ([2, 9], [9])
    assert changes.revision > first.revision


def test_the_whole_index_comes_when_the_log_cannot_tell_the_changes(rig):
    dense = rig(config(attention()))
    dense.run(Step(writes=[1], publish=[entry(1, 16)]))
    first = read(dense)
    assert not read(dense, first, incarnation=first.header.incarnation ^ 1).only_changes
    assert not read(dense, first, since_revision=2**64 - 1).only_changes
    dense.run(Step(publish=[entry(1, 16)] * 5000))
    assert not (second := read(dense, first)).only_changes
    dense.client.drop_index(dense.name)
    assert not (third := read(dense, second)).only_changes
    assert read(dense, third).only_changes


def test_a_lookup_misses_as_soon_as_a_write_is_validated(rig):
    dense = rig(config(attention()))

    def look_up(hashes, group=0):
        request = LookupIndexRequest(cache=dense.name, group=group, hashes=hashes)
        with dense.client._endpoint.errors():
            return dense.client._endpoint.index.LookupIndex(request).blocks.ids

    hashes = b"".join(entry(0, tokens).hash for tokens in (16, 32, 48))
    dense.run(new_request("a", 32, [7, 8], publish=[entry(7, 16), entry(8, 32)]))
    assert look_up(hashes) == [7, 8, 0]
    with dense.step(new_request("b", 1, [8])):
        assert look_up(hashes) == [7, 0, 0]
    with pytest.raises(InvalidArgument, match="not a multiple of 32"):
        look_up(hashes[1:])
    with pytest.raises(InvalidArgument, match="group: 1 is out of range"):
        look_up(hashes, group=1)
