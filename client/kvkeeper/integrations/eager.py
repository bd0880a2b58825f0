"""Attention and recurrence on a frame in plain PyTorch, one request at a time.

They show what a kernel must read and write, and run on any device. A fused kernel is faster.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kvkeeper.ipc.metadata import Metadata
from kvkeeper.kernels.backends.paged import AttentionMetadata
from kvkeeper.kernels.backends.state import StateMetadata

Mixer = Callable[..., Sequence[Tensor]]
"""A recurrent layer. It takes one sequence's next tokens, its conv window and its temporal states.

It returns its output, then the new window and states. It changes none of its arguments.
"""


def attend(
    queries: Tensor,  # [tokens, heads, head size]
    keys: Tensor,  # [tokens, kv heads, head size]
    values: Tensor,
    kv: Tensor,  # [2, blocks, block size, kv heads, head size]
    meta: AttentionMetadata,
    scale: float | None = None,
    window: int = 0,
) -> Tensor:
    """Stores the step's keys and values in their slots, and attends through the block table.

    `window` is for a layer that sees fewer tokens than its group keeps. A cache of another dtype
    holds rounded keys and values, without scales.
    """
    block_size = kv.shape[2]
    window = window or meta.group.attention.window or meta.max_seq_len
    is_real = meta.slot_mapping[: len(keys)] >= 0
    slots = meta.slot_mapping[: len(keys)][is_real]
    new = torch.stack([keys, values])[:, is_real]
    if (largest := torch.finfo(kv.dtype).max) < torch.finfo(new.dtype).max:
        new = new.clamp(-largest, largest)  # A plain cast would give an infinity or a NaN.
    kv[:, slots // block_size, slots % block_size] = new.to(kv.dtype)

    output = torch.zeros_like(queries)
    for request, tokens, first in _requests(meta):
        # Gather only what it may see: other slots hold anything, and a mask does not stop a NaN.
        stop = first + tokens.stop - tokens.start
        seen = torch.arange(max(first - window + 1, 0), stop, device=kv.device)
        blocks = meta.block_table[request, seen // block_size]
        distance = meta.positions[tokens, None] - seen
        seen_keys, seen_values = kv[:, blocks, seen % block_size].to(queries.dtype).transpose(1, 2)
        output[tokens] = scaled_dot_product_attention(
            queries[tokens].transpose(0, 1),
            seen_keys,
            seen_values,
            attn_mask=(distance >= 0) & (distance < window),
            scale=scale,
            enable_gqa=True,
        ).transpose(0, 1)
    return output


def recur(
    mixer: Mixer,
    inputs: Tensor,  # [tokens, channels], as the output
    states: Sequence[Tensor],  # [blocks, window + max_drafts, conv channels], then [blocks, ...]
    meta: StateMetadata,
) -> Tensor:
    """Continues each request from its last accepted state, and leaves one more state per draft."""
    conv, *temporals = states
    width = conv.shape[1] - meta.config.max_drafts
    indices, drafts = meta.state_indices_host.tolist(), meta.num_drafts_host.tolist()
    accepted = meta.num_accepted_tokens_host.tolist()

    output = torch.zeros_like(inputs)
    for request, tokens, first in _requests(meta):
        blocks, kept = indices[request], accepted[request] - 1
        state = [conv[blocks[0], kept : kept + width], *(t[blocks[kept]] for t in temporals)]
        if first == 0:  # A new block may hold anything.
            state = [torch.zeros_like(part) for part in state]
        # The tokens before the drafts run together, then each draft by itself.
        cuts = [tokens.start, *range(tokens.stop - drafts[request], tokens.stop + 1)]
        for draft, (start, stop) in enumerate(pairwise(cuts)):
            output[start:stop], *state = mixer(inputs[start:stop], *state)
            if blocks[0]:  # A dummy frame points at the null block.
                conv[blocks[0], draft : draft + width] = state[0]
                for temporal, part in zip(temporals, state[1:], strict=True):
                    temporal[blocks[draft]] = part
    return output


def _requests(meta: Metadata) -> Iterator[tuple[int, slice, int]]:
    """Each request's index in the batch, its tokens there, and its first position."""
    starts, firsts = meta.query_start_loc_host.tolist(), meta.num_computed_tokens_host.tolist()
    for request in range(meta.num_requests):
        yield request, slice(starts[request], starts[request + 1]), firsts[request]
