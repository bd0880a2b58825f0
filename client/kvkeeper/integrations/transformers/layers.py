"""Takes over a transformers model's attention and recurrent layers for one forward pass.

Whatever the model hands to such a layer is either known here, or refused by its name.
"""

import contextlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.cache_utils import Cache, LinearAttentionLayer

from kvkeeper.client.worker.worker import Worker
from kvkeeper.integrations.eager import Mixer
from kvkeeper.v1.errors import FailedPrecondition

_IMPLEMENTATION = "kvkeeper"

# Models pass these to every layer, and they have no bearing on its output.
_PASSED_THROUGH = ("position_ids", "use_cache", "output_router_logits", "output_hidden_states")
_MEANINGS = {
    "softcap": "soft-capped attention",
    "s_aux": "attention sinks",
    "dropout": "dropout: call model.eval()",
}


class Unsupported(FailedPrecondition):
    """Its message goes on from "cannot run this model"."""


def mixers_of(model: nn.Module) -> list[nn.Module]:
    return [
        module
        for module in model.modules()
        if "layer_idx" in vars(module)
        and any(isinstance(child, nn.Conv1d) for child in module.children())
    ]


class ForwardPass(ABC):
    """One pass over packed tokens. A subclass says what the layers with a cache compute."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self._visited: set[str] = set()

    @abstractmethod
    def attend(
        self,
        layer: str,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float | None,
        window: int,
    ) -> Tensor: ...

    @abstractmethod
    def recur(self, layer: str, mixer: Mixer, inputs: Tensor) -> Tensor: ...

    def run(
        self,
        model: PreTrainedModel,
        tokens: Tensor,
        positions: Tensor,
        wanted: Tensor | None = None,
    ) -> Tensor:
        """Returns the logits at `wanted`, or at all tokens. Afterwards the model is as it was."""
        # Autocast would change the keys and values, and it is no part of the model's digest.
        with self._redirected(model), torch.autocast(tokens.device.type, enabled=False):
            logits: Tensor = model(
                input_ids=tokens[None],
                position_ids=positions[None],
                # Without it, transformers would add the batch's packing to its masks.
                attention_mask=torch.ones_like(tokens, dtype=torch.bool)[None],
                use_cache=False,
                logits_to_keep=0 if wanted is None else wanted,
            ).logits[0]
        if missed := {*self.worker.kv, *self.worker.states} - self._visited:
            raise Unsupported(f"it ran without the cache of {min(missed)}")
        return logits

    @contextlib.contextmanager
    def _redirected(self, model: PreTrainedModel) -> Iterator[None]:
        config = model.config.get_text_config()
        with contextlib.ExitStack() as undo:
            undo.callback(_current.reset, _current.set(self))
            undo.callback(setattr, config, "_attn_implementation", config._attn_implementation)
            config._attn_implementation = _IMPLEMENTATION
            # Mixers have no interface to register with.
            for module in mixers_of(model):
                redirected = partial(_mix, module, module.forward)
                undo.enter_context(patch.object(module, "forward", redirected))
            yield

    def visit(self, module: nn.Module, suffix: str, caches: Mapping[str, object]) -> str:
        """The planner's name for the module's cache."""
        name = f"layers.{module.layer_idx}"
        if name not in self.worker.kv and name not in self.worker.states:
            name += suffix
        if name not in caches:
            raise Unsupported(f"the cache has no {name}: it is planned for another model")
        if name in self._visited:
            raise Unsupported(f"it runs {name} twice, and the cache has room for one run")
        self._visited.add(name)
        return name


_current: ContextVar[ForwardPass] = ContextVar("forward pass")


def _check_options(layer: str, options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        is_off = value is None or value is False or (name == "dropout" and value == 0)
        if not is_off and name not in _PASSED_THROUGH:
            meaning = _MEANINGS.get(name, "an option that is not supported")
            raise Unsupported(f"{layer} is given {name}, which is {meaning}")


class _Mask(NamedTuple):
    """Stands in for a mask's tensor. A model also makes masks that none of its layers uses."""

    rule: Callable[..., Any]


def _mask(mask_function: Callable[..., Any], **_: object) -> _Mask:
    return _Mask(mask_function)


def _conditions(rule: Callable[..., Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """What transformers has joined with "and" to make a mask: each maker's name and arguments."""
    maker = getattr(rule, "__qualname__", repr(rule)).partition(".")[0]
    arguments = dict(inspect.getclosurevars(rule).nonlocals) if inspect.isfunction(rule) else {}
    if maker == "and_masks":
        for part in arguments["mask_functions"]:
            yield from _conditions(part)
    else:
        yield maker, arguments


def _window_of(layer: str, mask: object) -> int:
    """How many tokens a query sees through a causal mask. Zero means all."""
    if mask is None:
        return 0
    if not isinstance(mask, _Mask):
        raise Unsupported(f"{layer} is given a mask that the model has built by itself")
    is_causal, windows = False, []
    for maker, arguments in _conditions(mask.rule):
        if maker == "causal_mask_function":
            is_causal = True
        elif maker == "sliding_window_overlay":
            windows.append(arguments["sliding_window"])
        else:
            raise Unsupported(
                f"the mask of {layer} has {maker}, and only causal masks and windows are supported"
            )
    if not is_causal:
        raise Unsupported(f"the mask of {layer} is not causal")
    return min(windows, default=0)


def _attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, head size]
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    current = _current.get()
    layer = current.visit(module, ".attn", current.worker.kv)
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise Unsupported(f"{layer} has is_causal = False, so later tokens change its cache")
    window = _window_of(layer, attention_mask)
    if sliding_window not in (None, window):
        raise Unsupported(f"{layer} has a sliding_window of {sliding_window} that its mask lacks")
    _check_options(layer, options)
    queries, keys, values = (part[0].transpose(0, 1) for part in (query, key, value))
    return current.attend(layer, queries, keys, values, scaling, window)[None], None


def _mix(
    module: nn.Module,
    forward: Callable[..., Tensor],
    hidden_states: Tensor,
    *,
    attention_mask: object = None,  # A mixer's mask marks padding, and the pass has marked none.
    **options: Any,
) -> Tensor:
    current = _current.get()
    layer = current.visit(module, ".mixer", current.worker.states)
    _check_options(layer, options)
    return current.recur(layer, partial(_continue_mixer, module, forward), hidden_states[0])[None]


def _continue_mixer(
    module: Any, forward: Callable[..., Tensor], inputs: Tensor, window: Tensor, *states: Tensor
) -> list[Tensor]:
    """Runs the module's own code on a transformers cache that holds one request's state."""

    def turned(state: Tensor) -> Tensor:
        """A delta rule's state has keys before values in transformers, and after them here."""
        return state.mT if hasattr(module, "num_v_heads") else state

    layer: Any = LinearAttentionLayer()
    # Its window has one more token, the oldest, which is never read.
    layer.update_conv_state(window.T[None].to(inputs.dtype), conv_kernel_size=len(window) + 1)
    for state in states:
        layer.update_recurrent_state(turned(state)[None])
    output = forward(inputs[None], Cache(layers=[layer] * (module.layer_idx + 1)))
    new_states = (turned(layer.recurrent_states[0][0]) for _ in states)
    return [output[0], layer.conv_states[0][0].T[1:], *new_states]


AttentionInterface.register(_IMPLEMENTATION, _attention)
AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
