"""A scheduler hears that the index has been dropped, on one cache or on any of its ranks."""

import asyncio

import pytest

from kvkeeper.client import Client, EpochEnded, IndexEntry, Ranks, Step
from kvkeeper.v1.errors import InvalidArgument
from tests.support.harness import attention, both_ways, config, new_request
from tests.support.wire import TIMEOUT

DENSE = config(attention())
ENTRY = IndexEntry(0, 1, 16, bytes(32))


@pytest.fixture
def drop_elsewhere(server):
    with Client(server.address) as other:
        yield lambda rig: other.drop_index(rig.name)


def test_a_drop_through_the_same_client_counts_at_once_and_for_that_cache_alone(rig, client):
    dropped, other = rig(DENSE), rig(DENSE)
    indexes = dropped.scheduler.index(), client.index(dropped.name), other.scheduler.index()
    client.drop_index(dropped.name)
    assert [(i.generation, i.current_generation()) for i in indexes] == [(1, 2), (1, 2), (1, 1)]
    assert dropped.scheduler.index().generation == 2


@both_ways
def test_a_drop_by_another_client_comes_with_the_next_answer(rig, drop_elsewhere, local):
    dense = rig(DENSE, local=local)
    index = dense.scheduler.index()
    for generation in 2, 3:
        drop_elsewhere(dense)
        dense.run(Step())
        assert index.current_generation() == generation


def test_an_async_scheduler_hears_of_a_drop(rig, client, drop_elsewhere):
    async def main():
        async with await client.async_scheduler(dense.name) as scheduler:
            index = await scheduler.index()
            drop_elsewhere(dense)
            await scheduler.run(Step())
            return index.generation, index.current_generation()

    dense = rig(DENSE)
    assert asyncio.run(main()) == (1, 2)


class TestRanksOfDifferentGenerations:
    @pytest.fixture(autouse=True)
    def _ranks(self, rig, client):
        self.rigs = rig(DENSE), rig(DENSE), rig(DENSE)
        for each in self.rigs[1], self.rigs[2], self.rigs[2]:
            client.drop_index(each.name)
        self.ranks = Ranks([each.scheduler for each in self.rigs])
        self.index = self.ranks.index()

    def publish(self, generation):
        step = new_request("a", 16, [1], publish=[ENTRY], index_generation=generation)
        pending = self.ranks.submit(step)
        for each in self.rigs:
            each.worker.next_frame(TIMEOUT).done()
        pending.result(TIMEOUT)

    def hit(self, generation):
        step = Step(admit={"b": 16}, blocks={"b": [[1]]}, index_generation=generation)
        self.ranks.run(step, TIMEOUT)

    def test_a_current_step_publishes_and_hits_on_all(self):
        self.publish(self.index.generation)
        self.hit(self.index.generation)
        assert self.ranks.index() == [ENTRY]
        assert self.index.current_generation() == self.index.generation

    @pytest.mark.parametrize("rank", range(3))
    @pytest.mark.parametrize("is_heard", [True, False], ids=["heard", "unheard"])
    def test_a_drop_on_any_rank_voids_a_hit(self, drop_elsewhere, rank, is_heard):
        self.publish(self.index.generation)
        drop_elsewhere(self.rigs[rank])
        if is_heard:
            self.ranks.run(Step())
        with pytest.raises(EpochEnded) as ended:
            self.hit(self.index.generation)
        assert not any(ended.value.safe_tokens.values())
        fresh = self.ranks.index()
        assert fresh == []
        assert fresh.generation == self.index.current_generation() > self.index.generation

    def test_a_step_that_is_known_to_be_old_publishes_on_no_rank(self, client):
        client.drop_index(self.rigs[1].name)
        self.publish(self.index.generation)
        assert [each.scheduler.index() for each in self.rigs] == [[], [], []]

    def test_a_generation_that_the_ranks_never_had_is_refused(self):
        with pytest.raises(InvalidArgument, match="index_generation: 9 is not from these ranks"):
            self.hit(9)
