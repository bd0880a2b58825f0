"""A CUDA graph, captured on a dummy frame and replayed on real ones."""

import pytest
import torch

from benchmarks.decoding import BLOCK_SIZE, cache_config
from benchmarks.gpu.report import IS_REHEARSAL, sized
from kvkeeper.client.worker.worker import LAUNCHERS
from tests.gpu.support import ON_GPU, Decodes

pytestmark = ON_GPU

REQUESTS, STEPS = 8, sized(200, 20)


def captured(function):
    function()
    if IS_REHEARSAL:
        return function
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_graph_reads_each_steps_frame(rig, launcher, parts):
    config = cache_config(REQUESTS, 64, 1, graph_sizes=[REQUESTS], micro_batching={"parts": parts})
    cache = rig(config, cuda_graphs=True, launcher=launcher)
    worker = cache.worker
    decodes = Decodes(worker.config, STEPS, worker.device)
    # As in a graph, only the addresses that the dummy had are ever read.
    inputs = [
        (part.positions, part.seq_lens, part["0.0"].slot_mapping, part["0.0"].block_table)
        for part in worker.dummy_frame(REQUESTS, REQUESTS).parts
    ]
    assert len(inputs) == parts
    output = torch.zeros(4, REQUESTS, dtype=torch.int64, device=worker.device)

    def forward():
        positions, lengths, slots, table = map(torch.cat, zip(*inputs, strict=True))
        blocks = table.gather(1, positions[:, None] // BLOCK_SIZE)[:, 0]
        output.copy_(torch.stack([positions, lengths.long(), slots, blocks.long()]))

    replay, outputs = captured(forward), []
    for _ in decodes.frames(cache):
        replay()
        outputs.append(output.clone())

    expected = decodes.positions, decodes.positions + 1, decodes.slots, decodes.blocks
    assert torch.equal(torch.stack(outputs), torch.stack(expected, 1))
