"""Refuses a model that would be computed wrongly on a cache, before it gets a frame."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from kvkeeper.client.planner import plan
from kvkeeper.client.planner.families import FAMILIES
from kvkeeper.client.worker.worker import Worker
from kvkeeper.config.geometry import cp_world, is_attention
from kvkeeper.integrations.eager import Mixer
from kvkeeper.integrations.transformers.digest import ModelState
from kvkeeper.integrations.transformers.layers import ForwardPass, Unsupported, mixers_of
from kvkeeper.v1.config_pb2 import STATE_MODE_EXTERNAL, CacheConfig

_FORGETFUL_MIXERS = ("mamba", "falcon_mamba", "jamba")
"""These drop their state when they continue with more than one token."""
_CHANGING_ROPES = ("dynamic", "longrope")
_PLAIN_ATTENTION = ("eager", "sdpa", "flash", "flex")
"""Words in the names of the attention implementations that ours can stand in for."""
_PROBE_TOKENS = 4


def check_support(model: PreTrainedModel, worker: Worker) -> None:
    if problems := [*_cache_problems(worker.config), *_model_problems(model, worker)]:
        raise Unsupported(problems[0])
    if mixers_of(model):
        _check_states(model, worker.config)
    positions = torch.arange(_PROBE_TOKENS, device=model.device)
    forward = _probe(model, worker, positions)
    stamp = ModelState(model).stamp()
    backward = _probe(model, worker, positions.flip(0))
    if stamp != ModelState(model).stamp():
        raise Unsupported("its weights or attributes change as it runs")
    _check_windows(model, forward.windows)
    _check_tokens_are_independent(forward, backward, model.dtype)


def _cache_problems(cache: CacheConfig) -> Iterator[str]:
    if cp_world(cache) > 1:
        yield "the cache has context parallelism"
    for group in cache.groups:
        if group.attention.latent or group.borrowers:
            yield "latent attention and shared keys are not supported"
        if group.recurrent.mode == STATE_MODE_EXTERNAL:
            yield "the cache's state mode is external, so nothing would move its states"
        if not is_attention(group):
            continue
        spec = group.attention
        page = [spec.kernel_block_size, spec.num_kv_heads, spec.head_size]
        if any(view.block_axis != 1 or view.shape[2:] != page for view in group.views):
            yield "the cache needs a flash_attn layout"
        if not getattr(torch, spec.dtype).is_floating_point:
            yield f"the cache's keys and values are {spec.dtype}, not of a floating-point dtype"


def _model_problems(model: PreTrainedModel, worker: Worker) -> Iterator[str]:
    config = model.config.get_text_config()
    if config.model_type in _FORGETFUL_MIXERS:
        yield "transformers cannot continue its state by several tokens"
    if any(word in str(getattr(config, "rope_parameters", "")) for word in _CHANGING_ROPES):
        yield "its rotary embedding changes with the batch's longest request"
    if getattr(config, "attn_temperature_tuning", False):
        yield "attn_temperature_tuning goes by a token's place in the batch, not by its position"
    if not any(word in str(config._attn_implementation) for word in _PLAIN_ATTENTION):
        yield f"its attention implementation, {config._attn_implementation}, would be bypassed"
    if any(tensor.is_meta for tensor in model.parameters()):
        yield "some of its weights are offloaded or not loaded"
    has_fp8 = any(kv.element_size() == 1 for kv in worker.kv.values())
    for module in model.modules():
        if isinstance(module, nn.Dropout) and module.training and module.p:
            yield "it has dropout: call model.eval()"
        if has_fp8 and hasattr(module, "k_scale"):
            yield "its k_scale and v_scale would not be applied: plan a kv_dtype of 16 bits or more"


def _check_states(model: PreTrainedModel, cache: CacheConfig) -> None:
    """What a mixer keeps, and in which order, is known only for the planner's models."""
    if model.config.get_text_config().model_type not in FAMILIES:
        raise Unsupported("its recurrent layers are of a kind that the planner does not know")
    values, drafts = model.config.to_dict(), cache.max_drafts
    planned = plan(values, num_blocks=2, dtype="float32", kv_dtype="float32", max_drafts=drafts)
    needed = _states_of(planned.config)
    for layer, states in _states_of(cache).items():
        if states != needed.get(layer, states):
            raise Unsupported(f"the cache's states of {layer} are planned for another model")


