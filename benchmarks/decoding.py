"""A steady stream of decode steps, with no scheduler behind it."""

import itertools
import random

from kvkeeper.client import Attention, CacheConfig, Group, Recurrent, State, Step
from kvkeeper.config.geometry import is_attention
from kvkeeper.config.resolve import resolve
from kvkeeper.v1.config_pb2 import STATE_KIND_CONV, STATE_KIND_TEMPORAL

BLOCK_SIZE = 16
MOST_STEPS = 4096
_OWN_BLOCKS = 4
"""Per request and group, and one more per draft. No forward pass runs, so they take turns."""
ACCEPTED = 2
"""What the worker must report for every request, in a cache with drafts."""


def cache_config(requests, context, layers=32, state_groups=0, backends=("", ""), **fields):
    """Pages are tiny: what is measured does not depend on their size."""
    drafts = fields.get("max_drafts", 0)
    states = [
        State(shape=[3 + drafts, 4], dtype="float32", kind=STATE_KIND_CONV),
        State(shape=[4], dtype="float32", kind=STATE_KIND_TEMPORAL),
    ]
    attention = Attention(num_kv_heads=1, head_size=2, dtype="bfloat16")
    kinds = [{"attention": attention, "backend": backends[0]}]
    kinds += [{"recurrent": Recurrent(states=states), "backend": backends[1]}] * state_groups
    groups = [
        Group(layers=[f"{g}.{i}" for i in range(layers // len(kinds))], **kind)
        for g, kind in enumerate(kinds)
    ]
    shape = {
        "num_blocks": 2 + requests * len(groups) * (_OWN_BLOCKS + drafts),
        "max_requests": requests,
        "max_model_len": context + MOST_STEPS,
    }
    return resolve(CacheConfig(groups=groups, **shape, **fields))


def decode_steps(config, seed=0):
    """The first step admits the requests, at lengths from half the context to all of it."""
    draw, context = random.Random(seed), config.max_model_len - MOST_STEPS
    lengths = {
        f"request-{i}": draw.randint(context // 2, context) for i in range(config.max_requests)
    }
    drafts = config.max_drafts
    firsts = itertools.count(2, _OWN_BLOCKS + drafts)
    own = {id_: [next(firsts) for _ in config.groups] for id_ in lengths}
    # A recurrent row has a further block for each draft.
    further = [0 if is_attention(group) else drafts for group in config.groups]

    def blocks_at(id_, index):
        return [
            [first + (index + more) % (_OWN_BLOCKS + drafts)]
            for first, more in zip(own[id_], further, strict=True)
        ]

    rows, last = {}, {id_: (length - 1) // BLOCK_SIZE for id_, length in lengths.items()}
    for id_, index in last.items():
        rows[id_] = [
            [1] * index + [first + (index + i) % (_OWN_BLOCKS + drafts) for i in range(1 + more)]
            for first, more in zip(own[id_], further, strict=True)
        ]
    yield Step(admit=lengths, blocks=rows)
    tokens, drafted = dict.fromkeys(lengths, 1 + drafts), dict.fromkeys(lengths, drafts)
    for done in range(0, MOST_STEPS - drafts, ACCEPTED if drafts else 1):
        indices = {id_: (length + done + drafts) // BLOCK_SIZE for id_, length in lengths.items()}
        blocks = {id_: blocks_at(id_, at) for id_, at in indices.items() if at > last[id_]}
        last = indices
        yield Step(tokens, blocks=blocks, drafts=drafted if drafts else {})
