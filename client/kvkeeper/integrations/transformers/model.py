"""Runs an unmodified transformers causal LM on frames, with its cache in kvkeeper."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvkeeper.client.planner import plan
from kvkeeper.client.worker.frame import Batch
from kvkeeper.client.worker.worker import Worker
from kvkeeper.integrations.eager import Mixer, attend, recur
from kvkeeper.integrations.transformers.digest import ModelState
from kvkeeper.integrations.transformers.layers import ForwardPass, Unsupported
from kvkeeper.integrations.transformers.source import source_of
from kvkeeper.integrations.transformers.support import check_support
from kvkeeper.v1.config_pb2 import CacheConfig
from kvkeeper.v1.errors import FailedPrecondition


def cache_config(model: PreTrainedModel, memory: str | None = None, **options: Any) -> CacheConfig:
    """Plans a cache for a loaded model. It takes the planner's keywords."""
    # transformers computes temporal states in float32, whatever the model's dtype.
    defaults: dict[str, Any] = {"dtype": str(model.dtype), "state_dtype": "float32"}
    source = source_of(model, options.get("revision", ""))
    return plan(source, memory, **(defaults | options)).config


class FrameModel:
    """A model and a worker's cache. Between calls the model is as it was."""

    def __init__(self, model: PreTrainedModel, worker: Worker) -> None:
        self._model, self._worker = model, worker
        self._digest = ""
        self.bind()

    @torch.no_grad()
    def bind(self) -> None:
        """Reads all weights, and makes the cache start cold if others have written its blocks.

        Call it between frames after changing the model.
        """
        with self._naming_the_model():
            check_support(self._model, self._worker)
        state = ModelState(self._model)
        stamp, digest = state.stamp(), state.digest()
        if digest != self._digest:
            self._worker.bind_model(digest)
        self._stamp, self._digest = stamp, digest

    @torch.inference_mode()
    def __call__(self, tokens: Tensor, frame: Batch, wanted: Tensor | None = None) -> Tensor:
        """Takes token ids in the frame's order. Returns the logits at `wanted`, or at all."""
        with self._naming_the_model():
            if len(frame.embedding_targets):
                raise Unsupported("the step has multimodal embeddings, and only tokens are read")
            forward_pass = _FramePass(self._worker, frame)
            logits = forward_pass.run(self._model, tokens, frame.positions[: len(tokens)], wanted)
        # Looking now also finds a change during the pass. Nothing is published before `done`.
        if ModelState(self._model).stamp() != self._stamp:
            self.bind()
        return logits

    @contextlib.contextmanager
    def _naming_the_model(self) -> Iterator[None]:
        try:
            yield
        except Unsupported as problem:
            message = f"cannot run this {self._model.config.model_type} model: {problem}"
            raise FailedPrecondition(message) from problem.__cause__


class _FramePass(ForwardPass):
    def __init__(self, worker: Worker, frame: Batch) -> None:
        super().__init__(worker)
        self._frame = frame

    def attend(
        self,
        layer: str,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float | None,
        window: int,
    ) -> Tensor:
        kv, metadata = self.worker.kv[layer], self._frame[layer]
        return attend(queries, keys, values, kv, metadata, scale, window)

    def recur(self, layer: str, mixer: Mixer, inputs: Tensor) -> Tensor:
        return recur(mixer, inputs, self.worker.states[layer], self._frame[layer])
