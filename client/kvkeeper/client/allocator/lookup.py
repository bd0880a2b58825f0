"""The longest prefix that every group has cached."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from kvkeeper.client.allocator.groups import GroupRule
from kvkeeper.client.allocator.pool import BlockPool
from kvkeeper.client.allocator.prefix import Prefix


class Hit(NamedTuple):
    length: int
    rows: list[list[int]]
    """One per group, with the null block in the columns that are no longer needed."""
    shared: int
    """Where this request parts from the others, as far as the full-attention groups can tell."""


def find_hit(pool: BlockPool, rules: Sequence[GroupRule], prefix: Prefix, alignment: int) -> Hit:
    # The last token always runs, since its logits are not cached.
    length = max(len(prefix.tokens) - 1, 0) // alignment * alignment
    runs: dict[int, list[int]] = {}
    for rule in rules:
        if not rule.window:
            cached = pool.cached[rule.index]
            hashes = prefix.hashes(rule.span, 0, length // rule.span)
            runs[rule.index] = run = [cached[key] for key in takewhile(cached.__contains__, hashes)]
            length = len(run) * rule.span // alignment * alignment
    shared = length if runs else 0
    if not length:
        return Hit(0, [[] for _ in rules], 0)

    # A shorter hit needs other blocks of a window, so go round until all groups agree.
    windowed = [rule for rule in rules if rule.window]
    agreed = None
    while length != agreed:
        agreed = length
        for rule in windowed:
            length = _last_whole_window(pool, rule, prefix, length, alignment)

    rows = []
    for rule in rules:
        first, stop = rule.first_column(length), length // rule.span
        if rule.window:
            cached = pool.cached[rule.index]
            rows.append([0] * first + [cached[k] for k in prefix.hashes(rule.span, first, stop)])
        else:
            rows.append(runs[rule.index][:stop])
    return Hit(length, rows, shared)


def _last_whole_window(
    pool: BlockPool, rule: GroupRule, prefix: Prefix, length: int, alignment: int
) -> int:
    """The last boundary up to `length` at which the group has every block of its window."""
    cached, stride = pool.cached[rule.index], alignment // rule.span
    hashes = prefix.hashes(rule.span, 0, length // rule.span)
    stop = len(hashes)
    while stop:
        if hashes[stop - 1] not in cached:  # The usual miss, told without the window's start.
            stop -= stride
            continue
        window = range(rule.first_column(stop * rule.span), stop)
        gap = next((column for column in window if hashes[column] not in cached), None)
        if gap is None:
            break
        stop = gap // stride * stride
    return stop * rule.span
