"""What a model's config does not say: how it is served."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from kvkeeper.config.limits import check_limit
from kvkeeper.v1.config_pb2 import StateMode
from kvkeeper.v1.errors import InvalidArgument

_WIDE_DTYPES = {
    "float64": ("fp64", "double"),
    "float32": ("fp32", "float"),
    "float16": ("fp16", "half"),
    "bfloat16": ("bf16",),
}
_FP8_DTYPES = {"float8_e4m3fn": ("fp8", "fp8_e4m3"), "float8_e5m2": ("fp8_e5m2",)}
_STATE_MODES = ("aligned", "per_request", "external")


def dtype_named(name: object, field: str, allow_fp8: bool = False) -> str:
    """The torch name for any usual spelling of a dtype."""
    known = _WIDE_DTYPES | (_FP8_DTYPES if allow_fp8 else {})
    spelling = str(name).lower().removeprefix("torch.")
    for dtype, aliases in known.items():
        if spelling == dtype or spelling in aliases:
            return dtype
    raise InvalidArgument(f"{field} is {spelling[:40]!r}; use one of {', '.join(known)}")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Zero and empty mean the model's own value, or else the default in config.proto."""

    dtype: str = ""
    """The model's dtype. Conv windows have it, and it is the default for the next two."""
    kv_dtype: str = ""
    """The dtype of keys and values. If it is unset, a quantized checkpoint may choose it."""
    state_dtype: str = ""
    """The dtype of temporal states, such as those of an SSM."""

    max_model_len: int = 0
    max_requests: int = 0
    max_batch_tokens: int = 0
    max_drafts: int = 0
    graph_sizes: Sequence[int] = ()

    block_size: int = 0
    """If it is unset, a hybrid's blocks grow until an attention page is as large as a state."""
    kernel_block_size: int = 0
    layout: str = ""
    backend: str = ""
    state_backend: str = ""
    state_mode: str = "aligned"

    tensor_parallel: int = 1
    tensor_rank: int = 0
    pipeline_parallel: int = 1
    pipeline_rank: int = 0
    decode_context_parallel: int = 1
    prefill_context_parallel: int = 1
    context_rank: int = 0
    interleave: int = 0

    micro_batches: int = 0
    micro_batch_decode_threshold: int = 0
    micro_batch_prefill_threshold: int = 0

    revision: str = ""
    """A branch, tag or commit, for a model named on the Hugging Face Hub."""
    fingerprint: str = ""

    def __post_init__(self) -> None:
        sizes = [("graph_sizes", size) for size in self.graph_sizes]
        for name, value in [*vars(self).items(), *sizes]:
            least = 1 if name.endswith("_parallel") else 0
            if isinstance(value, int) and not least <= value < 1 << 32:
                raise InvalidArgument(f"{name} is {value}, outside {least} to 2^32 - 1")
        for kind, rank, ranks in (
            ("tensor", self.tensor_rank, self.tensor_parallel),
            ("pipeline", self.pipeline_rank, self.pipeline_parallel),
        ):
            if rank >= ranks:
                raise InvalidArgument(f"{kind}_rank is {rank}, but {kind}_parallel is {ranks}")
        check_limit("pipeline_parallel", self.pipeline_parallel, "MAX_LAYERS")
        if self.state_mode not in _STATE_MODES:
            raise InvalidArgument(
                f"state_mode is {self.state_mode!r}; use one of {', '.join(_STATE_MODES)}"
            )

    @property
    def mode(self) -> StateMode:
        return cast(StateMode, StateMode.Value(f"STATE_MODE_{self.state_mode.upper()}"))
