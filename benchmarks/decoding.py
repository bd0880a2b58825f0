"""A steady stream of decode steps, with no scheduler behind it."""

import itertools
import random

from kvkeeper.client import Attention, CacheConfig, Group, Recurrent, State, Step
from kvkeeper.config.resolve import resolve
from kvkeeper.v1.config_pb2 import STATE_KIND_CONV, STATE_KIND_TEMPORAL

BLOCK_SIZE = 16
MOST_STEPS = 4096
_OWN_BLOCKS = 4
"""Per request and group. No forward pass runs, so a request takes them in turn."""


def cache_config(requests, context, layers=32, state_groups=0, backends=("", ""), **fields):
    """Pages are tiny: what is measured does not depend on their size."""
    states = [
        State(shape=[3, 4], dtype="float32", kind=STATE_KIND_CONV),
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
        "num_blocks": 2 + requests * len(groups) * _OWN_BLOCKS,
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
    firsts = itertools.count(2, _OWN_BLOCKS)
    own = {id_: [next(firsts) for _ in config.groups] for id_ in lengths}

    def blocks_at(id_, column):
        return [[first + column % _OWN_BLOCKS] for first in own[id_]]

    rows = {}
    for id_, length in lengths.items():
        last = (length - 1) // BLOCK_SIZE
        rows[id_] = [[1] * last + block for block in blocks_at(id_, last)]
    yield Step(admit=lengths, blocks=rows)
    for step in range(MOST_STEPS):
        blocks = {
            id_: blocks_at(id_, (length + step) // BLOCK_SIZE)
            for id_, length in lengths.items()
            if (length + step) % BLOCK_SIZE == 0
        }
        yield Step(dict.fromkeys(lengths, 1), blocks=blocks)
