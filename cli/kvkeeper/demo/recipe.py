"""What all of the demo's processes agree on: the model, its cache and the messages. No torch."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol

from kvkeeper.client import Attention, CacheConfig, Group, Recurrent, State
from kvkeeper.client.batcher import Work
from kvkeeper.v1.config_pb2 import STATE_KIND_CONV, STATE_KIND_TEMPORAL

if TYPE_CHECKING:
    from torch import Tensor

    from kvkeeper.client.worker.frame import Frame
    from kvkeeper.client.worker.worker import Worker

    Forward = Callable[[Tensor, Frame, Tensor], Tensor]
    """From a frame's token ids to the logits at some of them."""

HEADS, HEAD_SIZE, CONV_WIDTH = 4, 16, 4
"""Of the built-in model."""
_MAX_REQUESTS, _MAX_BATCH_TOKENS, _MAX_MODEL_LEN = 8, 96, 160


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


class Order(NamedTuple):
    """A step's attachment."""

    attempt: int
    """Changes after each failure, which tells the ranks to find each other again."""
    work: list[Work]

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def decode(cls, attachment: bytes) -> Order:
        attempt, work = json.loads(attachment)
        return cls(attempt, [Work(*fields) for fields in work])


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


@dataclass(frozen=True)
class Recipe:
    hybrid: bool = False
    drafts: int = 0
    ranks: int = 1
    model: str = ""
    """Empty for the built-in one."""
    answer_tokens: int = 24

    @property
    def flags(self) -> list[str]:
        flags = [f"--{name}={getattr(self, name)}" for name in ("drafts", "ranks", "model")]
        return flags + ["--hybrid"] * self.hybrid

    def load(self, rank: int | None = None) -> Model:
        """One rank's shard of the model, or all of it."""
        if self.model:
            from kvkeeper.demo.pretrained import Pretrained

            return Pretrained(self.model, self.answer_tokens)
        from kvkeeper.demo.tiny import Tiny

        return Tiny(self.hybrid) if rank is None else Tiny(self.hybrid, rank, self.ranks)

    def cache_config(self, rank: int) -> CacheConfig:
        """Too small for a full batch, so that requests get preempted."""
        return self._planned_config() if self.model else self._tiny_config(rank)

    def _tiny_config(self, rank: int) -> CacheConfig:
        heads, dtype = HEADS // self.ranks, "float64"
        config = CacheConfig(
            num_blocks=40,
            max_requests=_MAX_REQUESTS,
            max_batch_tokens=_MAX_BATCH_TOKENS,
            max_model_len=_MAX_MODEL_LEN,
            max_drafts=self.drafts,
            model_fingerprint=f"kvkeeper demo, rank {rank} of {self.ranks}",
        )
        attention = Attention(num_kv_heads=heads, head_size=HEAD_SIZE, dtype=dtype)
        config.groups.append(Group(layers=["attention.0", "attention.1"], attention=attention))
        if self.hybrid:
            rows, channels = CONV_WIDTH - 1 + self.drafts, heads * HEAD_SIZE
            window = State(shape=[rows, channels], dtype=dtype, kind=STATE_KIND_CONV)
            state = State(shape=[channels], dtype=dtype, kind=STATE_KIND_TEMPORAL)
            recurrent = Recurrent(states=[window, state])
            config.groups.append(Group(layers=["mixer.0", "mixer.1"], recurrent=recurrent))
            config.num_blocks += _MAX_REQUESTS * (2 + self.drafts)
        return config

    def _planned_config(self) -> CacheConfig:
        from kvkeeper.client.planner import plan

        planned = partial(
            plan,
            self.model,
            dtype="float32",
            state_dtype="float32",
            block_size=16,
            max_requests=_MAX_REQUESTS,
            max_batch_tokens=_MAX_BATCH_TOKENS,
            max_model_len=_MAX_MODEL_LEN,
        )
        return planned(num_blocks=14 * len(planned(num_blocks=2).config.groups)).config
