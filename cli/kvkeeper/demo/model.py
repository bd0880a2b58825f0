"""What the demo needs of a model, and the jobs that it gives one. This does not import torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from kvkeeper.client.worker.frame import Frame
    from kvkeeper.client.worker.worker import Worker

    Forward = Callable[[Tensor, Frame, Tensor], Tensor]
    """Takes a frame's token ids, the frame and some indices, and returns the logits at those."""

HEADS, HEAD_SIZE, CONV_WIDTH = 4, 16, 4
"""The sizes of the built-in model, which its cache config needs too."""


@dataclass
class Job:
    """A request as a front end keeps it, which outlives any scheduler."""

    id: str
    prompt: list[int]
    max_new_tokens: int
    stop: list[int] = field(default_factory=list)
    output: list[int] = field(default_factory=list)
    error: str = ""
    """Why it has failed, if it has."""

    @property
    def is_finished(self) -> bool:
        is_full = len(self.output) >= self.max_new_tokens
        return is_full or bool(self.error) or any(token in self.stop for token in self.output)


class Model(Protocol):
    reference: str
    """Says what `expected` runs."""

    def jobs(self) -> list[Job]: ...

    def bind(self, worker: Worker, all_reduce: Callable[[Tensor], Tensor]) -> Forward:
        """The model on the worker's device, with its cache in the worker's memory."""

    def expected(self, jobs: Sequence[Job]) -> list[list[int]]:
        """Each job's right output, at least up to its first wrong token, without kvkeeper."""

    def transcript(self, jobs: Sequence[Job]) -> list[tuple[str, str]]:
        """Questions and answers, if the tokens are text."""
