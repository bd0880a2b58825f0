"""Counts what the batcher does, and checks that a failure costs no cached block."""

import secrets
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from kvkeeper.client import IndexEntry, Ranks, Step, StepResult
from kvkeeper.client.batcher import Batch, Batcher, Output
from kvkeeper.client.index.snapshot import Index, as_index
from kvkeeper.config.geometry import is_attention


class AuditedBatcher(Batcher):
    """It judges by the servers' index and the steps alone, not by the allocator's own state."""

    def __init__(self, ranks: Ranks, reached: Mapping[str, int]) -> None:
        """`reached` has the progress that a lost server cannot report."""
        # The drafts are placeholders: the worker guesses them.
        super().__init__(ranks.config, drafter=lambda _, most: [0] * most)
        self._totals: Counter[str] = Counter()
        self._reported: Counter[str] = Counter()
        self._start({r.id: r.num_computed_tokens for r in ranks.requests()} | dict(reached), ())

    def _start(self, reached: dict[str, int], index: Iterable[IndexEntry]) -> Index:
        index = as_index(index)
        self.attempt = secrets.randbits(48)
        self._interrupted, self._index = reached, index
        self._is_cached = index.table.places != 0
        """Whether each block had an entry after the failure, and has not been written since."""
        return index

    def reached(self) -> dict[str, int]:
        """How far each running request has been scheduled."""
        running = {id_: r.allocation.low for id_, r in self.requests.items() if r.allocation}
        return running | self._interrupted

    def new_counts(self) -> dict[str, int]:
        """What has been counted since the last call."""
        self._totals["prefix_hits"] = self.counts.prefix_hit_tokens
        self._totals["preemptions"] = self.counts.preemptions
        before, self._reported = self._reported, self._totals.copy()
        return self._totals - before

    def recover(self, safe_tokens: Mapping[str, int], index: Iterable[IndexEntry]) -> list[Output]:
        return super().recover(safe_tokens, self._start(self.reached(), index))

    def adopt(self, index: Iterable[IndexEntry], live: Iterable[str]) -> None:
        super().adopt(self._start(self.reached(), index), live)

    def schedule(self, budget: int | None = None) -> Batch | None:
        if batch := super().schedule(budget):
            self._audit(batch.step)
            self._totals["drafts"] += sum(batch.step.drafts.values())
        return batch

    def complete(
        self,
        result: StepResult,
        samples: Sequence[Sequence[int]],
        drafts: Sequence[Sequence[int]] = (),
    ) -> list[Output]:
        self._totals["steps"] += 1
        self._totals["accepted"] += sum(count - 1 for count in result.accepted.values())
        return super().complete(result, samples, drafts)

    def _audit(self, step: Step) -> None:
        if self._index.current_generation() != self._index.generation:
            self._is_cached.fill(False)
        size = self._config.groups[0].block_size
        for id_ in step.tokens:
            start = step.admit.get(id_, 0)
            if id_ in step.admit:
                self._totals["wasted"] += max(self._cached_tokens(id_, size) - start, 0)
                if reached := self._interrupted.pop(id_, 0):
                    self._totals["kept"] += min(start, reached)
                    self._totals["recomputed"] += max(reached - start, 0)
            for row in step.blocks.get(id_, ()):
                written = [block for block in row[start // size :] if block < len(self._is_cached)]
                self._is_cached[written] = False

    def _cached_tokens(self, request_id: str, size: int) -> int:
        """The longest prefix with all its keys and values cached, and the states at its end."""
        prefix, groups = self.requests[request_id].prefix, self._config.groups
        hashes = prefix.hashes(size, 0, (len(prefix.tokens) - 1) // size)
        cached = self._entries_like(hashes)
        longest = 0
        for count, key in enumerate(hashes, 1):
            missing = [group for i, group in enumerate(groups) if (i, key) not in cached]
            if any(map(is_attention, missing)):
                break
            if not missing:
                longest = count * size
        return longest

    def _entries_like(self, hashes: list[bytes]) -> set[tuple[int, bytes]]:
        """The group and hash of each cached block whose hash starts as one of these does."""
        table = self._index.table
        starts = np.frombuffer(b"".join(key[:8] for key in hashes), np.uint64)
        is_like = self._is_cached & np.isin(table.hashes.view(np.uint64)[::4], starts)
        return set(zip(table.groups[is_like].tolist(), table.hashes[is_like].tolist(), strict=True))
