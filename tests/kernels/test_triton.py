"""The Triton launcher against the CPU's, and what the compiler makes of its kernels."""

import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import triton.language as tl

from kvkeeper.config.segments import Segment
from kvkeeper.kernels.fill_ops import (
    BLOCK_INDICES,
    PAGES,
    RAMP32,
    RAMP64,
    TOKEN_SLOTS,
    new_fill_ops,
)
from kvkeeper.kernels.launcher import CpuLauncher
from kvkeeper.kernels.moves import MOVE
from kvkeeper.kernels.tables import new_pool, new_tables
from kvkeeper.kernels.triton import launches
from kvkeeper.kernels.triton.frame import GPU_SHAPE, INTERPRETER_SHAPE, FrameShape
from kvkeeper.kernels.triton.jit import Kernel
from kvkeeper.kernels.triton.launcher import TritonLauncher
from kvkeeper.v1.config_pb2 import CacheConfig
from tests.kernels.test_moves import ON_GPU
from tests.support.shuffled import shuffled_programs

ROWS, MODEL_LEN, BLOCKS = 3, 768, 64
HOST_BYTES, FRAME_BYTES = 128, 1 << 17
SETS = [[Segment(0, 32, 32)]]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_GPU)])
def device(request):
    with shuffled_programs():
        yield request.param


class BothLaunchers:
    """Both launchers over the same tables and fill ops, each with its own frames."""

    def __init__(self, device, world=1, rank=0, interleave=1, block_sizes=((16, 16), (48, 8))):
        groups = [
            {"block_size": size, "attention": {"kernel_block_size": kernel}}
            for size, kernel in block_sizes
        ]
        parallel = {"decode_ranks": world, "prefill_ranks": 1}
        config = CacheConfig(
            num_blocks=BLOCKS,
            max_requests=ROWS,
            max_model_len=MODEL_LEN,
            groups=groups,
            context_parallel=parallel | {"rank": rank, "interleave": interleave},
        )
        self.tables = new_tables(config, new_pool(config))
        self.fill_ops = new_fill_ops(256)
        self.lengths = np.zeros((ROWS, len(groups)), int)
        self.expected = [np.full(FRAME_BYTES, 0xEE, np.uint8) for _ in range(2)]
        self.frames = [torch.tensor(frame, device=device) for frame in self.expected]
        self.arena = torch.arange(128, dtype=torch.uint8).to(device)
        self.cpu = CpuLauncher(self.tables, self.fill_ops, self.expected, np.zeros(128, "u1"), SETS)
        hosts = [frame[:HOST_BYTES] for frame in self.expected]
        self.triton = TritonLauncher(
            self.tables, self.fill_ops, self.frames, self.arena, SETS, hosts
        )
        self.used_words = HOST_BYTES // 4

    def add(self, op, count, room=None, **fields):
        """Adds a fill op with a target of its own. Fields not named keep what they had."""
        wide = op in (RAMP64, TOKEN_SLOTS)
        target = self.used_words // 2 if wide else self.used_words
        self.used_words += 2 * (room or count)
        fill_op = self.fill_ops.items[self.fill_ops.used[0]]
        self.fill_ops.used[0] += 1
        for name, value in {"op": op, "target": target, "count": count, **fields}.items():
            fill_op[name] = value
        return target

    def append(self, row, group, kept, blocks):
        """Returns the fields of a fill op that reads this row."""
        record = self.tables.groups[group]
        start = record["table_start"] + row * record["width"] + kept
        self.tables.block_ids[start : start + len(blocks)] = blocks
        self.lengths[row, group] = kept + len(blocks)
        return {"row": row, "group": group}

    def launch(self, buffer_index):
        self.cpu.build_frame(buffer_index)
        encoded = self.triton.build_frame(buffer_index)
        # The launches may run long after the fill ops have gone to another step.
        self.fill_ops.items.view(np.int32)[:] = 1 << 30
        self.fill_ops.used[0], self.used_words = 0, HOST_BYTES // 4
        self.triton.launch(encoded, buffer_index)

    def checked_frame(self, buffer_index):
        self.triton.wait()
        frame = self.frames[buffer_index].cpu().numpy()
        np.testing.assert_array_equal(
            frame.view(np.int32), self.expected[buffer_index].view(np.int32)
        )
        return frame


def add_random_step(both, rng):
    for op in (RAMP32, RAMP64):
        both.add(op, rng.randint(1, 300), start=rng.randint(-1, 99), step=rng.randint(0, 2))
    for row, group in np.ndindex(both.lengths.shape):
        record = both.tables.groups[group]
        split, tokens_per_block = record["split"], record["block_size"] * both.tables.cp_world
        kept = both.lengths[row, group] if rng.random() < 0.8 else 0
        start = record["table_start"] + row * record["width"]
        unused = sorted(set(range(1, BLOCKS)) - set(both.tables.block_ids[start : start + kept]))
        count = min(rng.choice([0, 1, 5]) if kept else 2, record["width"] - kept)
        cell = both.append(row, group, kept, rng.sample(unused, count))
        pages, tokens = (kept + count) * split, (kept + count) * tokens_per_block
        first = rng.randrange(tokens)
        both.add(TOKEN_SLOTS, min(rng.choice([1, 300]), tokens - first), start=first, **cell)
        low, first = rng.randrange(pages), rng.randrange(pages)
        both.add(PAGES, pages - first + rng.randrange(9), start=first, low=low, high=pages, **cell)
        both.add(BLOCK_INDICES, pages - low, BLOCKS * split, start=low, **cell)


