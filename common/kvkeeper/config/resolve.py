"""From a config as given to the one that a cache runs with."""

from kvkeeper.config.geometry import content_bytes, cp_world
from kvkeeper.config.groups import check_name, resolve_group
from kvkeeper.config.layouts import DEFAULT_LAYOUT, lay_out, layout_named
from kvkeeper.config.limits import check_limit
from kvkeeper.config.views import check_views
from kvkeeper.v1.config_pb2 import CacheConfig
from kvkeeper.v1.errors import InvalidArgument


def resolve(config: CacheConfig) -> CacheConfig:
    """A checked copy with every default filled in. Resolving it again changes nothing."""
    _check_limits(config)
    resolved = CacheConfig()
    resolved.CopyFrom(config)
    resolved.DiscardUnknownFields()
    _check_layer_names(resolved)
    _resolve_batch(resolved)
    _resolve_context_parallel(resolved)
    for index in range(len(resolved.groups)):
        resolve_group(resolved, index)
    _resolve_memory(resolved)
    return resolved


def _check_limits(config: CacheConfig) -> None:
    check_limit("the length of groups", len(config.groups), "MAX_GROUPS")
    layers = sum(len(group.layers) + len(group.borrowers) for group in config.groups)
    check_limit("the number of layers", layers, "MAX_LAYERS")
    check_limit("num_blocks", config.num_blocks, "MAX_BLOCKS")
    check_limit("max_requests", config.max_requests, "MAX_REQUESTS")
    check_limit("max_batch_tokens", config.max_batch_tokens, "MAX_BATCH_TOKENS")
    check_limit("max_model_len", config.max_model_len, "MAX_MODEL_LEN")
    check_limit("max_drafts", config.max_drafts, "MAX_DRAFTS")
    check_limit("the length of graph_sizes", len(config.graph_sizes), "MAX_GRAPH_SIZES")
    check_limit("micro_batching.parts", config.micro_batching.parts, "MAX_MICRO_BATCHES")
    check_name("model_fingerprint", config.model_fingerprint)
    check_name("layout", config.layout)


def _check_layer_names(config: CacheConfig) -> None:
    seen = set()
    for index, group in enumerate(config.groups):
        for field, names in (("layers", group.layers), ("borrowers", group.borrowers)):
            for name in names:
                check_name(f"a name in groups[{index}].{field}", name)
                if not name or name in seen:
                    raise InvalidArgument(
                        f"groups[{index}].{field} has {name!r}; names must be unique and not empty"
                    )
                seen.add(name)


def _resolve_batch(config: CacheConfig) -> None:
    if not config.max_model_len:
        raise InvalidArgument("max_model_len is required")
    config.max_requests = config.max_requests or 256
    config.max_batch_tokens = config.max_batch_tokens or 8192
    config.micro_batching.parts = config.micro_batching.parts or 1
    config.graph_sizes[:] = sorted(set(config.graph_sizes))
    for size in config.graph_sizes:
        if not 0 < size <= config.max_batch_tokens:
            raise InvalidArgument(
                f"graph_sizes has {size}, outside 1 to max_batch_tokens = {config.max_batch_tokens}"
            )


def _resolve_context_parallel(config: CacheConfig) -> None:
    parallel = config.context_parallel
    parallel.decode_ranks = parallel.decode_ranks or 1
    parallel.prefill_ranks = parallel.prefill_ranks or 1
    parallel.interleave = parallel.interleave or 1
    ranks = cp_world(config)
    check_limit("context_parallel's number of ranks", ranks, "MAX_CONTEXT_RANKS")
    check_limit("context_parallel.interleave", parallel.interleave, "MAX_MODEL_LEN")
    if parallel.rank >= ranks:
        raise InvalidArgument(f"context_parallel.rank is {parallel.rank}, outside 0 to {ranks - 1}")


def _resolve_memory(config: CacheConfig) -> None:
    if not config.groups:
        config.layout = config.layout or DEFAULT_LAYOUT
        layout_named(config.layout)
        config.num_blocks = config.num_blocks or 1
        config.arena_bytes = 0
        return
    if config.num_blocks < 2:
        raise InvalidArgument("num_blocks must be at least 2, since block 0 is the null block")
    if any(group.views for group in config.groups):
        if not config.arena_bytes:
            raise InvalidArgument("arena_bytes is required when the groups state their views")
        for group in config.groups:
            group.page_bytes = group.page_bytes or content_bytes(group)
    else:
        config.layout = config.layout or DEFAULT_LAYOUT
        lay_out(config)
    check_views(config)
