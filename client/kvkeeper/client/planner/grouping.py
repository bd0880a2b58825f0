"""Chooses the block size, and splits the layers into groups of about equal size."""

from math import lcm

from kvkeeper.client.planner.architecture import Architecture, Kind
from kvkeeper.client.planner.figures import blocks_per_request
from kvkeeper.client.planner.options import Options
from kvkeeper.config.geometry import ceil_div, cp_world, is_attention, round_up, token_bytes
from kvkeeper.config.groups import DEFAULT_BLOCK_SIZE
from kvkeeper.config.layouts import least_page_bytes
from kvkeeper.config.limits import check_limit
from kvkeeper.v1.config_pb2 import STATE_MODE_PER_REQUEST, CacheConfig, Group

# Without attention, a block size is only the distance between states that can be cached.
STATE_ONLY_BLOCK_SIZE = 256

# Each group costs a table in every step, so a little padding is worth having fewer.
MOST_GROUPS = 16
TOLERATED_PADDING = 1.05
TYPICAL_LENGTH = 8192


def form_groups(
    architecture: Architecture, options: Options, base: CacheConfig, counts: list[int]
) -> list[list[Group]]:
    """The groups of each pipeline stage. They differ only in their layers, so one step fits all.

    `counts` says how many groups each kind of layer gets. If it is empty, they are chosen here.
    """
    kinds = architecture.kinds
    _set_block_sizes([kind.template for kind in kinds], options, base)
    if kinds and not counts:
        counts = _group_counts(kinds, base)
    return [
        [
            _group(kind, kind.stages[stage][first::count])
            for kind, count in zip(kinds, counts, strict=True)
            for first in range(count)
        ]
        for stage in range(options.pipeline_parallel)
    ]


def _set_block_sizes(groups: list[Group], options: Options, base: CacheConfig) -> None:
    attention = [group.attention for group in groups if is_attention(group)]
    states = [least_page_bytes(group) for group in groups if not is_attention(group)]
    # A request's last token always runs, so a hit needs a block that ends before it.
    longest_hit = (base.max_model_len - 1) // (cp_world(base) if attention else 1)
    if states and options.mode == STATE_MODE_PER_REQUEST:
        longest_hit = 0
    kernel_block = options.kernel_block_size or options.block_size or _kernel_block(longest_hit)
    block = options.block_size
    if not block:
        unit = lcm(kernel_block, base.context_parallel.interleave)
        block = STATE_ONLY_BLOCK_SIZE
        if attention:
            tokens = ceil_div(max(states, default=1), max(map(token_bytes, attention)))
            block = round_up(tokens, unit)
        if longest_hit:
            # A block that nearly fills the context would serve only the very longest prompts.
            block = min(block, max(ceil_div(longest_hit, 2) // unit, 1) * unit)
    check_limit("the block size", block, "MAX_MODEL_LEN")
    for group in groups:
        group.block_size = block
    for spec in attention:
        spec.kernel_block_size = kernel_block


def _kernel_block(longest_hit: int) -> int:
    """The default, unless only a smaller power of two can be hit."""
    if 0 < longest_hit < DEFAULT_BLOCK_SIZE:
        return 1 << (longest_hit.bit_length() - 1)
    return DEFAULT_BLOCK_SIZE


def _group_counts(kinds: list[Kind], base: CacheConfig) -> list[int]:
    """Chooses how many groups to split each kind of layer into.

    Every block has room for the group with the most layers, so a smaller group wastes part of it.
    """
    most = [max(map(len, kind.stages)) for kind in kinds]
    fewest = [min(map(len, kind.stages)) for kind in kinds]
    length = min(base.max_model_len, TYPICAL_LENGTH)
    blocks = [blocks_per_request(base, kind.template, length) for kind in kinds]

    def pages_per_request(counts: list[int]) -> int:
        depth = max(map(ceil_div, most, counts))
        return depth * sum(count * held for count, held in zip(counts, blocks, strict=True))

    candidates = (
        [min(ceil_div(layers, depth), cap) for layers, cap in zip(most, fewest, strict=True)]
        for depth in range(1, max(most) + 1)
    )
    choices = [counts for counts in candidates if sum(counts) <= MOST_GROUPS]
    allowed = min(map(pages_per_request, choices)) * TOLERATED_PADDING
    return min((counts for counts in choices if pages_per_request(counts) <= allowed), key=sum)


def _group(kind: Kind, layers: list[str]) -> Group:
    borrowers = {name: lender for name, lender in kind.borrowers.items() if lender in layers}
    group = Group(layers=layers, borrowers=borrowers)
    group.MergeFrom(kind.template)
    return group