@pytest.mark.parametrize(
    ("world", "rank", "interleave", "shape"),
    [
        (1, 0, 1, INTERPRETER_SHAPE),
        (1, 0, 1, GPU_SHAPE),
        (4, 1, 1, FrameShape(16, 16)),
        (3, 2, 4, FrameShape(16, 16)),
    ],
)
def test_frames_equal_the_cpus_step_after_step(device, monkeypatch, world, rank, interleave, shape):
    monkeypatch.setattr("kvkeeper.kernels.triton.frame.INTERPRETER_SHAPE", shape)
    both, rng = BothLaunchers(device, world, rank, interleave), random.Random(world)
    for _ in range(3 if device == "cpu" else 200):
        for buffer_index in range(2):  # Two launches in flight.
            both.expected[buffer_index][:HOST_BYTES] = rng.randrange(256)
            add_random_step(both, rng)
            both.launch(buffer_index)
        for buffer_index in range(2):
            both.checked_frame(buffer_index)


def test_work_that_one_launch_cannot_take_is_cut_into_several(device, monkeypatch):
    monkeypatch.setattr("kvkeeper.kernels.triton.frame.INTERPRETER_SHAPE", FrameShape(4, 128))
    monkeypatch.setattr(launches, "MOST_WORK_BYTES", 1100)
    both, rng = BothLaunchers(device), random.Random(0)
    for _ in range(3):
        add_random_step(both, rng)
        assert len(list(launches.decode(both.triton.build_frame(0)))) > 2
        both.launch(0)
        both.checked_frame(0)


def test_kernel_blocks_and_slots_past_32_bits_are_exact(device):
    both = BothLaunchers(device, block_sizes=[(256, 128)])
    cell = both.append(0, 0, 0, [3, 1 << 25])
    table = both.add(PAGES, 3, start=0, low=0, high=2, **cell)
    near, far = (both.add(TOKEN_SLOTS, 1, start=position, **cell) for position in (130, 257))
    both.launch(0)

    frame = both.checked_frame(0)
    assert frame.view(np.int32)[table : table + 3].tolist() == [6, 7, 0]
    assert frame.view(np.int64)[[near, far]].tolist() == [898, (1 << 33) + 1]


def test_a_cache_without_groups_still_gets_its_ramps(device):
    both = BothLaunchers(device, block_sizes=[])
    positions = both.add(RAMP64, 3, start=5, step=1)
    both.launch(0)
    assert both.checked_frame(0).view(np.int64)[positions:][:3].tolist() == [5, 6, 7]


def test_a_call_is_one_launch_and_none_without_work(device, monkeypatch):
    both, launched = BothLaunchers(device), []
    run = both.triton._executor.run

    def record(encoded, *rest):
        kinds = (kind for kind, *_ in launches.decode(encoded))
        launched.extend(kind for kind in kinds if kind != launches.HOST_ARRAYS)
        run(encoded, *rest)

    monkeypatch.setattr(both.triton._executor, "run", record)
    both.launch(0)
    assert both.triton.move(np.array([(0, 1, 1, 1, 0)], MOVE)) == 0
    assert launched == []

    add_random_step(both, random.Random(0))
    both.launch(0)
    assert both.triton.move(np.array([(0, 1, 1, 2, 0), (0, -1, -1, 3, 0)], MOVE)) == 64
    assert launched == [launches.FRAME, launches.MOVE]
    both.triton.wait()
    assert both.arena.tolist() == [*range(64), *range(32, 64), *[0] * 32]


def test_caches_on_different_threads_do_not_disturb_each_other(device):
    def serve(seed):
        both, rng = BothLaunchers(device), random.Random(seed)
        for _ in range(4):
            add_random_step(both, rng)
            both.launch(0)
            both.checked_frame(0)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(serve, range(3)))


def test_a_closed_launcher_holds_no_memory(device):
    both = BothLaunchers(device)
    storages = [weakref.ref(t.untyped_storage()) for t in (both.arena, *both.frames)]
    both.triton.close()
    both.triton.close()
    del both.arena, both.frames
    assert all(storage() is None for storage in storages)


@Kernel
def _take_turns(order, turn):
    tl.store(order + tl.atomic_add(turn, 1), tl.program_id(0))


def test_shuffling_runs_every_program_once_and_out_of_order():
    order = torch.zeros(16, dtype=torch.int32)
    with shuffled_programs():
        _take_turns.interpret((16,), order, torch.zeros(1, dtype=torch.int32))
    assert order.tolist() != sorted(order.tolist()) == list(range(16))
