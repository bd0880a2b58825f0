"""Lets an engine that returns with other session settings plan the blocks that it has left.

The planner's choices depend on those settings: larger frames leave memory for fewer blocks, and a
short `max_model_len` makes for smaller ones. A cache keeps its blocks only if all that is the same.
"""

from dataclasses import replace

from kvkeeper.client.client import Client
from kvkeeper.client.planner.architecture import Kind
from kvkeeper.client.planner.options import Options
from kvkeeper.v1.config_pb2 import CacheConfig
from kvkeeper.v1.errors import NotFound


def existing_config(client: Client, cache: str) -> CacheConfig | None:
    """The config of the cache with this name, for `plan(existing=...)`. None if there is none."""
    try:
        return client.get_cache(cache).config
    except NotFound:
        return None


def with_choices_of(existing: CacheConfig, options: Options) -> Options:
    """Takes from `existing` the block sizes and the layout that `options` leaves open."""
    groups = existing.groups
    block_size = max((group.block_size for group in groups), default=0)
    kernel_block_size = max((group.attention.kernel_block_size for group in groups), default=0)
    if options.block_size not in (0, block_size):
        kernel_block_size = 0  # It might not divide the block size that is asked for.
    return replace(
        options,
        block_size=options.block_size or block_size,
        kernel_block_size=options.kernel_block_size or kernel_block_size,
        layout=options.layout or existing.layout,
    )


def group_counts_of(existing: CacheConfig, kinds: list[Kind], stage: int) -> list[int]:
    """How many groups `existing` has of each kind of layer. Empty if it lacks one of the kinds."""
    first_layers = {group.layers[0] for group in existing.groups}
    counts = [len(first_layers.intersection(kind.stages[stage])) for kind in kinds]
    return counts if all(counts) else []
