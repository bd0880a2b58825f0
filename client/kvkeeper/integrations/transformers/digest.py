"""Which weights and settings a transformers model computes with."""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

_CHUNK_WORDS = 1 << 20
_SAMPLES_PER_TENSOR = 64

# These say how a model was loaded, saved or trained, and nothing about what it computes.
_INCIDENTAL = frozenset(
    (
        *vars(nn.Module()),
        *("_is_hf_initialized", "_hf_hook", "_old_forward", "forward"),
        *("gradient_checkpointing", "_gradient_checkpointing_func"),
        *("architectures", "dtype", "transformers_version", "use_cache"),
    )
)
# transformers also keeps these on a whole model and its trunk. `generate` leaves the last ones.
_INCIDENTAL_TO_MODELS = _INCIDENTAL | {
    *("name_or_path", "model_tags", "all_tied_weights_keys", "_tied_weights_keys"),
    *("_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_load_unexpected"),
    *("_keys_to_ignore_on_save", "_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"),
    *("_weight_conversions", "hf_quantizer", "kernel_config", "_kernels_mode", "_use_kernels"),
    *("hf_device_map", "_no_split_modules", "_skip_keys_device_placement"),
    *("_tp_plan", "_ep_plan", "_pp_plan", "_fsdp_plan", "_tp_size", "_device_mesh"),
    *("loss_type", "_loss_function", "_require_grads_hook", "_require_grads_hooks"),
    *("generation_config", "generate", "warnings_issued", "_output_capturing_hooks_installed"),
    *("_cache", "_previous_max_cache_length", "_compiled_call", "_last_compile_config"),
    "rope_deltas",
}


class ModelState:
    """All that decides a model's output beside its code: its tensors, and its other attributes.

    Attributes count as much as the config does, since an adapter is switched on by one.
    """

    def __init__(self, model: nn.Module) -> None:
        self.tensors: list[Tensor] = []
        self._seen: set[int] = set()
        self._settings = [self._describe_module(module) for module in model.modules()]

    def digest(self) -> str:
        """Reads every weight, on its own device. Neither the device nor the process matters."""
        digest = hashlib.sha256(repr(self._settings).encode())
        keys_on = functools.cache(_keys().to)
        for tensor in self.tensors:
            has_bytes = tensor.numel() and not tensor.is_meta
            sums = _checksums(tensor, keys_on(tensor.device)) if has_bytes else []
            digest.update(repr((tensor.dtype, tensor.shape, sums)).encode())
        return digest.hexdigest()

    def stamp(self) -> object:
        """Cheap enough for every step. While it stays equal, the digest is taken to be the same.

        torch counts writes, but not those through `.data`, numpy or NCCL. Samples show these.
        """
        places, samples = [], defaultdict(list)
        for tensor in self.tensors:
            places.append((tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version))
            samples[tensor.device, tensor.dtype].append(_sample(tensor))
        values = [_bytes_of(torch.cat(parts)).cpu().numpy().tobytes() for parts in samples.values()]
        return self._settings, places, values

    def _describe_module(self, module: nn.Module) -> object:
        skipped = _INCIDENTAL_TO_MODELS if isinstance(module, PreTrainedModel) else _INCIDENTAL
        own: dict[str, Any] = {**module._parameters, **module._buffers}
        own |= {name: value for name, value in vars(module).items() if name not in skipped}
        # transformers adds hooks of its own, which only record outputs.
        hooks = [
            self._describe(hook)
            for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
            if not getattr(hook, "__module__", "").startswith("transformers.")
        ]
        return (
            type(module).__name__,
            [(name, self._describe(own[name])) for name in sorted(own)],
            hooks,
        )

    def _describe(self, value: Any) -> object:
        if value is None or isinstance(value, (int, str)):
            return value
        if isinstance(value, (float, torch.dtype)):
            return repr(value)  # A NaN would not equal itself.
        if isinstance(value, Tensor):
            self.tensors += _plain_tensors(value)
            return Tensor.__name__
        if isinstance(value, PreTrainedConfig):
            return self._describe_config(value)
        if isinstance(value, Mapping):
            return [(str(key), self._describe(value[key])) for key in sorted(value, key=str)]
        if isinstance(value, (set, frozenset)):
            value = sorted(value, key=str)
        if isinstance(value, (list, tuple)):
            return list(map(self._describe, value))
        return getattr(value, "__qualname__", type(value).__name__)

    def _describe_config(self, config: PreTrainedConfig) -> object:
        if id(config) in self._seen:  # Most layers refer to it.
            return None
        self._seen.add(id(config))
        fields = (name for name in vars(config) if name[0] != "_" and name not in _INCIDENTAL)
        return self._describe({name: vars(config)[name] for name in fields})


def _plain_tensors(tensor: Any) -> Iterator[Tensor]:
    """A quantized or sharded tensor wraps those that hold its bytes."""
    if not hasattr(tensor, "__tensor_flatten__"):
        yield tensor
        return
    for name in tensor.__tensor_flatten__()[0]:
        if isinstance(inner := getattr(tensor, name), Tensor):
            yield from _plain_tensors(inner)


def _sample(tensor: Tensor) -> Tensor:
    span = tensor.numel()
    if span and not tensor.is_contiguous():
        span = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    # An odd step does not stay in one column of a matrix.
    step = max(span // _SAMPLES_PER_TENSOR - 1, 0) | 1
    return tensor.as_strided((min(span, _SAMPLES_PER_TENSOR),), (step,))


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def _checksums(tensor: Tensor, keys: Tensor) -> list[int]:
    """A multilinear hash of each chunk: 32-bit words times fixed random keys, summed modulo 2^64.

    A changed chunk keeps its sum with a chance of at most 2^-33. Unlike SHA-256, this is plain
    tensor arithmetic, so no weight has to leave a GPU.
    """
    data = _bytes_of(tensor)
    if len(data) % 4 or data.storage_offset() % 4:
        data = torch.cat([data, data.new_zeros(-len(data) % 4)])
    chunks = torch.split(data.view(torch.int32), len(keys))
    wide = torch.empty_like(chunks[0], dtype=torch.int64)
    sums = [wide[: len(chunk)].copy_(chunk).mul_(keys[: len(chunk)]).sum() for chunk in chunks]
    return torch.stack(sums).tolist()


@functools.cache
def _keys() -> Tensor:
    random_bytes = hashlib.shake_128(b"kvkeeper").digest(8 * _CHUNK_WORDS)
    return torch.frombuffer(bytearray(random_bytes), dtype=torch.int64)
