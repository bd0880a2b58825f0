"""Attention from a frame, read as each family of kernels reads it, and dense attention to compare.

`python -m tests.support.attention ADDRESS CACHE FILE` is the second context-parallel worker.
"""

import sys
from datetime import timedelta
from itertools import pairwise

import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention

from kvkeeper.client import Client, Step

HEADS, KV_HEADS, LAYER = 4, 2, "attn"

# For blocks of 32 tokens. "c" starts on a prefix of "a", and "b" sits a step out.
STEPS = (
    Step({"a": 40, "b": 5}, admit={"a": 0, "b": 0}, blocks={"a": [[7, 2]], "b": [[40]]}),
    Step({"c": 9, "a": 30, "b": 1}, admit={"c": 32}, blocks={"a": [[5]], "c": [[7, 63]]}),
    Step({"a": 1, "c": 1}),
    Step({"b": 35, "c": 1, "a": 1}, blocks={"b": [[1]]}),
)


class Model:
    """Random queries, keys and values for each position of each request."""

    def __init__(self, worker):
        self.worker, spec = worker, worker.config.groups[0].attention
        self.window = spec.window or worker.config.max_model_len
        shape = 3, worker.config.max_model_len, HEADS + 2 * KV_HEADS, spec.head_size
        drawn = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        self.vectors = dict(zip("abc", drawn.to(worker.kv[LAYER]), strict=True))
        self.vectors["c"][:32] = self.vectors["a"][:32]
        self.keys, self.values = pages_of(worker.kv[LAYER], worker.config.layout)
        worker.kv[LAYER][:] = 1000  # Whatever is read by mistake shows.

    def _requests(self, batch, step):
        """(vectors, first position, length) in batch order."""
        ids = list(step.tokens)
        fields = batch.order.tolist(), batch.num_computed_tokens.tolist(), batch.seq_lens.tolist()
        return [(self.vectors[ids[i]], *rest) for i, *rest in zip(*fields, strict=False)]

    def write(self, batch, step):
        """Stores the batch's keys and values. Returns its queries, padded."""
        new = torch.cat([vectors[first:end] for vectors, first, end in self._requests(batch, step)])
        new = torch.cat([new, new.new_zeros(batch.padded_tokens - len(new), *new.shape[1:])])
        queries, keys, values = new.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        slots, page = batch[LAYER].slot_mapping, self.keys.shape[1]
        place = slots[slots >= 0] // page, slots[slots >= 0] % page
        self.keys[place], self.values[place] = keys[slots >= 0], values[slots >= 0]
        return queries.contiguous()

    def dense(self, batch, step):
        outputs = []
        for vectors, first, end in self._requests(batch, step):
            distance = torch.arange(end)[:, None] - torch.arange(end)
            mask = (distance >= 0) & (distance < self.window)
            qkv = vectors[:end].float().cpu().transpose(0, 1).split([HEADS, KV_HEADS, KV_HEADS])
            output = scaled_dot_product_attention(*qkv, attn_mask=mask, enable_gqa=True)
            outputs.append(output.transpose(0, 1)[first:])
        return torch.cat(outputs)

    def error(self, output, batch, step):
        return (output[: batch.num_tokens].float().cpu() - self.dense(batch, step)).abs().max()


def pages_of(tensor, layout):
    """Views of the keys and of the values: [pages, tokens, heads, size]."""
    if layout.startswith("vllm"):
        return tensor.transpose(1, 2).chunk(2, dim=-1)
    return tensor.unbind(0 if layout.startswith("flash_attn") else 1)


def _attend(queries, keys, values, visible):
    """The output, and the log of each softmax's denominator."""
    keys, values = (x.repeat_interleave(HEADS // KV_HEADS, dim=1) for x in (keys, values))
    scores = torch.einsum("qhc,khc->qhk", queries, keys) / queries.shape[-1] ** 0.5
    scores = scores.masked_fill(~visible[:, None], -torch.inf)
    return torch.einsum("qhk,khc->qhc", scores.softmax(-1).nan_to_num(), values), scores.logsumexp(
        -1
    )


def _causal(model, queries, pages, length, left):
    """As both kernels have it: the last query stands at the last key."""
    keys, values = (pool[pages].flatten(0, 1)[:length] for pool in (model.keys, model.values))
    places = torch.arange(length, device=queries.device)
    distance = places[length - len(queries) :, None] - places
    return _attend(queries, keys, values, (distance >= 0) & ((distance <= left) | (left < 0)))[0]


def read_as_flash_attention(model, queries, metadata):
    outputs, bounds = [], pairwise(metadata.cu_seqlens_q.tolist())
    rows = zip(bounds, metadata.seqused_k.tolist(), metadata.block_table, strict=True)
    for (start, stop), length, pages in rows:
        own = queries[start:stop][: metadata.max_seqlen_q]
        length = min(length, metadata.max_seqlen_k)
        outputs.append(_causal(model, own, pages, length, metadata.window_size[0]))
    return torch.cat(outputs)


def flashinfer_phases(metadata):
    pairs = (metadata.decodes, metadata.decode_plan), (metadata.prefills, metadata.prefill_plan)
    return [(phase, plan) for phase, plan in pairs if phase]


def read_as_flashinfer(model, queries, metadata):
    outputs = []
    for phase, plan in flashinfer_phases(metadata):
        bounds = pairwise(plan.qo_indptr.tolist()), pairwise(plan.indptr.tolist())
        for (start, stop), (low, high), last in zip(
            *bounds, plan.last_page_len.tolist(), strict=True
        ):
            length = max(high - low - 1, 0) * model.keys.shape[1] + last
            own, pages = queries[phase.tokens][start:stop], plan.indices[low:high]
            outputs.append(_causal(model, own, pages, length, metadata.window_left))
    return torch.cat(outputs)


def read_own_share(model, queries, metadata):
    """Attention over this context-parallel rank's keys alone."""
    ranks, shares = metadata.config.context_parallel, []
    everywhere = torch.arange(metadata.max_seq_len, device=queries.device)
    kept = everywhere[everywhere // ranks.interleave % ranks.decode_ranks == ranks.rank]
    bounds = pairwise(metadata.query_start_loc.tolist())
    rows = zip(bounds, metadata.local_seq_lens.tolist(), metadata.block_table, strict=True)
    for (start, stop), length, pages in rows:
        keys, values = (pool[pages].flatten(0, 1)[:length] for pool in (model.keys, model.values))
        distance = metadata.positions[start:stop, None] - kept[:length]
        visible = (distance >= 0) & (distance < model.window)
        shares.append(_attend(queries[start:stop], keys, values, visible))
    return [torch.cat(parts).cpu() for parts in zip(*shares, strict=True)]


def run_rank(worker, file):
    """Yields, for each of STEPS, the error of this rank's share and that of the merged output."""
    model, rank = Model(worker), worker.config.context_parallel.rank
    store = dist.FileStore(str(file), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60)
    )
    try:
        for step in STEPS:
            frame = worker.next_frame(timeout=60)
            share, weight = read_own_share(model, model.write(frame, step), frame[LAYER])
            weights = [torch.empty_like(weight) for _ in range(2)]
            dist.all_gather(weights, weight)
            merged = share * torch.stack(weights).softmax(0)[rank, ..., None]
            dist.all_reduce(merged)
            errors = model.error(share, frame, step), model.error(merged, frame, step)
            frame.done()
            yield errors
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    with Client(sys.argv[1]) as client, client.worker(sys.argv[2]) as second:
        sys.exit(any(merged > 1e-4 for _, merged in list(run_rank(second, sys.argv[3]))))
