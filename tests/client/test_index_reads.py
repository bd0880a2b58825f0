"""What `index()` returns, and the copy that lets it read only what has changed."""

import os
import pickle
import random
import threading
import weakref

import pytest

from kvkeeper.client import Client, Index, IndexEntry, Step
from kvkeeper.client.allocator import Allocator
from kvkeeper.client.index.snapshot import shared_entries
from kvkeeper.client.index.table import EMPTY, TableBuilder
from kvkeeper.client.scheduler import protocol
from kvkeeper.client.transport import fork
from kvkeeper.v1.cache_pb2 import IndexEntries
from kvkeeper.v1.codec.entries import Entries
from kvkeeper.v1.errors import InvalidArgument, NotFound
from tests.support.harness import Rig, attention, config, eventually, new_request

DENSE = config(attention())


def entry(block, name=0, tokens=16):
    return IndexEntry(0, block, tokens, name.to_bytes(32, "little"))


def write(rig, *entries):
    """Fills each entry's block anew, and publishes it."""
    for each in entries:
        rig.run(new_request("a", 16, [each.block], release=["a"], publish=[each]))


@pytest.fixture
def own(server):
    """A cache with a client of its own. `reads` has the messages of each of its index reads."""
    with Client(server.address) as client:
        rig, stub = Rig(client, DENSE), client._endpoint.index
        rig.reads, read = [], stub.ReadIndex

        def record(request):
            rig.reads.append(messages := list(read(request)))
            return messages

        stub.ReadIndex = record
        yield rig
        rig.scheduler.close()
        rig.worker.close()
    with Client(server.address) as client:
        if rig.name in [cache.name for cache in client.list_caches().caches]:
            client.delete_cache(rig.name)


def blocks_read(messages):
    return [block for message in messages for block in message.entries.blocks]


def test_an_index_reads_like_a_list():
    entries = [
        entry(block % 700 + 1, block) for block in random.Random(0).sample(range(9999), 1500)
    ]
    index = Index(entries)
    assert index == entries == list(index) == pickle.loads(pickle.dumps(index))
    assert index != entries[:-1]
    assert index != entries[::-1]
    assert (len(index), bool(index), bool(Index()), Index()[:3]) == (1500, True, False, [])
    assert (index[0], index[-1], index[5:90:7]) == (entries[0], entries[-1], entries[5:90:7])
    assert [type(field) for field in index[3]] == [int, int, int, bytes]
    assert (index + entries[:1], entries[:1] + index) == (
        entries + entries[:1],
        entries[:1] + entries,
    )
    assert all(each in index for each in entries[::50])
    assert not any(each in index for each in (entry(1, 10**6), entry(701), entry(-1), None, "four"))
    with pytest.raises(IndexError):
        index[1500]


@pytest.mark.parametrize("wrong", [entry(0), entry(-1), entry(1 << 40), (0, 1, 4, b"x"), (0, 1)])
def test_a_malformed_entry_is_refused(wrong):
    with pytest.raises(InvalidArgument, match="index"):
        Index([wrong])


@pytest.mark.parametrize("hashes_per_block", [1, 3])
def test_ranks_share_the_entries_that_all_have(hashes_per_block):
    rng = random.Random(hashes_per_block)
    every = [entry(b, name) for b in range(1, 60) for name in range(hashes_per_block)]
    ranks = [rng.sample(every, len(every) * 4 // 5) for _ in range(3)]
    ranks[1] = [each._replace(num_tokens=4) if each.block == 7 else each for each in ranks[1]]
    ranks[2] = [each for each in ranks[2] if each.block < 50]
    expected = [each for each in ranks[0] if each in ranks[1] and each in ranks[2]]
    assert Index(shared_entries(map(Index, ranks))) == expected != []


def test_a_later_read_gets_only_changes_and_leaves_the_earlier_one_alone(own):
    write(own, entry(1), entry(2), entry(3))
    first = own.scheduler.index()
    write(own, entry(1, 1), entry(40))
    own.run(Step(zero=[2]))
    assert own.scheduler.index() == [entry(3), entry(1, 1), entry(40)]
    assert blocks_read(own.reads[-1]) == [1, 40]
    assert first == [entry(1), entry(2), entry(3)]


def test_a_table_is_the_same_however_its_entries_are_split_into_messages():
    rng = random.Random(0)
    entries = [entry(rng.randrange(1, 2 + at // 2), at) for at in range(200)]
    builder = TableBuilder(EMPTY)
    for start in range(0, len(entries), 7):
        groups, blocks, tokens, hashes = zip(*entries[start : start + 7], strict=True)
        page = IndexEntries(
            groups=groups, blocks=blocks, num_tokens=tokens, hashes=b"".join(hashes)
        )
        builder.add(Entries.from_message(page))
    assert Index(builder.finish()) == entries


def test_the_copy_always_equals_a_whole_read(own, server):
    rng = random.Random(0)
    with Client(server.address) as other:
        for _ in range(60):
            block, name = rng.randrange(1, 8), rng.randrange(3)
            match rng.choices(range(4), [8, 5, 2, 1])[0]:
                case 0:
                    write(own, entry(block, name))
                case 1:
                    own.run(Step(publish=[entry(block, name)]))
                case 2:
                    own.run(Step(zero=[block]))
                case 3:
                    other.drop_index(own.name)
            if rng.random() < 0.6:
                other._indexes.forget(own.name)
                assert own.scheduler.index() == other.index(own.name)


def test_a_new_cache_of_the_same_name_keeps_nothing_of_the_copy(own, client):
    write(own, entry(1))
    assert own.client.index(own.name) == [entry(1)]
    client.delete_cache(own.name)
    client.create_cache(own.name, DENSE)
    assert own.client.index(own.name) == []


def test_a_scheduler_keeps_the_copy_fresh_while_it_publishes(own, monkeypatch):
    monkeypatch.setattr(protocol, "LEAST_CATCH_UP", 10)
    own.scheduler = own.client.scheduler(own.name)
    write(own, *map(entry, range(1, 11)))
    assert not own.reads, "a client that has never read the index needs no copy"
    own.scheduler.index()
    for name in range(1, 11):  # That is more changes than the server remembers.
        write(own, *(entry(block, name) for block in range(1, 11)))
        eventually(lambda count=1 + name: len(own.reads) == count)
        fork._finish_background_calls()
    assert own.scheduler.index() == [entry(block, 10) for block in range(1, 11)]
    assert len(blocks_read(own.reads[-1])) <= 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_waits_for_a_call_in_the_background():
    may_end, has_ended = threading.Event(), threading.Event()
    fork.call_in_background(lambda: (may_end.wait(0.05), has_ended.set()))
    if not (child := os.fork()):
        os._exit(0 if has_ended.is_set() else 1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("end", ["close", "delete", "delete elsewhere"])
def test_the_copy_is_freed_with_its_client_or_its_cache(own, client, end):
    write(own, entry(1))
    index = own.scheduler.index()
    allocator, table = Allocator(own.scheduler.config, index), weakref.ref(index.table)
    del index
    assert table() is not None
    if end == "close":
        own.client.close()
    elif end == "delete":
        own.client.delete_cache(own.name)
    else:
        client.delete_cache(own.name)
        with pytest.raises(NotFound):
            own.scheduler.watch(None)
    assert (table(), allocator.free_blocks) == (None, 63)
