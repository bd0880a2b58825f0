"""Counts what the batcher does, and checks that a failure costs no cached block."""

import secrets
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from kvkeeper.client import IndexEntry, Ranks, Step, StepResult
from kvkeeper.client.batcher import Batch, Batcher, Output
from kvkeeper.client.step import Index
from kvkeeper.config.geometry import is_attention


class AuditedBatcher(Batcher):
    """It judges by the servers' index and the steps alone, not by the allocator's books."""

    def __init__(self, ranks: Ranks, reached: Mapping[str, int]) -> None:
        """`reached` has the progress that a lost server cannot report."""
        # The drafts are placeholders: the worker guesses them.
        super().__init__(ranks.config, drafter=lambda _, most: [0] * most)
        self._tally: Counter[str] = Counter()
        self._reported: Counter[str] = Counter()
        self._start({r.id: r.num_computed_tokens for r in ranks.requests()} | dict(reached), ())

    def _start(self, reached: dict[str, int], index: Iterable[IndexEntry]) -> Index:
        index = index if isinstance(index, Index) else Index(index)
        self.attempt = secrets.randbits(48)
        self._interrupted, self._index = reached, index
        self._cached = {entry.block: entry for entry in index}
        """What the cache held after the failure, less what has been overwritten since."""
        return index

    def reached(self) -> dict[str, int]:
        """How far each running request has been scheduled."""
        running = {id_: r.allocation.low for id_, r in self.requests.items() if r.allocation}
        return running | self._interrupted

    def new_counts(self) -> dict[str, int]:
        """Those since the last call."""
        self._tally["prefix_hits"] = self.counts.prefix_hit_tokens
        self._tally["preemptions"] = self.counts.preemptions
        before, self._reported = self._reported, self._tally.copy()
        return self._tally - before

    def recover(self, safe_tokens: Mapping[str, int], index: Iterable[IndexEntry]) -> list[Output]:
        return super().recover(safe_tokens, self._start(self.reached(), index))

    def adopt(self, index: Iterable[IndexEntry], live: Iterable[str]) -> None:
        super().adopt(self._start(self.reached(), index), live)

    def schedule(self, budget: int | None = None) -> Batch | None:
        if batch := super().schedule(budget):
            self._audit(batch.step)
            self._tally["drafts"] += sum(batch.step.drafts.values())
        return batch

    def complete(
        self,
        result: StepResult,
        samples: Sequence[Sequence[int]],
        drafts: Sequence[Sequence[int]] = (),
    ) -> list[Output]:
        self._tally["steps"] += 1
        self._tally["accepted"] += sum(count - 1 for count in result.accepted.values())
        return super().complete(result, samples, drafts)

    def _audit(self, step: Step) -> None:
        if self._index.current_generation() != self._index.generation:
            self._cached.clear()
        size = self._config.groups[0].block_size
        for id_ in step.tokens:
            start = step.admit.get(id_, 0)
            if id_ in step.admit:
                self._tally["wasted"] += max(self._cached_tokens(id_, size) - start, 0)
                if reached := self._interrupted.pop(id_, 0):
                    self._tally["kept"] += min(start, reached)
                    self._tally["recomputed"] += max(reached - start, 0)
            for row in step.blocks.get(id_, ()):
                for block in row[start // size :]:
                    self._cached.pop(block, None)

    def _cached_tokens(self, request_id: str, size: int) -> int:
        """The longest prefix with all its keys and values cached, and the states at its end."""
        prefix, groups = self.requests[request_id].prefix, self._config.groups
        cached = {(entry.group, entry.hash) for entry in self._cached.values()}
        longest = 0
        for count, key in enumerate(prefix.hashes(size, 0, (len(prefix.tokens) - 1) // size), 1):
            missing = [group for i, group in enumerate(groups) if (i, key) not in cached]
            if any(map(is_attention, missing)):
                break
            if not missing:
                longest = count * size
        return longest