def _states_of(cache: CacheConfig) -> dict[str, object]:
    return {
        layer: [
            (state.kind, list(state.shape), getattr(torch, state.dtype).is_floating_point)
            for state in group.recurrent.states
        ]
        for group in cache.groups
        for layer in group.layers
    }


class _Probe(ForwardPass):
    """A pass in which no token sees another. It touches no cache."""

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self.windows: dict[str, int] = {}
        """How many tokens each attention layer sees, up to the cache's longest request."""
        self.inputs: list[tuple[str, Tensor]] = []
        """What reaches each layer, with one row per token."""

    def attend(
        self,
        layer: str,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float | None,
        window: int,
    ) -> Tensor:
        spec = next(group for group in self.worker.config.groups if layer in group.layers).attention
        if not keys.shape == values.shape == (_PROBE_TOKENS, spec.num_kv_heads, spec.head_size):
            raise Unsupported(
                f"{layer} has keys of {list(keys.shape)} and values of {list(values.shape)} for "
                f"{_PROBE_TOKENS} tokens, but the cache has {spec.num_kv_heads} heads of "
                f"{spec.head_size}"
            )
        longest = self.worker.config.max_model_len
        self.windows[layer] = min(window or longest, longest)
        if 0 < spec.window < self.windows[layer]:
            raise Unsupported(
                f"{layer} sees {window or 'all'} tokens, but the cache keeps a window of "
                f"{spec.window}"
            )
        self.inputs += [(layer, part) for part in (queries, keys, values)]
        return values.repeat_interleave(queries.shape[1] // values.shape[1], dim=1)

    def recur(self, layer: str, mixer: Mixer, inputs: Tensor) -> Tensor:
        self.inputs.append((layer, inputs))
        conv, *temporals = (torch.zeros_like(state[0]) for state in self.worker.states[layer])
        window = conv[self.worker.config.max_drafts :]
        return torch.cat([mixer(token, window, *temporals)[0] for token in inputs[:, None]])


def _check_windows(model: PreTrainedModel, windows: Mapping[str, int]) -> None:
    """Some models leave a window to transformers' own cache, and have no mask for it."""
    for index, theirs in enumerate(DynamicCache(config=model.config).layers):
        layer, kept = f"layers.{index}", getattr(theirs, "sliding_window", None)
        if kept and kept < windows.get(layer, 0):
            raise Unsupported(f"{layer} has a sliding_window of {kept} that its mask lacks")


def _check_tokens_are_independent(forward: _Probe, backward: _Probe, dtype: torch.dtype) -> None:
    """Outside its cached layers, a model may depend only on each token and its position.

    Then reversing a batch only reverses the results, whatever else the model does.
    """
    for (place, expected), (_, found) in zip(forward.inputs, backward.inputs, strict=True):
        error = (found.flip(0).float() - expected.float()).norm()
        if error > torch.finfo(dtype).eps ** 0.5 * expected.float().norm():
            raise Unsupported(
                f"what reaches {place} depends on a token's place in the batch: the model ignores "
                "position_ids, or mixes tokens outside its attention and recurrent layers"
            )


def _probe(model: PreTrainedModel, worker: Worker, positions: Tensor) -> _Probe:
    probe = _Probe(worker)
    try:
        logits = probe.run(model, positions + 1, positions, wanted=positions.sort().values)
    except (AttributeError, TypeError) as error:
        raise Unsupported(f"it uses its layers or masks in an unknown way: {error}") from error
    probe.inputs.append(("the logits", logits))
    return probe
