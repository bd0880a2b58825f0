"""The longest prefix that every group has cached."""

from collections.abc import Sequence
from typing import NamedTuple

from kvkeeper.client.allocator.cached import CachedBlocks
from kvkeeper.client.allocator.groups import GroupRule
from kvkeeper.client.allocator.prefix import Prefix
from kvkeeper.kernels.rules import first_needed_block


class Hit(NamedTuple):
    length: int
    rows: list[list[int]]
    """One per group, with the null block in place of those that are no longer needed."""
    shared: int
    """The hit of the full-attention groups alone. Earlier requests had the same tokens so far."""


def find_hit(
    cached: CachedBlocks, rules: Sequence[GroupRule], prefix: Prefix, alignment: int
) -> Hit:
    # The last token always runs, since its logits are not cached.
    length = max(len(prefix.tokens) - 1, 0) // alignment * alignment
    rows: dict[int, list[int]] = {}
    for rule in rules:
        if not rule.window:
            size = rule.tokens_per_block
            run = cached.find_run(rule.index, prefix.hashes(size, 0, length // size))
            rows[rule.index], length = run, len(run) * size // alignment * alignment
    shared = length if rows else 0
    if not length:
        return Hit(0, [[] for _ in rules], 0)

    # A shorter hit needs other blocks of a window, so repeat until all groups agree.
    agreed = None
    while length != agreed:
        agreed = length
        for rule in rules:
            if rule.window:
                rows[rule.index] = row = _last_whole_window(cached, rule, prefix, length, alignment)
                length = len(row) * rule.tokens_per_block
    return Hit(length, [rows[r.index][: length // r.tokens_per_block] for r in rules], shared)


def _last_whole_window(
    cached: CachedBlocks, rule: GroupRule, prefix: Prefix, length: int, alignment: int
) -> list[int]:
    """The row for the last boundary up to `length` at which the group has its whole window."""
    size, window = rule.tokens_per_block, rule.window
    stop, stride = length // size, alignment // size
    first = first_needed_block(length, window, size)
    run = cached.find_run(rule.index, prefix.hashes(size, first, stop))
    if len(run) == stop - first:
        return [0] * first + run
    blocks = cached.find(rule.index, prefix.hashes(size, 0, stop))
    while stop:
        if not blocks[stop - 1]:  # This is the usual miss, and needs no window.
            stop -= stride
            continue
        first = first_needed_block(stop * size, window, size)
        if 0 not in (run := blocks[first:stop]):
            return [0] * first + run
        stop = (first + run.index(0)) // stride * stride
    return []
