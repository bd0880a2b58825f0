"""What all of the demo's processes agree on: the model, its cache and the steps' attachments."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from kvkeeper.client import Attention, CacheConfig, Group, Recurrent, State
from kvkeeper.client.batcher import Work
from kvkeeper.demo.model import CONV_WIDTH, HEAD_SIZE, HEADS, Model
from kvkeeper.v1.config_pb2 import STATE_KIND_CONV, STATE_KIND_TEMPORAL

_MAX_REQUESTS, _MAX_BATCH_TOKENS, _MAX_MODEL_LEN = 8, 96, 160


class Attachment(NamedTuple):
    """What the scheduler sends to the workers with each step."""

    attempt: int
    """Changes after each failure, which tells the ranks to find each other again."""
    work: list[Work]

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def decode(cls, attachment: bytes) -> Attachment:
        attempt, work = json.loads(attachment)
        return cls(attempt, [Work(*fields) for fields in work])


@dataclass(frozen=True)
class DemoOptions:
    hybrid: bool = False
    drafts: int = 0
    ranks: int = 1
    model: str = ""
    """A Hugging Face model, or empty for the built-in one."""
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
        """The cache is too small for a full batch, so that requests get preempted."""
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
