"""Prometheus metrics, read from the caches at each scrape. A step does nothing for them but count.

The only label that users choose is `cache`: there are at most MAX_CACHES, and a deleted cache's
series go with it.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from kvkeeper.config.version import VERSION
from kvkeeper.server.cache import Cache
from kvkeeper.server.observability.stats import BUCKET_SECONDS
from kvkeeper.server.registry import Registry
from kvkeeper.v1.cache_pb2 import CacheStatus

_PHASES = "check", "frame", "moves", "worker"
_BOUNDS = *map(str, BUCKET_SECONDS), "+Inf"
# Series start at zero, or increase() would miss the first event.
_NO_REFUSALS = dict.fromkeys(("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "ABORTED"), 0)
_NO_RECOVERIES = dict.fromkeys(
    ("worker_failed", "worker_hung", "scheduler", "server_failed", "stale_hit", "model_changed"), 0
)

_GAUGES: dict[str, tuple[str, Callable[[Cache, CacheStatus], int]]] = {
    "queued_steps": ("Steps received and not yet answered.", lambda _, s: s.queued_steps),
    "stalled": ("1 while a step has no worker to run on.", lambda _, s: bool(s.waiting_for)),
    "live_requests": ("Requests that have a row.", lambda _, s: s.live_requests),
    "blocks": ("Blocks that can be handed out.", lambda c, _: c.config.num_blocks - 1),
    "blocks_in_use": ("Blocks that live requests hold.", lambda _, s: s.blocks_in_use),
    "blocks_indexed": ("Blocks in the prefix index, in use or not.", lambda _, s: s.blocks_indexed),
    "workers": ("Attached workers, the standby included.", lambda _, s: s.workers),
    "schedulers": ("1 while a scheduler is connected.", lambda _, s: s.has_scheduler),
    "cache_memory_bytes": ("The arena, frames and tables.", lambda _, s: s.memory_bytes),
}
_COUNTERS: dict[str, tuple[str, Callable[[Cache], int]]] = {
    "steps": ("Finished steps.", lambda c: c.stats.steps),
    "prefix_hit_tokens": (
        "Tokens already computed at admission.",
        lambda c: c.stats.prefix_hit_tokens,
    ),
    "moved_bytes": ("Bytes of blocks and states zeroed or copied.", lambda c: c.stats.bytes_moved),
    "dropped_index_entries": (
        "Published hashes left out because their block did not hold that prefix.",
        lambda c: c.stats.untrue_entries,
    ),
}
_SPLIT_COUNTERS: dict[str, tuple[str, str, Callable[[Cache], Mapping[str, int]]]] = {
    "tokens": (
        "Tokens in finished steps.",
        "kind",
        lambda c: {"prefill": c.stats.prefill_tokens, "decode": c.stats.decode_tokens},
    ),
    "refused_steps": ("Steps refused.", "reason", lambda c: {**_NO_REFUSALS, **c.stats.refusals}),
    "recoveries": ("Epochs ended.", "cause", lambda c: {**_NO_RECOVERIES, **c.stats.recoveries}),
}


class _Collector(Collector):
    def __init__(self, registry: Registry, denials: Mapping[str, int]) -> None:
        self._registry, self._denials = registry, denials

    def collect(self) -> Iterator[Metric]:
        caches = self._registry.caches()
        yield from self._of_server(len(caches))
        yield from _gauges(caches)
        yield from _counters(caches)
        yield _timings(caches)

    def _of_server(self, num_caches: int) -> Iterator[Metric]:
        info = GaugeMetricFamily("kvkeeper_info", "Always 1.", labels=["version", "device"])
        info.add_metric([VERSION, self._registry.device.name], 1)
        yield info
        yield GaugeMetricFamily("kvkeeper_caches", "Caches on this server.", num_caches)
        free = self._registry.free_bytes()
        yield GaugeMetricFamily("kvkeeper_free_memory_bytes", "The most for a new cache.", free)
        denials = CounterMetricFamily("kvkeeper_denials", "Peers turned away.", labels=["reason"])
        for reason, count in self._denials.items():
            denials.add_metric([reason], count)
        yield denials


def _gauges(caches: list[Cache]) -> Iterator[Metric]:
    statuses = [(cache, cache.status()) for cache in caches]
    for name, (meaning, read) in _GAUGES.items():
        family = GaugeMetricFamily(f"kvkeeper_{name}", meaning, labels=["cache"])
        for cache, status in statuses:
            family.add_metric([cache.name], read(cache, status))
        yield family


def _counters(caches: list[Cache]) -> Iterator[Metric]:
    for name, (meaning, read) in _COUNTERS.items():
        family = CounterMetricFamily(f"kvkeeper_{name}", meaning, labels=["cache"])
        for cache in caches:
            family.add_metric([cache.name], read(cache))
        yield family
    for name, (meaning, label, read_parts) in _SPLIT_COUNTERS.items():
        family = CounterMetricFamily(f"kvkeeper_{name}", meaning, labels=["cache", label])
        for cache in caches:
            for part, count in read_parts(cache).items():
                family.add_metric([cache.name, part.lower()], count)
        yield family


def _timings(caches: list[Cache]) -> Metric:
    family = HistogramMetricFamily(
        "kvkeeper_step_phase_seconds", "Time in each phase of a step.", labels=["cache", "phase"]
    )
    for cache in caches:
        for phase in _PHASES:
            timings = getattr(cache.stats, phase)
            buckets: list[Any] = list(zip(_BOUNDS, accumulate(timings.counts.copy()), strict=True))
            family.add_metric([cache.name, phase], buckets, timings.total_seconds)
    return family


def metrics_of(registry: Registry, denials: Mapping[str, int]) -> CollectorRegistry:
    metrics = CollectorRegistry()
    metrics.register(_Collector(registry, denials))
    ProcessCollector(registry=metrics)
    return metrics
