"""Small caches for the toy model."""

from kvkeeper.config.resolve import resolve
from kvkeeper.v1 import config_pb2 as pb


def attention(block_size=4, **options):
    spec = pb.Attention(num_kv_heads=1, head_size=4, dtype="float16", **options)
    return pb.Group(block_size=block_size, attention=spec)


def recurrent(block_size=4, mode=pb.STATE_MODE_ALIGNED, conv=pb.STATE_KIND_CONV):
    states = [
        pb.State(shape=[3, 3], dtype="bfloat16", kind=conv),
        pb.State(shape=[2, 2], dtype="float32", kind=pb.STATE_KIND_TEMPORAL),
    ]
    return pb.Group(block_size=block_size, recurrent=pb.Recurrent(states=states, mode=mode))


def toy_config(*groups, **options):
    """A resolved config. It names each group's layer, and makes room for drafts in conv windows."""
    defaults = {"num_blocks": 64, "max_requests": 6, "max_batch_tokens": 32, "max_model_len": 96}
    config = pb.CacheConfig(groups=groups, **defaults | options)
    for index, group in enumerate(config.groups):
        group.layers.append(f"layer{index}")
        for state in group.recurrent.states:
            if state.kind != pb.STATE_KIND_TEMPORAL:
                state.shape[state.kind == pb.STATE_KIND_CONV_TRANSPOSED] += config.max_drafts
    return resolve(config)


PER_REQUEST = pb.STATE_MODE_PER_REQUEST
_TRANSPOSED = pb.STATE_KIND_CONV_TRANSPOSED
_SECOND_OF_TWO = pb.ContextParallel(decode_ranks=2, rank=1, interleave=2)

CROWDED = {
    "dense": toy_config(attention(8, kernel_block_size=4), num_blocks=20, max_drafts=3),
    "windows": toy_config(
        attention(8), attention(window=10), attention(window=3), num_blocks=44, max_drafts=2
    ),
    "hybrid": toy_config(recurrent(), attention(), num_blocks=60, max_drafts=3),
    "states-only": toy_config(recurrent(conv=_TRANSPOSED), num_blocks=24, max_drafts=3),
    "drafts-past-a-block": toy_config(recurrent(2), recurrent(), num_blocks=64, max_drafts=5),
    "unequal-blocks-and-window": toy_config(
        recurrent(6), attention(4, window=9, kernel_block_size=2), num_blocks=32, max_drafts=2
    ),
    "context-parallel": toy_config(
        attention(4, kernel_block_size=2),
        attention(window=6),
        recurrent(conv=_TRANSPOSED),
        num_blocks=56,
        max_drafts=2,
        context_parallel=_SECOND_OF_TWO,
    ),
    "per-request": toy_config(
        recurrent(mode=PER_REQUEST), attention(window=7), num_blocks=24, max_drafts=3
    ),
}
"""Pairs of features, each with too few blocks for a full batch."""
