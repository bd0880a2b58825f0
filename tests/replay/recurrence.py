"""Runs the toy model through a scenario, and checks every read and every completed block.

A trace has no tokens. So each token is an unknown of its own, and a prefix hit says that some
unknowns are equal: the request's and those that its blocks were computed from.
"""

import itertools

from kvkeeper.config.geometry import is_attention, tokens_per_block
from tests.replay.trace import rank_configs, with_rows


def check_recurrence(stage, header, lines):
    """Returns how many completed blocks it has checked."""
    checked = 0
    with stage.cache(rank_configs(header, lines)) as scheduler:
        script, solution = _script(scheduler.config, lines)

        def solved(unknowns):
            return [solution[unknown] for unknown in unknowns]

        for step, accepted, sequences, completed in script:
            if not step.tokens:
                scheduler.run(step)
                continue
            stage.run(scheduler, step, "run_toy", accepted, list(map(solved, sequences)))
            if completed:
                stage.ask("check_blocks", [(*key, solved(t)) for key, t in completed.items()])
            checked += len(completed)
    return checked


def _script(config, lines):
    """For each step: itself, the accepted counts, the sequences and the blocks that it completes.
    Then a token for each unknown.
    """
    unknowns, equal_to = itertools.count(), {}
    script, known, prefixes = [], {}, {}

    def root(unknown):
        while unknown in equal_to:
            unknown = equal_to[unknown]
        return unknown

    for line, step, rows in with_rows(lines):
        known |= {id_: list(itertools.islice(unknowns, n)) for id_, n in step.admit.items()}
        sequences, completed = [], {}
        for id_, count in step.tokens.items():
            first = len(known[id_])
            sequences.append(known[id_] + list(itertools.islice(unknowns, count)))
            certain = first + count - step.drafts.get(id_, 0)
            known[id_] = tokens = sequences[-1][: certain + line["accepted"][id_] - 1]
            for key, end in _blocks_ending(config, rows[id_], first, certain, len(tokens)):
                completed[key] = tokens[:end]
        prefixes |= completed
        for id_, hit in step.admit.items():
            for key, _ in _blocks_ending(config, rows[id_], 0, hit, hit):
                for pair in zip(known[id_], prefixes.get(key, ()), strict=False):
                    low, high = sorted(map(root, pair))
                    if low != high:
                        equal_to[high] = low
        script.append((step, [line["accepted"][id_] for id_ in step.tokens], sequences, completed))
    return script, [root(unknown) for unknown in range(next(unknowns))]


def _blocks_ending(config, row, first, certain, last):
    """Yields ((group, block), tokens) for the blocks that a run from `first` to `last` completes.
    A run leaves no recurrent state before its last certain token.
    """
    for index, (group, blocks) in enumerate(zip(config.groups, row, strict=True)):
        span = tokens_per_block(config, group)
        ends = range(first // span * span + span, last + 1, span)
        for end in ends if is_attention(group) else ends[-1:]:
            if is_attention(group) or end >= certain:
                yield (index, blocks[end // span - 1]), end
