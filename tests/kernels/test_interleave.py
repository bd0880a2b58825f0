"""A context-parallel interleave has to divide the block, and may be wider than a kernel block."""

import random

import pytest

from kvkeeper.client import Step
from kvkeeper.config.resolve import resolve
from kvkeeper.v1.errors import InvalidArgument
from tests.kernels.test_properties import Trial
from tests.support.harness import Rig, attention, config, new_request

pytest_plugins = ["tests.replay.fixtures"]

BACKENDS = "flash_attn", "flashinfer", "flex"


def sharded(block_size, kernel_block_size, interleave, ranks, rank, windows=(0,)):
    spec = {"kernel_block_size": kernel_block_size}
    groups = [
        attention([f"{backend}{window}"], block_size, backend, window=window, **spec)
        for backend in BACKENDS
        for window in windows
    ]
    parallel = {"decode_ranks": ranks, "rank": rank, "interleave": interleave}
    sizes = {"max_requests": 4, "max_batch_tokens": 40, "max_model_len": 80}
    return config(*groups, num_blocks=300, context_parallel=parallel, **sizes)


def test_an_interleave_that_does_not_divide_the_block_is_refused():
    with pytest.raises(InvalidArgument, match=r"interleave is 8, .* block_size = 12 of groups\[0"):
        resolve(sharded(12, 4, 8, ranks=2, rank=0))


def test_one_turn_of_a_rank_fills_two_kernel_blocks(rig):
    second = rig(sharded(8, 2, 4, ranks=2, rank=1))
    with second.step(new_request("a", 15, [5], [6], [7])) as frame:
        slots = frame["flash_attn0"].slot_mapping.tolist()
        assert slots == [-1, -1, -1, -1, 40, 41, 42, 43, -1, -1, -1, -1, 44, 45, 46]
        assert frame["flash_attn0"].seqused_k.tolist() == [7]
    with second.step(Step({"a": 8}, blocks={"a": [[1], [2], [3]]})) as frame:
        paged = frame["flashinfer0"]
        assert paged.slot_mapping.tolist() == [55, -1, -1, -1, -1, 16, 17, 18]
        assert paged.indices.tolist() == [24, 25, 26, 27, 8, 9]
        assert paged.last_page_len.tolist() == [1]


def assert_frames_equal_the_reference(client, shape, frames):
    with Rig(client, sharded(*shape, windows=(0, 9))) as rig:
        trial = Trial(rig, random.Random(str(shape)))
        while trial.frames < frames:
            trial.burst()


@pytest.mark.parametrize("shape", [(8, 2, 4, 2, 0), (8, 2, 8, 3, 2), (12, 4, 6, 2, 1)], ids=str)
def test_every_back_end_equals_the_reference(client, shape):
    assert_frames_equal_the_reference(client, shape, frames=20)


def test_the_triton_kernel_equals_the_reference(triton_client):
    assert_frames_equal_the_reference(triton_client, (12, 4, 6, 2, 1), frames=6)
