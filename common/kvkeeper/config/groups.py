"""Defaults and checks for one group."""

from kvkeeper.config.dtypes import item_size
from kvkeeper.config.geometry import content_bytes, kernel_split, tokens_per_block
from kvkeeper.config.limits import check_limit
from kvkeeper.v1 import config_pb2 as pb
from kvkeeper.v1.errors import InvalidArgument

DEFAULT_BLOCK_SIZE = 16


def check_name(field: str, name: str) -> None:
    check_limit(f"the length of {field}", len(name.encode()), "MAX_NAME_BYTES")


def resolve_group(config: pb.CacheConfig, index: int) -> None:
    """Check one group and fill in its defaults, apart from its page and views."""
    group, field = config.groups[index], f"groups[{index}]"
    if not group.layers:
        raise InvalidArgument(f"{field}.layers is empty")
    layers = set(group.layers)
    for borrower, lender in group.borrowers.items():
        if lender not in layers:
            raise InvalidArgument(
                f"{field}.borrowers maps {borrower!r} to {lender[:80]!r}, "
                "which is not one of the group's layers"
            )
    check_name(f"{field}.backend", group.backend)
    group.block_size = group.block_size or DEFAULT_BLOCK_SIZE
    check_limit(
        f"{field}.block_size over all ranks", tokens_per_block(config, group), "MAX_MODEL_LEN"
    )
    match group.WhichOneof("kind"):
        case "attention":
            _resolve_attention(config, group, f"{field}.attention")
        case "recurrent":
            _resolve_recurrent(config, group, f"{field}.recurrent")
        case _:
            raise InvalidArgument(f"{field} needs a kind: attention or recurrent")
    check_limit(f"the size of a block of {field}", content_bytes(group), "MAX_ARENA_BYTES")
    if 0 < group.page_bytes < content_bytes(group):
        raise InvalidArgument(
            f"{field}.page_bytes is {group.page_bytes}, but a block needs {content_bytes(group)}"
        )


def _resolve_attention(config: pb.CacheConfig, group: pb.Group, field: str) -> None:
    attention = group.attention
    group.backend = group.backend or "flash_attn"
    item_size(attention.dtype, f"{field}.dtype")
    if attention.latent:
        if attention.num_kv_heads > 1:
            raise InvalidArgument(f"{field}.num_kv_heads must be 1 for latent attention")
        attention.num_kv_heads = 1
    for name in ("num_kv_heads", "head_size"):
        if not getattr(attention, name):
            raise InvalidArgument(f"{field}.{name} is required")
    check_limit(f"{field}.window", attention.window, "MAX_MODEL_LEN")
    kernel_block = attention.kernel_block_size = attention.kernel_block_size or group.block_size
    if group.block_size % kernel_block:
        raise InvalidArgument(
            f"{field}.kernel_block_size is {kernel_block}, "
            f"which does not divide block_size = {group.block_size}"
        )
    if group.block_size % config.context_parallel.interleave:
        raise InvalidArgument(
            f"context_parallel.interleave is {config.context_parallel.interleave}, "
            f"which does not divide block_size = {group.block_size} of {field}"
        )
    kernel_blocks = config.num_blocks * kernel_split(group)
    check_limit(f"num_blocks in kernel blocks of {field}", kernel_blocks, "MAX_KERNEL_BLOCKS")


def _resolve_recurrent(config: pb.CacheConfig, group: pb.Group, field: str) -> None:
    recurrent = group.recurrent
    group.backend = group.backend or "state"
    recurrent.mode = recurrent.mode or pb.STATE_MODE_ALIGNED
    if recurrent.mode not in pb.StateMode.values():
        raise InvalidArgument(f"{field}.mode is {recurrent.mode}, which is not a StateMode")
    recurrent.chunk_size = recurrent.chunk_size or (256 if group.backend == "mamba2" else 64)
    check_limit(f"{field}.chunk_size", recurrent.chunk_size, "MAX_MODEL_LEN")
    if not recurrent.states:
        raise InvalidArgument(f"{field}.states is empty")
    check_limit(f"the length of {field}.states", len(recurrent.states), "MAX_STATES")
    for index, state in enumerate(recurrent.states):
        _check_state(state, config.max_drafts, f"{field}.states[{index}]")


def _check_state(state: pb.State, max_drafts: int, field: str) -> None:
    item_size(state.dtype, f"{field}.dtype")
    check_limit(f"the number of axes of {field}, with blocks,", len(state.shape) + 1, "MAX_AXES")
    if not state.shape or 0 in state.shape:
        raise InvalidArgument(f"{field}.shape is {list(state.shape)}, which holds nothing")
    if state.kind == pb.STATE_KIND_TEMPORAL:
        return
    if state.kind not in (pb.STATE_KIND_CONV, pb.STATE_KIND_CONV_TRANSPOSED):
        raise InvalidArgument(f"{field}.kind must be TEMPORAL, CONV or CONV_TRANSPOSED")
    if len(state.shape) != 2:
        raise InvalidArgument(f"{field}.shape must have two axes, as it is a conv window")
    rows = state.shape[0 if state.kind == pb.STATE_KIND_CONV else 1]
    check_limit(f"the number of rows in {field}.shape", rows, "MAX_CONV_ROWS")
    if rows <= max_drafts:
        raise InvalidArgument(
            f"{field}.shape has {rows} rows; a conv window needs kernel width - 1 + max_drafts, "
            f"and max_drafts is {max_drafts}"
        )
