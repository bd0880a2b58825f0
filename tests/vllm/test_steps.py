"""vLLM's asynchronous scheduler drives a server, and its own BlockTables say what is right."""

import subprocess
import sys

import pytest
import torch
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.utils import allocate_kv_cache

from kvkeeper.client import Client
from kvkeeper.integrations.vllm import cache_config_from, step_from
from tests.vllm import interpreter  # noqa: F401
from tests.vllm.simulation import MAX_LEN, Simulation


class Reference:
    """Feeds vLLM's BlockTables as its model runner does."""

    def __init__(self, simulation):
        config, groups = simulation.config, simulation.kv_cache_config.kv_cache_groups
        self.computed = simulation.computed
        self.free_rows = list(range(config.scheduler_config.max_num_seqs))
        self.rows = {}
        self.tables = BlockTables(
            [group.block_size for group in groups],
            len(self.free_rows),
            config.scheduler_config.max_num_batched_tokens,
            [group.block_table_width(config, MAX_LEN) for group in groups],
            torch.device("cpu"),
            sliding_window_reach=[group.sliding_window_reach for group in groups],
        )

    def update(self, output):
        for id_ in (output.finished_req_ids | output.preempted_req_ids) & self.rows.keys():
            self.free_rows.append(self.rows.pop(id_))
        for new in output.scheduled_new_reqs:
            self.rows[new.req_id] = self.free_rows.pop()
            self.tables.append_block_ids(self.rows[new.req_id], new.block_ids, overwrite=True)
        running = output.scheduled_cached_reqs
        for id_, blocks in zip(running.req_ids, running.new_block_ids, strict=True):
            if blocks is not None:
                self.tables.append_block_ids(self.rows[id_], blocks, overwrite=False)
        self.tables.apply_staged_writes()

    def batch(self, tokens):
        """The positions, tables, row lengths and slots for these requests in this order."""
        rows = torch.tensor([self.rows[id_] for id_ in tokens])
        computed = torch.zeros(self.tables.max_num_reqs, dtype=torch.int32)
        computed[rows] = torch.tensor([self.computed[id_] for id_ in tokens], dtype=torch.int32)
        positions = torch.cat([self.computed[id_] + torch.arange(n) for id_, n in tokens.items()])
        starts = torch.tensor([0, *tokens.values()]).cumsum(0).int()
        return (
            positions,
            self.tables.gather_block_tables(rows, len(rows), num_computed_tokens=computed),
            self.tables.num_blocks.np[:, rows.tolist()],
            self.tables.compute_slot_mappings(rows, starts, positions, len(positions)),
        )


def compare(frame, reference, tokens, is_external):
    positions, tables, lengths, slots = reference.batch(tokens)
    assert frame.positions.tolist() == positions.tolist()
    for index, ours in enumerate(frame.groups):
        rows = [row[:n] for row, n in zip(tables[index].tolist(), lengths[index], strict=True)]
        if ours.group.HasField("attention"):
            assert ours.slot_mapping.tolist() == slots[index].tolist()
        if ours.group.HasField("attention") or is_external:
            width = ours.block_table.shape[1]
            assert ours.block_table.tolist() == [row + [0] * (width - len(row)) for row in rows]
        else:
            indices = ((frame.seq_lens - 1) // ours.group.block_size).tolist()
            count = 1 + frame.config.max_drafts
            expected = [row[at : at + count] for row, at in zip(rows, indices, strict=True)]
            assert ours.state_indices.tolist() == expected


@pytest.mark.parametrize(
    ("kinds", "is_external", "options", "must_see"),
    [
        pytest.param(["full", "window"], False, {}, (), id="windows"),
        pytest.param(["full"], False, {"drafts": 3, "num_blocks": 40}, ["drafts"], id="drafts"),
        pytest.param(
            ["full", "mamba"], True, {"prefix_match_unit": 4}, ["zeroed", "copies"], id="external"
        ),
        pytest.param(["full", "mamba"], False, {"drafts": 2}, ["drafts", "unpadded"], id="aligned"),
    ],
)
def test_frames_equal_vllms_own_tables(
    request, keeper, dense, hybrid, kinds, is_external, options, must_see
):
    simulation = Simulation(hybrid if "mamba" in kinds else dense, kinds, **options)
    simulation.start(AsyncScheduler)
    reference, name = Reference(simulation), request.node.callspec.id
    config = cache_config_from(
        simulation.kv_cache_config, simulation.config, external_states=is_external
    )
    with Client(keeper.address) as client:
        client.create_cache(name, config)
        with client.scheduler(name) as scheduler, client.worker(name) as worker:
            for _ in range(600):
                output = simulation.schedule()
                reference.update(output)
                step = step_from(output)
                pending = scheduler.submit(step)
                if not output.num_scheduled_tokens:
                    simulation.sample(output)
                    pending.result()
                    continue
                frame = worker.next_frame(timeout=30)
                listed = list(step.tokens.items())
                tokens = dict(listed[index] for index in frame.order_host.tolist())
                compare(frame, reference, tokens, is_external)
                simulation.seen["unpadded"] += step.tokens != output.num_scheduled_tokens
                accepted = simulation.sample(output)
                frame.done([accepted[id_] for id_ in tokens])
                pending.result()
                assert set(scheduler.live) == set(reference.rows)
    assert {"hits", "preemptions", *must_see} <= (+simulation.seen).keys()


@pytest.mark.parametrize("layout", [layout.name for layout in KVCacheLayout])
def test_a_cache_has_vllms_views_in_every_layout(keeper, dense, layout):
    simulation = Simulation(dense, ["full", "window", "full", "window"], layout=layout)
    plan = simulation.kv_cache_config
    with Client(keeper.address) as client:
        client.create_cache(layout, cache_config_from(plan, simulation.config))
        with client.worker(layout) as worker:
            worker.arena.view(torch.float32).uniform_()
            arena = worker.arena.view(torch.int8)
            theirs = allocate_kv_cache(
                plan, arena.device, KVCacheLayout[layout], None, lambda _: arena
            )
            assert worker.kv.keys() == theirs.keys()
            assert all(torch.equal(worker.kv[layer], theirs[layer]) for layer in theirs)


def test_the_converter_imports_neither_vllm_nor_torch():
    code = "import sys, kvkeeper.integrations.vllm; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"vllm", "torch", "numba"} & set(modules)
