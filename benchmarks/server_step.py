"""The server's own time for a step, from received bytes to a ready frame, without any socket."""

import itertools
from contextlib import closing

from benchmarks.decoding import cache_config, decode_steps
from benchmarks.inline import InlineCache
from benchmarks.timing import Spread, now, show, verdict
from kvkeeper.kernels.footprint import bookkeeping_bytes, overhead_bytes


def step_time(config, steps=1500, check_only=False):
    """The check is the part of a step that decides the state moves."""
    signalled, seconds = [], []
    with closing(InlineCache(config, on_frame=lambda _: signalled.append(now()))) as inline:
        checks = inline.cache.stats.check
        for step in itertools.islice(decode_steps(config), steps):
            request = inline.encode(step)
            checked, began = checks.total_seconds, now()
            inline.submit(request)
            if step.tokens:
                inline.complete()
                seconds.append(
                    checks.total_seconds - checked if check_only else signalled[-1] - began
                )
    return Spread.of(seconds)


def run(round_trip):
    configs = cache_config(256, 2048), cache_config(256, 2048, 48, state_groups=3)
    dense, hybrid = map(step_time, configs)
    without, with_states = (step_time(config, check_only=True).median for config in configs)
    deciding, floor = with_states - without, round_trip.median
    show(
        "The server's step, 256 decodes",
        ("", "Time", "Of gRPC's round trip", "Target", ""),
        [
            ("gRPC's bare stream round trip", round_trip),
            (
                "Dense",
                dense,
                f"{dense.median / floor:.0%}",
                "25%",
                verdict(dense.median <= floor / 4),
            ),
            ("Hybrid, with 48 state moves", hybrid, f"{hybrid.median / floor:.0%}"),
            (
                "Deciding them, for 36 layers",
                f"{deciding:.0f} µs",
                f"{deciding / floor:.0%}",
                "10%",
                verdict(deciding <= floor / 10),
            ),
        ],
    )

    rows = []
    for name, small, large, most in (
        ("4 to 128 layers", cache_config(256, 2048, 4), cache_config(256, 2048, 128), 1.5),
        ("2k to 128k context", cache_config(256, 2048), cache_config(256, 131072), 1.5),
        ("256 to 2,560 requests", cache_config(256, 2048), cache_config(2560, 2048), 10),
    ):
        before, after = step_time(small), step_time(large)
        growth = after.median / before.median
        rows.append((name, before, after, f"{growth:.2f}x", f"{most}x", verdict(growth <= most)))
    before, after = (overhead_bytes(c) + bookkeeping_bytes(c) for c in (small, large))
    sizes = f"{before / 2**20:.1f} MiB", f"{after / 2**20:.1f} MiB", f"{after / before:.2f}x"
    rows.append(("The same, memory", *sizes, "10x", verdict(after <= 10 * before)))
    show("How it grows", ("", "From", "To", "Growth", "Target", ""), rows)

    variants = {
        **{name: {"backends": (name, "")} for name in ("flash_attn", "flashinfer", "flex")},
        **{name: {"backends": ("", name), "state_groups": 3} for name in ("mamba2", "gdn")},
        "2 micro-batches": {"micro_batching": {"parts": 2}},
    }
    sizes = (8, 2048), (256, 2048), (64, 131072)
    show(
        "By back end",
        ("", *(f"{requests} requests of {context >> 10}k" for requests, context in sizes)),
        [
            (name, *(step_time(cache_config(*size, **options), 300) for size in sizes))
            for name, options in variants.items()
        ],
    )
