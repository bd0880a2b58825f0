"""Runs an unmodified transformers causal LM on frames, with its cache in kvkeeper."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel
from transformers.cache_utils import Cache, LinearAttentionLayer

from kvkeeper.client.frame import Batch
from kvkeeper.client.planner import plan
from kvkeeper.client.worker import Worker
from kvkeeper.config.geometry import cp_world
from kvkeeper.integrations.eager import attend, recur
from kvkeeper.v1.config_pb2 import CacheConfig
from kvkeeper.v1.errors import FailedPrecondition

_IMPLEMENTATION = "kvkeeper"
_FORGETFUL_MIXERS = ("mamba", "falcon_mamba", "jamba")
"""These drop their state when they continue with more than one token."""
_CHANGING_ROPES = ("dynamic", "longrope")


def cache_config(model: PreTrainedModel, memory: str | None = None, **options: Any) -> CacheConfig:
    """Plans a cache for a loaded model. It takes the planner's keywords."""
    # transformers computes temporal states in float32, whatever the model's dtype.
    defaults: dict[str, Any] = {"dtype": str(model.dtype), "state_dtype": "float32"}
    return plan(model.config.to_dict(), memory, **(defaults | options)).config


@dataclass
class _Pass:
    """One forward pass."""

    worker: Worker
    frame: Batch
    visited: set[str] = field(default_factory=set)

    def visit(self, module: nn.Module, suffix: str) -> str:
        """The planner's name for the module's cache."""
        name = f"layers.{module.layer_idx}"
        if name not in self.worker.kv and name not in self.worker.states:
            name += suffix
        if name not in (self.worker.kv if suffix == ".attn" else self.worker.states):
            raise FailedPrecondition(f"the cache has no {name}: it is planned for another model")
        self.visited.add(name)
        return name


_current: ContextVar[_Pass] = ContextVar("forward pass")


class FrameModel:
    """A model and a worker's cache. Between calls the model is as it was."""

    def __init__(self, model: PreTrainedModel, worker: Worker) -> None:
        if problem := _unsupported(model, worker.config):
            raise FailedPrecondition(f"cannot run this {model.config.model_type} model: {problem}")
        self._model, self._worker = model, worker
        self._mixers = [
            module
            for module in model.modules()
            if hasattr(module, "layer_idx")
            and any(isinstance(child, nn.Conv1d) for child in module.children())
        ]

    @torch.inference_mode()
    def __call__(self, tokens: Tensor, frame: Batch, wanted: Tensor | None = None) -> Tensor:
        """Takes token ids in the frame's order. Returns the logits at `wanted`, or at all."""
        forward_pass = _Pass(self._worker, frame)
        with self._redirected(forward_pass):
            logits: Tensor = self._model(
                input_ids=tokens[None],
                position_ids=frame.positions[None, : len(tokens)],
                logits_to_keep=0 if wanted is None else wanted,
                use_cache=False,
            ).logits[0]
        if missed := {*self._worker.kv, *self._worker.states} - forward_pass.visited:
            raise FailedPrecondition(f"the model ran without the cache of {min(missed)}")
        return logits

    @contextlib.contextmanager
    def _redirected(self, forward_pass: _Pass) -> Iterator[None]:
        config = self._model.config
        with contextlib.ExitStack() as undo:
            undo.callback(_current.reset, _current.set(forward_pass))
            undo.callback(setattr, config, "_attn_implementation", config._attn_implementation)
            config._attn_implementation = _IMPLEMENTATION
            # Mixers have no interface to register with.
            for module in self._mixers:
                undo.callback(delattr, module, "forward")
                module.forward = partial(_mix, module)
            yield


def _unsupported(model: PreTrainedModel, cache: CacheConfig) -> str:
    if model.config.model_type in _FORGETFUL_MIXERS:
        return "transformers cannot continue its state by several tokens"
    if any(word in str(getattr(model.config, "rope_parameters", "")) for word in _CHANGING_ROPES):
        return "its rotary embedding changes with the batch's longest request"
    if any(group.attention.latent or group.borrowers for group in cache.groups):
        return "latent attention and shared keys are not supported"
    if not cache.layout.startswith("flash_attn") or cp_world(cache) > 1:
        return "the cache needs a flash_attn layout, and no context parallelism"
    return ""


def _attention(
    module: nn.Module,
    queries: Tensor,  # [1, heads, tokens, head size]
    keys: Tensor,
    values: Tensor,
    attention_mask: None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if options.get("softcap") is not None or options.get("s_aux") is not None:
        raise FailedPrecondition("soft-capped attention and attention sinks are not supported")
    current = _current.get()
    name = current.visit(module, ".attn")
    queries, keys, values = (part[0].transpose(0, 1) for part in (queries, keys, values))
    output = attend(queries, keys, values, current.worker.kv[name], current.frame[name], scaling)
    return output[None], None


def _mix(module: nn.Module, hidden_states: Tensor, *_: object, **__: object) -> Tensor:
    current = _current.get()
    name = current.visit(module, ".mixer")
    mixer = partial(_continue_mixer, module)
    return recur(mixer, hidden_states[0], current.worker.states[name], current.frame[name])[None]


def _continue_mixer(module: Any, inputs: Tensor, window: Tensor, *states: Tensor) -> list[Tensor]:
    """Runs the module's own code on a transformers cache that holds one request's state."""

    def turned(state: Tensor) -> Tensor:
        """A delta rule's state has keys before values in transformers, and after them here."""
        return state.mT if hasattr(module, "num_v_heads") else state

    layer: Any = LinearAttentionLayer()
    # Its window has one more token, the oldest, which is never read.
    layer.update_conv_state(window.T[None], conv_kernel_size=len(window) + 1)
    for state in states:
        layer.update_recurrent_state(turned(state)[None])
    cache = Cache(layers=[layer] * (module.layer_idx + 1))
    output = type(module).forward(module, inputs[None], cache)
    new_states = (turned(layer.recurrent_states[0][0]) for _ in states)
    return [output[0], layer.conv_states[0][0].T[1:], *new_states]


AttentionInterface.register(_IMPLEMENTATION, _attention)
