"""Grows, hashes and trims the rows of requests."""

from functools import partial
from itertools import repeat
from math import gcd, lcm

import numpy as np

from kvkeeper.client.allocator.allocation import Allocation
from kvkeeper.client.allocator.groups import GroupRule, group_rule
from kvkeeper.client.allocator.lookup import Hit, find_hit
from kvkeeper.client.allocator.pool import BlockPool
from kvkeeper.client.allocator.prefix import Prefix
from kvkeeper.client.index.table import EntryTable, check_entries
from kvkeeper.client.step import IndexEntry
from kvkeeper.config.geometry import ceil_div
from kvkeeper.kernels.rules import first_needed_block
from kvkeeper.v1.config_pb2 import CacheConfig
from kvkeeper.v1.errors import InvalidArgument

# This is several times faster than calling the class, whose __new__ is written in Python.
_entry_from_tuple = partial(tuple.__new__, IndexEntry)


class Rows:
    """Applies every group's rule to one request at a time. It knows nothing of steps in flight."""

    def __init__(self, config: CacheConfig, lookahead: int, reads_ahead: bool) -> None:
        self.rules = rules = [group_rule(config, i, lookahead) for i in range(len(config.groups))]
        self.pool = BlockPool(config.num_blocks, len(rules))
        self.caching = bool(rules) and all(rule.cacheable for rule in rules)
        self.recurrent = [rule for rule in rules if rule.recurrent]
        self._attention = [rule for rule in rules if not rule.recurrent]
        self._windowed = [rule for rule in rules if rule.window]
        self._least_state_size = min((rule.tokens_per_block for rule in self.recurrent), default=0)
        self._max_model_len = config.max_model_len
        self._num_blocks = config.num_blocks
        sizes = (
            [rule.tokens_per_block for rule in rules] if self.caching else [config.max_model_len]
        )
        self.unit = gcd(*sizes)
        """Tokens per hash."""
        self.alignment = lcm(*sizes)
        """A prefix hit is a multiple of this."""
        self.tokens_ahead = int(reads_ahead)
        """How many tokens past a block's end its contents depend on."""

    def trust_only(self, table: EntryTable, kept: list[int]) -> None:
        """Forgets every entry but those of the table, and those that the `kept` blocks have."""
        num_groups, num_blocks = len(self.rules), self._num_blocks
        if len(table.places) > num_blocks or table.groups.max(initial=-1) >= num_groups:
            blocks = np.flatnonzero(table.places)
            check_entries(table.groups[blocks], blocks, num_groups, num_blocks)
        self.pool.replace_entries(table, kept)

    def hold_hit(self, prefix: Prefix) -> Hit:
        if not self.caching:
            return Hit(0, [[] for _ in self.rules], 0)
        hit = find_hit(self.pool.cached, self.rules, prefix, self.alignment)
        if not hit.length:
            return hit
        for rule, row in zip(self.rules, hit.rows, strict=True):
            self.pool.share(
                row[first_needed_block(hit.length, rule.window, rule.tokens_per_block) :]
            )
        return hit

    def grow(self, allocation: Allocation, tokens: int, drafts: int) -> list[list[int]] | None:
        """Appends the blocks that a step can need, and returns them. None if too few are free."""
        end = allocation.high + tokens
        if end > self._max_model_len:
            raise InvalidArgument(
                f"request {allocation.id!r} could reach {end} tokens, "
                f"past max_model_len = {self._max_model_len}"
            )
        # States are written from the block of the last token that is no draft. So a long chunk
        # needs no state blocks before that one.
        last_sure = allocation.low + tokens - drafts - 1
        wanted = []
        needed = 0
        for rule, row in zip(self.rules, allocation.rows, strict=True):
            start, stop = len(row), rule.row_length(end)
            if rule.recurrent and last_sure // rule.tokens_per_block > start:
                start = last_sure // rule.tokens_per_block
            count = stop - start if stop > start else 0
            wanted.append((rule, row, start - len(row), count))
            needed += count
        if needed > self.pool.num_free:
            return None
        appended = []
        capacity = self._max_model_len
        for rule, row, skipped, count in wanted:
            blocks = [0] * skipped + self.pool.take(count) if count else []
            row += blocks
            appended.append(blocks)
            capacity = min(capacity, rule.capacity(len(row)))
        allocation.capacity = capacity
        return appended

    def record(self, allocation: Allocation, sure: int, state_at: int) -> list[IndexEntry]:
        """Caches the attention blocks that `sure` tokens fill, and any state at `state_at`."""
        known = len(allocation.prefix.tokens) - self.tokens_ahead
        sure = min(sure, known) // self.unit * self.unit
        entries: list[IndexEntry] = []
        if sure > allocation.published:
            for rule in self._attention:
                size = rule.tokens_per_block
                start = allocation.published // size
                if rule.window:  # A block may have left the window before its tokens were known.
                    start = max(start, first_needed_block(allocation.trimmed, rule.window, size))
                if start < sure // size:
                    self._cache(allocation, rule, start, sure // size, entries)
            allocation.published = sure
        if 0 < state_at <= known and state_at % self.alignment == 0:
            for rule in self.recurrent:
                block_index = state_at // rule.tokens_per_block - 1
                if not self.pool.cached.is_cached[allocation.rows[rule.index][block_index]]:
                    self._cache(allocation, rule, block_index, block_index + 1, entries)
        return entries

    def state_left(self, verified: int, computed: int) -> int:
        """The boundary whose state a step leaves in every group, or 0.

        The step has `verified` tokens before its drafts, and `computed` with the accepted ones.
        Of the boundaries that it passes from there, only a group's last gets a state.
        """
        boundary = computed // self.alignment * self.alignment
        return boundary if verified <= boundary > computed - self._least_state_size else 0

    def trim(self, allocation: Allocation) -> None:
        """Gives back the blocks that no step after the answered ones can read."""
        computed = allocation.computed
        review = (computed // self.unit + 1) * self.unit
        for rule in self._windowed:
            row = allocation.rows[rule.index]
            start = first_needed_block(allocation.trimmed, rule.window, rule.tokens_per_block)
            stop = first_needed_block(computed, rule.window, rule.tokens_per_block)
            if start < stop:
                self.pool.give_back(row[start:stop])
                row[start:stop] = repeat(0, stop - start)
            review = min(review, rule.last_use(stop))
        allocation.trimmed = computed
        allocation.next_review = review

    def rewind(self, allocation: Allocation) -> None:
        """Forgets the unanswered steps of a request whose answered work is intact."""
        for rule, row in zip(self.rules, allocation.rows, strict=True):
            keep = ceil_div(allocation.computed, rule.tokens_per_block)
            if len(row) > keep:
                self.pool.give_back(row[keep:])
                del row[keep:]
        allocation.low = allocation.high = allocation.computed
        allocation.published = min(
            allocation.published, allocation.computed // self.unit * self.unit
        )
        allocation.capacity = 0

    def drop(self, allocation: Allocation) -> None:
        for row in allocation.rows:
            self.pool.give_back(row)
            row.clear()

    def _cache(
        self, allocation: Allocation, rule: GroupRule, start: int, stop: int, out: list[IndexEntry]
    ) -> None:
        """Makes a run of a row available for hits, and appends its entries to `out`."""
        group, size = rule.index, rule.tokens_per_block
        blocks = allocation.rows[group][start:stop]
        ends = range((start + 1) * size, (stop + 1) * size, size)
        hashes = allocation.prefix.hashes(size, start, stop)
        out += map(_entry_from_tuple, zip(repeat(group), blocks, ends, hashes))
        self.pool.cached.add(group, blocks, ends, hashes)
