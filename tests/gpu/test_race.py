"""A worker's kernels read right after the signal, and the host never waits for them before.

KVKEEPER_RACE_STEPS sets the number of steps.
"""

import os

import pytest
import torch

from benchmarks.decoding import BLOCK_SIZE, cache_config
from benchmarks.gpu.report import sized
from kvkeeper.client.worker.worker import LAUNCHERS
from kvkeeper.config.resolve import resolve
from tests.gpu.support import ON_GPU, Decodes
from tests.support.harness import attention, config, recurrent

pytestmark = ON_GPU

STEPS = sized(4000, 20)
ROUNDS = sized(-(-int(os.environ.get("KVKEEPER_RACE_STEPS", 4 * STEPS)) // STEPS), 4)
REQUESTS = 8


def hybrid():
    """Some steps move states and some do not. States are large, so that a move takes a while."""
    states = recurrent(block_size=BLOCK_SIZE)
    states.recurrent.states[1].shape[:] = [sized(1 << 18, 8)]
    like = cache_config(REQUESTS, 64, 2, state_groups=1)
    limits = {"num_blocks": like.num_blocks, "max_model_len": like.max_model_len}
    return resolve(config(attention(), states, max_requests=REQUESTS, **limits))


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_frames_and_states_are_whole_at_the_signal(rig, seed):
    cache = rig(hybrid(), cuda_graphs=seed % 2 == 1, launcher=LAUNCHERS[seed // 2 % 2])
    worker, (_, states) = cache.worker, cache.worker.states["mixer"]
    decodes = Decodes(worker.config, STEPS, worker.device, seed)
    slots, positions, lowest, highest = (torch.zeros_like(decodes.slots) for _ in range(4))
    tables = torch.zeros_like(decodes.slots)
    block_indices, after = decodes.positions[..., None] // BLOCK_SIZE, decodes.positions.float() + 1

    for i, frame in enumerate(decodes.frames(cache)):
        blocks = frame["mixer"].running_indices
        found = states[blocks]
        slots[i], positions[i] = frame["attn"].slot_mapping, frame.positions
        tables[i] = frame["attn"].block_table.gather(1, block_indices[i])[:, 0]
        lowest[i], highest[i] = found.aminmax(dim=1)
        states[blocks] = after[i, :, None]

    assert torch.equal(positions, decodes.positions)
    assert torch.equal(slots, decodes.slots)
    assert torch.equal(tables, decodes.blocks)
    # Each state holds its number of tokens, from the first step on.
    assert torch.equal(lowest[1:], decodes.positions[1:])
    assert torch.equal(highest[1:], decodes.positions[1:])
