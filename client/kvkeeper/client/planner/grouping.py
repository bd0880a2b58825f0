"""Chooses the block size, and deals layers into groups that overlay each other well."""

from kvkeeper.client.planner.architecture import Architecture, Kind
from kvkeeper.client.planner.figures import blocks_per_request
from kvkeeper.client.planner.options import Options
from kvkeeper.config.geometry import ceil_div, is_attention, round_up, token_bytes
from kvkeeper.config.groups import DEFAULT_BLOCK_SIZE
from kvkeeper.config.layouts import least_page_bytes
from kvkeeper.config.limits import check_limit
from kvkeeper.v1.config_pb2 import CacheConfig, Group

# Without attention, a block size is only the distance between states that can be cached.
STATE_ONLY_BLOCK_SIZE = 256

# Each group costs a table in every step, so a little padding is worth having fewer.
MOST_GROUPS = 16
TOLERATED_PADDING = 1.05
TYPICAL_LENGTH = 8192


def form_groups(
    architecture: Architecture, options: Options, base: CacheConfig
) -> list[list[Group]]:
    """The groups of each pipeline stage. They differ only in their layers, so one step fits all."""
    kinds = architecture.kinds
    _set_block_sizes([kind.template for kind in kinds], options)
    counts = _group_counts(kinds, base) if kinds else []
    return [
        [
            _group(kind, kind.stages[stage][first::count])
            for kind, count in zip(kinds, counts, strict=True)
            for first in range(count)
        ]
        for stage in range(options.pipeline_parallel)
    ]


def _set_block_sizes(groups: list[Group], options: Options) -> None:
    attention = [group.attention for group in groups if is_attention(group)]
    states = [least_page_bytes(group) for group in groups if not is_attention(group)]
    kernel_block = options.kernel_block_size or options.block_size or DEFAULT_BLOCK_SIZE
    if options.block_size or not attention:
        block = options.block_size or STATE_ONLY_BLOCK_SIZE
    else:
        tokens = ceil_div(max(states, default=1), max(map(token_bytes, attention)))
        block = round_up(tokens, kernel_block)
    check_limit("the block size", block, "MAX_MODEL_LEN")
    for group in groups:
        group.block_size = block
    for spec in attention:
        spec.kernel_block_size = kernel_block


def _group_counts(kinds: list[Kind], base: CacheConfig) -> list[int]:
    """A block is as deep as the deepest group, so shallower groups pad every block they hold."""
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
