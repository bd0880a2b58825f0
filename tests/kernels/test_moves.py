"""Both movers against plain numpy, byte for byte."""

import mmap
import random
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
import torch

from benchmarks.gpu.inline import mover
from kvkeeper.config.segments import Segment
from kvkeeper.kernels.cpu.moves import CpuMover
from kvkeeper.kernels.moves import MOVE, MoveTable, bytes_moved
from kvkeeper.kernels.triton.moves import MoveShape
from kvkeeper.v1.errors import FailedPrecondition, InvalidArgument, ResourceExhausted
from tests.support.shuffled import shuffled_programs

ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
BLOCKS = 12


def on_numba(arena, sets, moves):
    with closing(CpuMover(arena, sets)) as on_cpu:
        return on_cpu.run(moves)


def interpreted(arena, sets, moves):
    """Tiles and rounds are tiny, so that small states take several of each."""
    tiny = mock.patch("kvkeeper.kernels.triton.moves.INTERPRETER_SHAPE", MoveShape(512, 16))
    with tiny, shuffled_programs(len(arena)):
        return mover(torch.from_numpy(arena), sets).move(moves)


def on_gpu(arena, sets, moves):
    tensor = torch.from_numpy(arena).cuda()
    launcher = mover(tensor, sets)
    moved = launcher.move(moves)
    launcher.wait()
    torch.from_numpy(arena).copy_(tensor)
    return moved


@pytest.fixture(params=[on_numba, interpreted, pytest.param(on_gpu, marks=ON_GPU)])
def run(request):
    return lambda arena, sets, moves: request.param(arena, sets, np.array(moves, MOVE))


def cells(arena, segment, block):
    shape = (segment.rows, segment.lanes, segment.cell_bytes)
    strides = (segment.row_stride, segment.lane_stride, 1)
    return np.ndarray(
        shape, np.uint8, arena, segment.offset + block * segment.block_stride, strides
    )


def reference(before, sets, moves):
    """The arena after the moves, and the bytes written."""
    after, written = before.copy(), 0
    for set_, source, temporal_source, target, shift in moves:
        for segment in sets[set_]:
            block, skipped = (source, shift) if segment.is_window else (temporal_source, 0)
            if source < 0:
                data = np.zeros_like(cells(before, segment, target))
            elif (block, skipped) == (target, 0):
                continue
            else:
                data = cells(before, segment, block)[skipped:]
            cells(after, segment, target)[: len(data)] = data
            written += data.size
    return after, written


def random_segment(rng, offset, scale):
    """A segment in one of the layouts that caches have, perhaps padded, and its blocks' end."""
    item = rng.choice([1, 2, 4, 8, 16, 16])
    offset += -offset % item
    count, rows, pad = rng.randint(1, 24 * scale), rng.randint(1, 6), rng.choice([0, 0, item])
    run = count * item
    segment = rng.choice(
        [
            Segment(offset, 0, run),
            Segment(offset, 0, run, 2, run + pad),
            Segment(offset, 0, run, 1, 0, rows, run + pad, True),
            Segment(offset, 0, item, count, rows * item + pad, rows, item, True),
            Segment(offset, 0, item, count, item + pad, rows, count * (item + pad), True),
        ]
    )
    size = segment.cell_bytes + (segment.lanes - 1) * segment.lane_stride
    size += (segment.rows - 1) * segment.row_stride
    stride = size + rng.choice([0, item, -size % 16])
    return segment._replace(block_stride=stride), offset + BLOCKS * stride


def random_case(seed, scale=1):
    rng = random.Random(seed)
    sets, end = [[], [], []], 0
    for number in (0, 2, rng.choice([0, 2])):
        segment, end = random_segment(rng, end, scale)
        sets[number].append(segment)
    blocks = rng.sample(range(BLOCKS), BLOCKS)
    read_only, moves = blocks[:3], []
    for target in blocks[3 : rng.randint(5, 9)]:
        source = rng.choice([-1, target, target, *read_only])
        temporal_source = rng.choice([target, *read_only])
        moves.append((rng.randrange(3), source, temporal_source, target, rng.choice([0, 1, 2, 7])))
    return np.random.default_rng(seed).integers(1, 256, end + 5, np.uint8), sets, moves


def assert_matches_reference(run, arena, sets, moves):
    expected, written = reference(arena, sets, moves)
    assert run(arena, sets, np.array(moves, MOVE)) == written
    np.testing.assert_array_equal(arena, expected, f"{sets} {moves}")


@pytest.mark.parametrize(
    ("way", "cases", "scale"),
    [
        (on_numba, 500, 1),
        (interpreted, 60, 2),
        pytest.param(on_gpu, 300, 1, marks=ON_GPU),
        pytest.param(on_gpu, 100, 500, marks=ON_GPU),
    ],
)
def test_random_moves_change_the_right_bytes_and_no_others(way, cases, scale):
    for seed in range(cases):
        assert_matches_reference(way, *random_case(seed, scale))


