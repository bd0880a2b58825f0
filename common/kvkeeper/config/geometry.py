"""Counts that follow from a resolved config, which is one with every default filled in.

A manager block is what the scheduler allocates. Attention kernels may see each one as several
smaller kernel blocks. A row is one request's list of blocks in one group.
"""

from math import prod

from kvkeeper.config.dtypes import item_size
from kvkeeper.v1.config_pb2 import STATE_MODE_PER_REQUEST, Attention, CacheConfig, Group, State


def ceil_div(value: int, unit: int) -> int:
    return -(-value // unit)


def round_up(value: int, unit: int) -> int:
    return ceil_div(value, unit) * unit


def is_attention(group: Group) -> bool:
    return group.HasField("attention")


def cp_world(config: CacheConfig) -> int:
    """With context parallelism, how many caches share each request's attention tokens."""
    return config.context_parallel.decode_ranks * config.context_parallel.prefill_ranks


def tokens_per_block(config: CacheConfig, group: Group) -> int:
    """How many of a request's tokens one block id stands for, over all context-parallel ranks."""
    return group.block_size * (cp_world(config) if is_attention(group) else 1)


def row_width(config: CacheConfig, group: Group) -> int:
    """Most manager blocks in one request's row."""
    blocks = ceil_div(config.max_model_len, tokens_per_block(config, group))
    if is_attention(group):
        return blocks
    return (1 if group.recurrent.mode == STATE_MODE_PER_REQUEST else blocks) + config.max_drafts


def kernel_split(group: Group) -> int:
    """Kernel blocks per manager block."""
    return group.block_size // group.attention.kernel_block_size if is_attention(group) else 1


def token_bytes(attention: Attention) -> int:
    """The bytes that one layer keeps per token."""
    vectors = 1 if attention.latent else 2 * attention.num_kv_heads
    return vectors * attention.head_size * item_size(attention.dtype)


def state_bytes(state: State) -> int:
    return prod(state.shape) * item_size(state.dtype)


def content_bytes(group: Group) -> int:
    """The bytes that one layer keeps per block, without padding."""
    if is_attention(group):
        return group.block_size * token_bytes(group.attention)
    return sum(map(state_bytes, group.recurrent.states))
