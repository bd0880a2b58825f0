"""Engine after engine dies at a random moment, and no prefix hit is ever wrong.

vLLM's scheduler and our link to the server are real. The model keeps a checksum of each prefix.
"""

import urllib.request
import zlib
from array import array

import pytest
import torch
from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id

from kvkeeper.client import Client, IndexEntry, Step
from kvkeeper.demo.server_process import ServerProcess
from kvkeeper.integrations.vllm import cache_config_from
from kvkeeper.integrations.vllm.link import Link
from kvkeeper.integrations.vllm.memory import abandoned_cache
from kvkeeper.integrations.vllm.scheduler import AsyncScheduler
from kvkeeper.v1.errors import FailedPrecondition, InvalidArgument
from tests.vllm.simulation import BLOCK, Simulation

GARBAGE = -1


class Killed(Exception):
    pass


def checksum(tokens):
    return zlib.crc32(array("i", tokens)) % (1 << 24)  # It is exact in a float32.


class Engine:
    def __init__(self, client, cache, simulation):
        abandoned_cache(client, cache)
        self.simulation, self.link = simulation, Link(client, cache, "")
        # In this layout both groups overlay one page for each block.
        blocks = simulation.kv_cache_config.num_blocks
        self.pages = self.link.arena.view(torch.float32).view(blocks, BLOCK, -1).numpy()
        self.earlier = set()
        """The requests that have been through this engine."""
        simulation.start(AsyncScheduler)

    def may_die(self):
        if self.simulation.random.random() < 0.01:
            raise Killed

    def step(self):
        output = self.simulation.schedule()
        self.link.submit(output, output.num_scheduled_tokens)
        self.may_die()
        if output.num_scheduled_tokens:
            frame = self.link.frame()
            self.pages[output.new_block_ids_to_zero or []] = 0
            for source, target in output.kv_cache_block_copies or ():
                self.pages[target] = self.pages[source]
            for index, (id_, count) in enumerate(output.num_scheduled_tokens.items()):
                for group in frame.groups:
                    forward = self.attend if group.group.HasField("attention") else self.recur
                    tokens, first = self.simulation.tokens[id_], self.simulation.computed[id_]
                    forward(group.block_table[index].numpy(), tokens, first, first + count)
                if not self.earlier and self.simulation.computed[id_]:
                    self.simulation.seen["warm starts"] += 1
                self.earlier.add(id_)
            self.link.finish()
        self.simulation.sample(output)

    def attend(self, row, tokens, first, end):
        for at in range(first):
            assert self.pages[row[at // BLOCK], at % BLOCK, 0] == checksum(tokens[: at + 1])
        for at in range(first, end):
            self.pages[row[at // BLOCK], at % BLOCK] = checksum(tokens[: at + 1])
        self.may_die()

    def recur(self, row, tokens, first, end):
        if first:
            assert (self.pages[row[(first - 1) // BLOCK], 0] == checksum(tokens[:first])).all()
        self.pages[row[(end - 1) // BLOCK]] = GARBAGE
        self.may_die()
        self.pages[row[(end - 1) // BLOCK]] = checksum(tokens[:end])


@pytest.fixture
def setting(request, keeper):
    name = request.node.name.replace("[", "-").strip("]")
    with Client(keeper.address) as client:

        def create(model, kinds, **flags):
            additional = {"kvkeeper": {"cache": name, "servers": [keeper.address]}}
            simulation = Simulation(model, kinds, additional_config=additional, **flags)
            plan, config = simulation.kv_cache_config, simulation.config
            client.create_cache(name, cache_config_from(plan, config, external_states=True))
            return client, name, simulation

        yield create


@pytest.mark.parametrize("kind", ["dense", "hybrid", "partial"])
def test_every_hit_after_a_death_holds_its_prefix(setting, dense, hybrid, kind):
    client, cache, simulation = {
        "dense": lambda: setting(dense, ["full"], num_blocks=30),
        "hybrid": lambda: setting(hybrid, ["full", "mamba"], num_blocks=40),
        "partial": lambda: setting(hybrid, ["full", "mamba"], num_blocks=40, prefix_match_unit=4),
    }[kind]()
    for _ in range(50):
        engine = Engine(client, cache, simulation)
        try:
            while True:
                engine.step()
        except Killed:
            pass
        finally:
            engine.link.close()
    assert simulation.seen["warm starts"] > 5
    assert simulation.seen["preemptions"] > 5


def test_the_server_zeroes_nothing_that_vllm_zeroes(setting, keeper, hybrid, monkeypatch):
    monkeypatch.setattr(Engine, "may_die", lambda _: None)
    client, cache, simulation = setting(hybrid, ["full", "mamba"], num_blocks=40)
    engine = Engine(client, cache, simulation)
    for _ in range(300):
        engine.step()
    engine.link.close()
    assert simulation.seen["zeroed"] > 40
    with urllib.request.urlopen(keeper.metrics_url) as page:
        assert f'moved_bytes_total{{cache="{cache}"}} 0.0' in page.read().decode()


def test_a_refused_step_raises_and_nothing_runs_after_it(setting, dense):
    client, cache, simulation = setting(dense, ["full"])
    link = Engine(client, cache, simulation).link
    while not (output := simulation.schedule()).scheduled_new_reqs:
        simulation.sample(output)
    output.scheduled_new_reqs[0].block_ids[0][0] = 1000
    with pytest.raises(InvalidArgument, match="1000"):
        link.submit(output, output.num_scheduled_tokens), link.frame()
    with pytest.raises(FailedPrecondition, match="the step before this one has failed"):
        link.submit(output, output.num_scheduled_tokens)
    link.close()


def test_only_what_every_rank_has_is_restored(keeper, dense):
    entries = [IndexEntry(0, block, BLOCK, bytes([block]) * 32) for block in (1, 2, 3)]
    with ServerProcess("--device", "cpu") as second:
        settings = {"cache": "shared", "servers": [keeper.address, second.address]}
        simulation = Simulation(
            dense, ["full"], tensor_parallel_size=2, additional_config={"kvkeeper": settings}
        )
        config = cache_config_from(simulation.kv_cache_config, simulation.config)
        for address, known in zip(settings["servers"], (entries[:2], entries[1:]), strict=True):
            with Client(address) as client:
                client.create_cache("shared", config)
                with client.scheduler("shared") as scheduler:
                    scheduler.run(Step(writes=[1, 2, 3], publish=known))
        simulation.start(AsyncScheduler)
    blocks = simulation.scheduler.kv_cache_manager.block_pool.blocks
    assert [block.block_id for block in blocks if block.block_hash] == [2]


def test_a_hash_that_was_evicted_since_the_last_output_is_not_published(setting, dense):
    _, _, simulation = setting(dense, ["full"])
    simulation.start(AsyncScheduler)
    pool = simulation.scheduler.kv_cache_manager.block_pool
    for block in pool.blocks[1:3]:
        pool._insert_block_hash(make_block_hash_with_group_id(bytes(32), 0), block, BLOCK)
    pool.evict_blocks({1})
    assert simulation.scheduler.schedule().kvkeeper.publish == [IndexEntry(0, 2, BLOCK, bytes(32))]
