"""Decode steps whose every slot is known beforehand, for tests that never read back."""

from collections import deque
from itertools import islice

import pytest
import torch

from benchmarks.decoding import BLOCK_SIZE, decode_steps
from benchmarks.gpu.report import IS_REHEARSAL

ON_GPU = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (IS_REHEARSAL or torch.cuda.is_available()), reason="no GPU"),
]


class Decodes:
    """`positions`, `blocks` and `slots` are [steps, requests], for the first group."""

    def __init__(self, config, count, device, seed=0):
        self.admission, *self.steps = islice(decode_steps(config, seed), 1 + count)
        last = {id_: rows[0][-1] for id_, rows in self.admission.blocks.items()}
        blocks = []
        for step in self.steps:
            last |= {id_: rows[0][-1] for id_, rows in step.blocks.items()}
            blocks.append(list(last.values()))
        self.blocks = torch.tensor(blocks, device=device)
        firsts = torch.tensor(list(self.admission.admit.values()), device=device)
        self.positions = firsts + torch.arange(count, device=device)[:, None]
        self.slots = self.blocks * BLOCK_SIZE + self.positions % BLOCK_SIZE

    def frames(self, rig):
        """Yields each frame as soon as it is signalled. The next step has been sent by then."""
        rig.scheduler.run(self.admission)
        sent = deque(map(rig.scheduler.submit, self.steps[:2]))
        for number in range(len(self.steps)):
            frame = rig.worker.next_frame(timeout=60)
            yield frame
            sent.extend(map(rig.scheduler.submit, self.steps[number + 2 : number + 3]))
            if number:
                sent.popleft().result()
            frame.done()
        sent.popleft().result()
