"""Puts a plan together, with as many blocks as its memory allows."""

import hashlib
import json
from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from typing import Any

from kvkeeper.client.planner.architecture import Architecture, read_architecture
from kvkeeper.client.planner.existing import group_counts_of, with_choices_of
from kvkeeper.client.planner.figures import Plan
from kvkeeper.client.planner.grouping import form_groups
from kvkeeper.client.planner.options import Options
from kvkeeper.client.planner.source import Model, Source, read_model
from kvkeeper.config.limits import MAX_BLOCKS, check_limit
from kvkeeper.config.resolve import resolve
from kvkeeper.config.sizes import format_size, parse_size
from kvkeeper.v1.config_pb2 import CacheConfig, ContextParallel, Group, MicroBatching
from kvkeeper.v1.errors import InvalidArgument, ResourceExhausted


def plan(
    model: Model,
    memory: str | float | None = None,
    *,
    num_blocks: int | None = None,
    free_bytes: int | Callable[[], int] | None = None,
    existing: CacheConfig | None = None,
    **options: Any,
) -> Plan:
    """Plan one rank's cache for a Hub name, a folder, a config.json or its contents.

    Give either `memory`, which covers all that the server allocates for the cache, or
    `num_blocks`. A `memory` such as 0.9 is a share of `free_bytes`. For the rest, see `Options`.

    `existing` is the config of a cache whose blocks are to be kept. If it is this model's, it sets
    the block count in place of `memory`, and every other choice that the options leave open.
    """
    if (memory is None) == (num_blocks is None):
        raise InvalidArgument("give either memory or num_blocks")
    chosen = Options(**options)
    budget = 0 if memory is None else parse_size(memory, free_bytes)
    source = read_model(model, chosen.revision)
    architecture = read_architecture(source.values, chosen)
    fingerprint = _fingerprint(source, architecture, chosen)
    group_counts = []
    if existing and existing.model_fingerprint == fingerprint:
        chosen = with_choices_of(existing, chosen)
        group_counts = group_counts_of(existing, architecture.kinds, chosen.pipeline_rank)
        num_blocks = existing.num_blocks if num_blocks is None else num_blocks
    base = _config_without_groups(fingerprint, architecture, chosen)
    stages = form_groups(architecture, chosen, base, group_counts)

    def stage_plan(groups: list[Group], blocks: int) -> Plan:
        config = CacheConfig(groups=groups)
        config.MergeFrom(base)
        config.num_blocks = blocks if groups else 1
        return Plan(architecture.model_type, resolve(config))

    if num_blocks is None:
        # Block ids mean the same on all pipeline stages, so the fullest one sets their number.
        num_blocks = min(_most_blocks(partial(stage_plan, groups), budget) for groups in stages)
    check_limit("num_blocks", num_blocks, "MAX_BLOCKS")
    return stage_plan(stages[chosen.pipeline_rank], max(num_blocks, 0))


def _config_without_groups(
    fingerprint: str, architecture: Architecture, options: Options
) -> CacheConfig:
    config = CacheConfig(
        max_requests=options.max_requests,
        max_batch_tokens=options.max_batch_tokens,
        max_model_len=architecture.max_model_len,
        max_drafts=options.max_drafts,
        model_fingerprint=fingerprint,
        graph_sizes=options.graph_sizes,
        context_parallel=ContextParallel(
            decode_ranks=options.decode_context_parallel,
            prefill_ranks=options.prefill_context_parallel,
            rank=options.context_rank,
            interleave=options.interleave,
        ),
        micro_batching=MicroBatching(
            parts=options.micro_batches,
            decode_threshold=options.micro_batch_decode_threshold,
            prefill_threshold=options.micro_batch_prefill_threshold,
        ),
        layout=options.layout or ("flashinfer_nhd" if options.backend == "flashinfer" else ""),
    )
    return resolve(config)


def _fingerprint(source: Source, architecture: Architecture, options: Options) -> str:
    name = options.fingerprint or _name_of_weights(source, architecture, options)
    if architecture.rope_depends_on_length:
        # A cache keeps its blocks under a new max_model_len, unless its fingerprint changes too.
        return f"{name}:max_model_len={architecture.max_model_len}"
    return name


def _name_of_weights(source: Source, architecture: Architecture, options: Options) -> str:
    # The states' dtype is left out: engines choose it differently for one and the same model.
    kv_dtypes = sorted({kind.template.attention.dtype for kind in architecture.kinds})
    shard = [
        options.tensor_parallel,
        options.tensor_rank,
        options.pipeline_parallel,
        options.pipeline_rank,
    ]
    parts = [source.origin, architecture.dtype, kv_dtypes, shard]
    digest = hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode())
    return f"{architecture.model_type}:{digest.hexdigest()[:32]}"


def _most_blocks(plan_with: Callable[[int], Plan], budget: int) -> int:
    # The smallest cache that can run has the null block, and one block for each group.
    least = plan_with(len(plan_with(2).config.groups) + 1)
    if least.total_bytes > budget:
        raise ResourceExhausted(
            f"memory is {format_size(budget)}, but the smallest cache for this model needs "
            f"{format_size(least.total_bytes)}, of which {format_size(least.overhead_bytes)} is "
            "frames and tables; give more memory, or lower max_model_len or max_requests"
        )
    if not least.config.groups:
        return 1
    fits = least.config.num_blocks
    too_many = min(fits + (budget - least.total_bytes) // least.bytes_per_block + 1, MAX_BLOCKS) + 1
    # Alignment and tables grow in steps, so search instead of dividing.
    return fits + bisect_right(
        range(fits + 1, too_many), budget, key=lambda blocks: plan_with(blocks).total_bytes
    )
