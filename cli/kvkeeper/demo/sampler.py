"""From a step's work to token ids, and from logits to greedy samples and accepted counts."""

import json
from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from kvkeeper.client.batcher import LAST_SAMPLE, Work
from kvkeeper.client.worker.frame import Frame
from kvkeeper.demo.tiny import guess
from kvkeeper.v1.errors import Aborted


class Sampler:
    """Make a new one each time the worker attaches. Call its two methods in turn."""

    def __init__(self) -> None:
        self._last_samples: dict[int, int] = {}
        """Each row's last sample. A scheduler that runs ahead does not know it yet."""
        self._drafts: list[list[int]] = []

    def inputs(self, frame: Frame, work: Sequence[Work]) -> tuple[Tensor, Tensor]:
        """The token ids in batch order, and the indices of those whose logits are needed."""
        tokens: list[int] = []
        wanted: list[int] = []
        self._drafts = []
        for index, row in zip(frame.order_host.tolist(), frame.rows_host.tolist(), strict=True):
            count = work[index].drafts
            tokens += work[index].tokens[: -count or None]
            if tokens[-1] == LAST_SAMPLE:
                if row not in self._last_samples:
                    # Leaving with this frame ends the epoch, and the scheduler sends real tokens.
                    raise Aborted("the step continues from a sample of the worker before")
                tokens[-1] = self._last_samples[row]
            self._drafts.append([guess(tokens[-1], 1 + i) for i in range(count)])
            wanted += range(len(tokens) - 1, len(tokens) + count)
            tokens += self._drafts[-1]
        device = frame.positions.device
        return torch.tensor(tokens, device=device), torch.tensor(wanted, device=device)

    def sample(self, frame: Frame, logits: Tensor) -> tuple[list[int], bytes]:
        """The accepted counts in batch order, and the encoded samples in the step's order."""
        choices = iter(logits.argmax(-1).tolist())
        accepted, samples = [], {}
        places = frame.order_host.tolist(), frame.rows_host.tolist()
        for index, row, drafts in zip(*places, self._drafts, strict=True):
            own = list(islice(choices, 1 + len(drafts)))
            count = 1 + next((i for i, draft in enumerate(drafts) if draft != own[i]), len(drafts))
            accepted.append(count)
            samples[index], self._last_samples[row] = own[:count], own[count - 1]
        return accepted, json.dumps([samples[index] for index in sorted(samples)]).encode()
