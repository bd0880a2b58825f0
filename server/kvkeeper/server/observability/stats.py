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
    prefix_hit_tokens: int = 0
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

    def count_step(
        self, tokens: int, decode_tokens: int, hit_tokens: int, times: tuple[float, float, float]
    ) -> None:
        began, validated, built = times
        self.steps += 1
        self.decode_tokens += decode_tokens
        self.prefill_tokens += tokens - decode_tokens
        self.prefix_hit_tokens += hit_tokens
        self.check.add(validated - began)
        self.frame.add(built - validated)

    def count_moves(self, nbytes: int, seconds: float | None = None) -> None:
        """The server does not know the time of moves that a worker launches."""
        self.bytes_moved += nbytes
        if seconds is not None:
            self.moves.add(seconds)

    def count_untrue_entries(self, count: int) -> None:
        self.untrue_entries += count

    def count_refusal(self, code_name: str) -> None:
        self.refusals[code_name] += 1

    def count_recovery(self, cause: str) -> None:
        self.recoveries[cause] += 1
