"""A cache's running totals. Plain numbers, so that counting costs a step almost nothing."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

BUCKET_SECONDS = tuple(
    float(f"{digits}e{power}") for power in range(-6, 1) for digits in (1, 2.5, 5)
)


class Timings:
    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKET_SECONDS) + 1)
        """Per bucket, not cumulative. The last is for anything longer."""
        self.total_seconds = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKET_SECONDS, seconds)] += 1
        self.total_seconds += seconds


@dataclass
class Stats:
    steps: int = 0
    prefill_tokens: int = 0
    decode_tokens: int = 0
    bytes_moved: int = 0
    untrue_entries: int = 0
    refusals: Counter[str] = field(default_factory=Counter)
    """By the name of the status code."""
    recoveries: Counter[str] = field(default_factory=Counter)
    """Ended epochs, by cause."""
    check: Timings = field(default_factory=Timings)
    frame: Timings = field(default_factory=Timings)
    moves: Timings = field(default_factory=Timings)
    worker: Timings = field(default_factory=Timings)
    """From when a worker could start on a frame until it is done."""
