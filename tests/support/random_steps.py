"""Random configs, and a careless scheduler: the reference decides which of its steps are sound."""

from kvkeeper.client import Embedding, Step
from kvkeeper.v1 import config_pb2 as pb
from tests.support import harness
from tests.support.reference import block_index, blocks_for, is_attention, moves_state

BACKENDS = "flash_attn", "flashinfer", "flex", "state", "mamba2", "gdn"
MODES = (pb.STATE_MODE_ALIGNED,) * 3 + (pb.STATE_MODE_PER_REQUEST, pb.STATE_MODE_EXTERNAL)
LAYOUTS = "flash_attn_nhd", "flash_attn_hnd", "flashinfer_nhd", "flashinfer_hnd", "vllm_blhnc"


def random_config(rng, backends):
    drafts, ranks, interleave = (
        rng.choice([0, 2, 3, 5]),
        rng.choice([1, 1, 2, 3]),
        rng.choice([1, 2]),
    )
    groups = []
    for index, backend in enumerate(backends):
        layers = [f"layer{index}.{i}" for i in range(rng.randint(1, 2))]
        if backend in BACKENDS[:3]:
            page = rng.choice([2, 4])
            spec = {"window": rng.choice([0, 0, 1, 5, 12]), "kernel_block_size": page}
            spec |= {"dtype": rng.choice(["float16", "float32"]), "head_size": 2}
            groups.append(harness.attention(layers, page * rng.randint(1, 3), backend, **spec))
            continue
        spec = {"mode": rng.choice(MODES), "chunk_size": rng.choice([2, 5])}
        groups.append(harness.recurrent(layers, rng.choice([2, 4, 7]), backend, drafts, **spec))
        if rng.random() < 0.4:
            conv = groups[-1].recurrent.states[0]
            conv.shape.reverse()
            conv.kind = pb.STATE_KIND_CONV_TRANSPOSED
    thresholds = {"decode_threshold": rng.randrange(5), "prefill_threshold": rng.randrange(12)}
    return harness.config(
        *groups,
        num_blocks=100 * len(groups),
        max_requests=5,
        max_batch_tokens=40,
        max_model_len=rng.choice([29, 48]),
        max_drafts=drafts,
        graph_sizes=rng.choice([[], [2, 4, 8, 24]]),
        layout=rng.choice(LAYOUTS),
        context_parallel={
            "decode_ranks": ranks,
            "rank": rng.randrange(ranks),
            "interleave": interleave,
        },
        micro_batching={"parts": rng.choice([1, 2, 3]), **thresholds},
    )


def _held(config, request, index):
    """The blocks that a request still needs. The others may go to anyone."""
    group = config.groups[index]
    if is_attention(group):
        window = group.attention.window or config.max_model_len
        oldest = block_index(config, group, request.computed - window + 2)
    else:
        oldest = min(request.state_index[index], block_index(config, group, request.computed + 1))
    return request.blocks[index][max(oldest, 0) :]


