"""The built-in model: a small transformer with random weights, and recurrent layers if hybrid.

Its output layer works like a hash, so one wrong key or state anywhere in the context changes the
tokens. It runs in float64, so rounding does not.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from hashlib import sha256
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from kvkeeper.demo.model import CONV_WIDTH, HEAD_SIZE, HEADS, Job
from kvkeeper.integrations.eager import Mixer, attend, recur

if TYPE_CHECKING:
    from kvkeeper.client.worker.frame import Frame
    from kvkeeper.client.worker.worker import Worker
    from kvkeeper.demo.model import Forward

VOCABULARY, WIDTH = 256, HEADS * HEAD_SIZE
_DECAY = 0.99
"""The decay is so slow that a state still holds its request's first token at the end."""
_GAIN = 1e4
"""A change of about 1 / _GAIN in the hidden state gives unrelated logits."""


def guess(token: int, distance: int) -> int:
    """The draft model. It guesses that tokens count upwards, as they do two times out of three."""
    return (token + distance) % VOCABULARY


class Context(Protocol):
    """Where a layer finds the tokens before its own."""

    def attend(self, layer: str, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor: ...

    def recur(self, layer: str, mixer: Mixer, inputs: Tensor) -> Tensor: ...


class Cached:
    """Many requests' newest tokens, with the rest in kvkeeper."""

    def __init__(self, worker: Worker, frame: Frame) -> None:
        self._worker, self._frame = worker, frame

    def attend(self, layer: str, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return attend(queries, keys, values, self._worker.kv[layer], self._frame[layer])

    def recur(self, layer: str, mixer: Mixer, inputs: Tensor) -> Tensor:
        return recur(mixer, inputs, self._worker.states[layer], self._frame[layer])


class Uncached:
    """One whole sequence."""

    def attend(self, layer: str, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        queries, keys, values = (part.transpose(0, 1) for part in (queries, keys, values))
        return scaled_dot_product_attention(queries, keys, values, is_causal=True).transpose(0, 1)

    def recur(self, layer: str, mixer: Mixer, inputs: Tensor) -> Tensor:
        return mixer(inputs, inputs.new_zeros(CONV_WIDTH - 1, WIDTH), inputs.new_zeros(WIDTH))[0]


def _mix(inputs: Tensor, window: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A short convolution, then state = decay * state + that, for each token."""
    recent = torch.cat([window, inputs])
    taps = torch.arange(1, CONV_WIDTH + 1).to(inputs) / CONV_WIDTH**2
    decays = _DECAY ** torch.arange(1, len(inputs) + 1).to(inputs)[:, None]
    convolved = torch.tanh(recent.unfold(0, CONV_WIDTH, 1) @ taps)
    states = decays * (state + torch.cumsum(convolved / decays, 0))
    return torch.tanh(states), recent[len(inputs) :], states[-1]


class Tiny:
    reference = "the model run without a cache"

    def __init__(self, hybrid: bool, rank: int = 0, ranks: int = 1) -> None:
        """A rank keeps its share of each layer's heads or channels."""
        torch.set_num_threads(1)  # Tensors this small gain nothing from more.
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float64).div(WIDTH**0.5)

        kinds = ("attention", "mixer") if hybrid else ("attention",)
        self._layers = [f"{kind}.{index}" for index in range(2) for kind in kinds]
        self._weights = {"embedding": draw(VOCABULARY, WIDTH) * 8, "head": draw(WIDTH, VOCABULARY)}
        self._weights["frequencies"] = draw(WIDTH)
        for layer in self._layers:
            self._weights[f"{layer}.in"] = draw(4, WIDTH, WIDTH).chunk(ranks, 2)[rank]
            self._weights[f"{layer}.out"] = draw(WIDTH, WIDTH).chunk(ranks, 0)[rank]

    def logits(
        self,
        tokens: Tensor,
        positions: Tensor,
        context: Context,
        all_reduce: Callable[[Tensor], Tensor] = lambda whole: whole,
    ) -> Tensor:
        weights = self._weights
        hidden = weights["embedding"][tokens] + (positions[:, None] * weights["frequencies"]).sin()
        for layer in self._layers:
            gate, *projected = rms_norm(hidden, [WIDTH]) @ weights[f"{layer}.in"]
            if layer.startswith("attention"):
                by_head = (part.unflatten(1, (-1, HEAD_SIZE)) for part in projected)
                mixed = context.attend(layer, *by_head).flatten(1)
            else:
                mixed = context.recur(layer, _mix, projected[0])
            hidden = hidden + all_reduce((mixed * silu(gate)) @ weights[f"{layer}.out"])
        logits = (rms_norm(hidden, [WIDTH]) @ weights["head"] * _GAIN) % 1
        logits[torch.arange(len(tokens)), (tokens + 1) % VOCABULARY] *= 3  # See `guess`.
        return logits

    def bind(self, worker: Worker, all_reduce: Callable[[Tensor], Tensor]) -> Forward:
        digest = sha256()
        for name, weight in self._weights.items():
            digest.update(name.encode() + weight.cpu().numpy().tobytes())
        worker.bind_model(digest.hexdigest())
        self._weights = {name: weight.to(worker.device) for name, weight in self._weights.items()}

        def forward(tokens: Tensor, frame: Frame, wanted: Tensor) -> Tensor:
            return self.logits(tokens, frame.positions, Cached(worker, frame), all_reduce)[wanted]

        return forward

    def jobs(self) -> list[Job]:
        """Twenty-four requests that share three system prompts."""
        rng = random.Random(0)

        def text(length: int) -> list[int]:
            return rng.choices(range(VOCABULARY), k=length)

        systems = [text(48) for _ in range(3)]
        prompts = [rng.choice(systems) + text(rng.randint(4, 40)) for _ in range(24)]
        return [Job(f"request-{i}", p, rng.randint(24, 64)) for i, p in enumerate(prompts)]

    def expected(self, jobs: Sequence[Job]) -> list[list[int]]:
        """One pass predicts each token from those before it, which checks them all."""
        outputs = []
        for job in jobs:
            tokens = torch.tensor(job.prompt + job.output[: job.max_new_tokens - 1])
            logits = self.logits(tokens, torch.arange(len(tokens)), Uncached())
            outputs.append(logits[len(job.prompt) - 1 :].argmax(-1).tolist())
        return outputs

    def transcript(self, jobs: Sequence[Job]) -> list[tuple[str, str]]:
        return []