def test_threads_and_streaming_stores_give_the_same_bytes(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(3))
    monkeypatch.setattr("kvkeeper.kernels.cpu.moves._TILE_BYTES", 60_000)
    monkeypatch.setattr("kvkeeper.kernels.cpu.moves._BYTES_PER_THREAD", 1)
    monkeypatch.setattr("kvkeeper.kernels.cpu.moves._STREAM_FROM_BYTES", 1)
    for seed in range(60):
        assert_matches_reference(on_numba, *random_case(seed, scale=400))


def test_a_mover_starts_its_threads_before_any_move(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(3))
    monkeypatch.setattr("kvkeeper.kernels.cpu.moves._BYTES_PER_THREAD", 1)
    arena, sets = np.arange(64, dtype=np.uint8), [[Segment(0, 16, 16)]]
    with closing(CpuMover(arena, sets)) as started:
        monkeypatch.setattr("threading.Thread.start", mock.Mock(side_effect=RuntimeError("none")))
        assert started.run(np.array([(0, 0, 0, target, 0) for target in (1, 2, 3)], MOVE)) == 48
        with pytest.raises(ResourceExhausted, match="cannot start the threads"):
            CpuMover(arena, sets)
    assert arena.tolist() == 4 * list(range(16))


def test_more_moves_than_one_launch_takes_are_all_made(run, monkeypatch):
    monkeypatch.setattr("kvkeeper.kernels.triton.moves.MOST_MOVES", 2)
    moves = [(0, 0, 0, target, 0) for target in range(1, 6)]
    assert_matches_reference(run, np.arange(128, dtype="u1"), [[Segment(0, 16, 16)]], moves)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_window_shifts_within_its_block_like_memmove(run, transposed):
    channels = 40
    rows = np.frombuffer(b"abcde", np.uint8)[:, None].repeat(channels, 1).astype(np.uint16)
    if transposed:
        state, segment = rows.T.copy(), Segment(0, 0, 2, channels, 10, 5, 2, True)
    else:
        state, segment = rows, Segment(0, 0, 2 * channels, 1, 0, 5, 2 * channels, True)
    segment = segment._replace(block_stride=state.nbytes)

    run(state.reshape(-1).view(np.uint8), [[segment]], [(0, 0, 0, 0, 2)])

    by_channel = state if transposed else state.T
    assert {bytes(channel.astype(np.uint8)) for channel in by_channel} == {b"cdede"}


@pytest.mark.parametrize("lane_stride", [0, 1 << 31])
def test_offsets_past_32_bits_reach_the_right_block(run, lane_stride):
    stride, far, offset = 276_480, 7768, 2_147_696_640
    lanes = 2 if lane_stride else 1
    size = lane_stride + (far + 2) * stride
    arena = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)  # untouched, so sparse
    sets = [[Segment(0, stride, 64, lanes, lane_stride)]]
    arena[lane_stride + stride :][:64] = 7
    arena[lane_stride + offset + stride :][:64] = 9

    run(arena, sets, [(0, 1, 1, far, 0), (0, far + 1, far + 1, 2, 0)])

    assert arena[lane_stride + offset :][:65].tolist() == [7] * 64 + [0]
    assert arena[lane_stride + 2 * stride :][:65].tolist() == [9] * 64 + [0]


def test_a_cache_without_segments_moves_nothing(run):
    assert run(np.empty(0, np.uint8), [[]], [(0, 1, 1, 2, 0), (0, -1, -1, 3, 0)]) == 0


@pytest.mark.parametrize(
    "bad",
    [
        (1, 0, 0, 1, 0),
        (-1, 0, 0, 1, 0),
        (0, 4, 0, 1, 0),
        (0, 0, 4, 1, 0),
        (0, 0, -1, 1, 0),
        (0, 0, 0, 4, 0),
        (0, -1, -1, -1, 0),
        (0, 0, 0, 1, -1),
    ],
)
def test_a_move_outside_the_arena_is_refused_before_any_byte_changes(run, bad):
    arena = np.arange(64, dtype=np.uint8)
    with pytest.raises(InvalidArgument, match="outside the cache"):
        run(arena, [[Segment(0, 16, 16)]], [(0, 2, 2, 3, 0), bad])
    assert arena.tolist() == list(range(64))


@pytest.mark.parametrize(
    "moves", [np.zeros((1, 5), np.int64), np.zeros((1, 4), MOVE), np.zeros((2, 10), MOVE)[:, ::2]]
)
def test_moves_of_another_type_or_shape_are_refused(moves):
    with pytest.raises(InvalidArgument, match="int32"):
        bytes_moved(MoveTable([[Segment(0, 16, 16)]], 64, 64), moves)


def test_a_closed_mover_refuses_to_run():
    closed = CpuMover(np.zeros(64, np.uint8), [[Segment(0, 16, 16)]])
    closed.close()
    with pytest.raises(FailedPrecondition, match="closed"):
        closed.run(np.array([(0, 1, 1, 2, 0)], MOVE))