def random_step(rng, reference):
    config, live, limit = reference.config, reference.requests, reference.config.max_model_len
    groups, has_state = range(len(config.groups)), any(map(moves_state, config.groups))
    held = [[b for r in live.values() for b in _held(config, r, g)] for g in groups]
    free = list(set(range(1, config.num_blocks)).difference(*held))
    rng.shuffle(free)

    def take(count):
        return [free.pop() if free else 0 for _ in range(count)]

    purge = rng.random() < 0.04  # So that small batches follow large ones.
    release = [i for i, r in live.items() if purge or r.computed == limit or rng.random() < 0.05]
    computed = {id_: r.computed for id_, r in live.items() if id_ not in release}
    admit, blocks = {}, {}
    for id_ in rng.sample("abcdefg", rng.choice([0, 0, 1, 1, 3])):
        if rng.random() < 0.2 if id_ in computed else len(computed) < config.max_requests:
            admit[id_] = computed[id_] = rng.choice([0, 0, 12, 24, rng.randrange(limit)])
            blocks[id_] = []
            for g, group in enumerate(config.groups):
                count = max(block_index(config, group, admit[id_]), 0)
                # A prefix is other requests' blocks, at any block indices.
                others = sorted(set(held[g]) - {0})
                shared = rng.sample(others, min(len(others), rng.randint(0, count)))
                hit = shared + take(count - len(shared)) if is_attention(group) else [0] * count
                blocks[id_].append(hit)

    tokens, drafts, positions, embeddings = {}, {}, {}, []
    keep_order, lookahead = rng.random() < 0.2, rng.choice([0, 0, 0, 3])
    decode_chance, room = rng.choice([0.5, 0.8, 1]), config.max_batch_tokens * (rng.random() > 0.05)
    for id_ in rng.sample(sorted(computed), len(computed)):
        first = computed[id_]
        if not room or rng.random() < 0.15:
            continue
        if rng.random() < 0.08:
            positions[id_] = first = first if has_state else max(first - rng.randrange(9), 0)
        most, is_decode = min(room, limit - first), first and rng.random() < decode_chance
        count = 1 if is_decode else rng.randint(1, min(most, rng.choice([4, 20])))
        if (is_decode and not keep_order) or not has_state:
            drafts[id_] = min(
                rng.choice([0, config.max_drafts, rng.randint(0, config.max_drafts)]), most - count
            )
        tokens[id_] = count = count + drafts.get(id_, 0)
        room -= count
        more = blocks.setdefault(id_, [[] for _ in groups])
        for g, group in enumerate(config.groups):
            end = min(first + count + lookahead + rng.choice([0, 0, 0, 6]), limit)
            has = len(more[g] if id_ in admit else live[id_].blocks[g])
            more[g] += take(blocks_for(config, group, end) - has)
        if rng.random() < 0.2:
            edges = sorted(min(max(first + rng.randint(-3, 9), 0), limit) for _ in range(4))
            embeddings += [Embedding(id_, edges[i], edges[i + 1] - edges[i]) for i in (0, 2)]

    def sometimes(value, otherwise=()):
        return value if rng.random() < 0.15 else otherwise

    total, fresh = sum(tokens.values()), [b for r in blocks.values() for g in r for b in g if b]
    spare = rng.sample(sorted({*fresh[:2], *take(4), 1, 2} - {0}), 2)
    points = [rng.randint(0, total) for _ in range(rng.randrange(config.micro_batching.parts))]
    return Step(
        tokens,
        admit=admit,
        blocks=blocks,
        release=release,
        drafts=drafts,
        positions=positions,
        keep_order=keep_order,
        lookahead=lookahead,
        writes=sometimes(take(2)),
        zero=sometimes(spare[: rng.randint(1, 2)] * 2),
        copies=sometimes([(rng.randrange(config.num_blocks), target) for target in spare]),
        embeddings=embeddings,
        padded_tokens=sometimes(rng.randint(total, config.max_batch_tokens), 0),
        padded_requests=sometimes(rng.randint(len(tokens), config.max_requests), 0),
        split_points=sometimes(sorted(points)),
    )


def spoiled(rng, step, config):
    """The step with one thing changed, most often for the worse."""
    id_ = rng.choice([*step.tokens] or ["a"])
    lists = [list(ids) for ids in step.blocks.get(id_, [[] for _ in config.groups])]
    used = [block for row in step.blocks.values() for ids in row for block in ids]
    block = rng.choice([0, -1, config.num_blocks, *rng.sample(used, min(len(used), 3))])
    for ids in rng.sample(lists, min(len(lists), 1)):
        ids[-1:] = rng.choice([[], [block], [block], [block] * 40])
    number = rng.choice(
        [-2, 0, 1, 7, config.max_batch_tokens + 1, config.max_model_len + 1, 2**31 - 1]
    )
    if rng.random() < 0.4:
        return step._replace(blocks={**step.blocks, id_: lists})
    changes = {
        "tokens": {**step.tokens, rng.choice([id_, id_, "stranger"]): number},
        "admit": {**step.admit, rng.choice([id_, "stranger"]): number},
        "release": [*step.release, id_],
        "drafts": {**step.drafts, id_: number} if step.tokens else {},
        "positions": {id_: number} if step.tokens else {},
        "lookahead": abs(number),
        "writes": [block],
        "zero": [block],
        "copies": rng.choice([[(1, block)], [(block, 1)], [(1, 2), (2, 3)], [(1, 3), (2, 3)]]),
        "embeddings": [*step.embeddings, Embedding(id_, rng.choice([0, number]), number)],
        "padded_tokens": abs(number),
        "padded_requests": abs(number),
        "split_points": rng.choice([[number], [3, 2], [1, 2, 3]]),
    }
    name = rng.choice(list(changes))
    return step._replace(**{name: changes[name]})
