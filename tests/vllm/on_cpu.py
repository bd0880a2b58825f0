"""A worker class with which vLLM's CUDA wheel runs on a CPU.

The wheel has the CPU back end's Python but not its C++ operators, so here they are in torch:
plain, slow, and only as general as the tests' models need.
"""

from itertools import pairwise

import torch
from torch.nn import functional

from vllm.v1.worker.cpu_worker import CPUWorker  # isort: skip  (it patches what follows)
from vllm import SamplingParams, _cpu_ops
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d
from vllm.v1.worker.gpu.sample import sampler

from tests.vllm import interpreter  # noqa: F401


def store(keys, values, key_pages, value_pages, slots, _isa, **_):
    """Pages are [blocks, heads, tokens, channels]."""
    page_size, real = key_pages.shape[2], slots >= 0
    for new, pages in ((keys, key_pages), (values, value_pages)):
        pages[slots[real] // page_size, :, slots[real] % page_size] = new[: len(slots)][real]


def attend(*, query, key_cache, value_cache, output, block_table, sliding_window, **batch):
    spans = pairwise(batch["query_start_loc"].tolist())
    for (start, stop), length, row in zip(
        spans, batch["seq_lens"].tolist(), block_table, strict=True
    ):
        context = torch.arange(length)
        blocks, offsets = row[context // key_cache.shape[2]], context % key_cache.shape[2]
        age = context[length - (stop - start) :, None] - context
        visible = (age >= 0) & (age < sliding_window) if sliding_window > 0 else age >= 0
        heads_first = (
            tensor.transpose(0, 1)
            for tensor in (
                query[start:stop],
                key_cache[blocks, :, offsets],
                value_cache[blocks, :, offsets],
            )
        )
        output[start:stop] = functional.scaled_dot_product_attention(
            *heads_first, attn_mask=visible, scale=batch["scale"], enable_gqa=True
        ).transpose(0, 1)


def advance(state, x, dt, decay, b, c, skip):
    """One token of Mamba2. `state` is [heads, channels, size], and changes in place."""
    per_group = len(state) // len(b)
    b, c = b.repeat_interleave(per_group, 0), c.repeat_interleave(per_group, 0)
    state *= torch.exp(dt[..., None] * decay)
    state += torch.einsum("hp,hn->hpn", dt * x, b)
    return torch.einsum("hpn,hn->hp", state, c) + skip * x


def scan(out, states, x, dt, decay, b, c, skip, gate, starts, chunk_states, chunk_starts):
    assert gate is None
    chunk_ends = [] if chunk_states is None else chunk_starts[1:].tolist()
    decay, skip = decay[:, None, None], skip.view(len(decay), -1)
    for state, (start, stop) in zip(states, pairwise(starts.tolist()), strict=True):
        for t in range(start, stop):
            out[t] = advance(state, x[t], dt[t, :, None], decay, b[t], c[t], skip)
            if t + 1 in chunk_ends:
                chunk_states[chunk_ends.index(t + 1)] = state


def decode(states, x, dt, decay, b, c, skip, gate, bias, softplus, sources, targets, _, out, *rest):
    assert gate is None
    assert softplus
    assert rest[0] is None, "drafts"
    targets = sources if targets is None else targets
    dt = functional.softplus(dt + bias)
    for t, (source, target) in enumerate(zip(sources.flatten(), targets.flatten(), strict=True)):
        state = states[source].to(torch.float32, copy=True)
        out[t] = advance(state, x[t], dt[t], decay, b[t], c[t], skip)
        states[target] = state


def convolve(x, windows, weight, bias, activation, indices, *_):
    blocks = indices.flatten()
    own = windows[blocks]
    out = causal_conv1d.causal_conv1d_update_torch(x.unsqueeze(-1), own, weight, bias, activation)
    windows[blocks] = own
    return out.squeeze(-1)


torch.ops._C.init_cpu_memory_env = lambda _: None
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
_cpu_ops.cpu_attn_reshape_and_cache = store
_cpu_ops.cpu_attention_with_kv_cache = attend
_cpu_ops.mamba_chunk_scan_fwd_cpu = scan
_cpu_ops.selective_state_update_cpu = decode
causal_conv1d.causal_conv1d_update_cpu_vec = convolve

# With these extensions, vLLM would pack bfloat16 weights with operators that are not here.
torch.cpu._is_amx_tile_supported = torch.cpu._is_avx512_bf16_supported = lambda: False

# Sampling is greedy: interpreted, vLLM's sampler takes half a second for each token.
sampler.gumbel_sample = lambda logits, *_, **__: logits.argmax(-1)
SamplingParams.for_sampler_warmup = staticmethod(lambda: SamplingParams(temperature=0))


class Worker(CPUWorker):
    pass
