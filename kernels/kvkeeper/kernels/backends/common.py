"""The arrays that every frame has, with or without groups."""

import numpy as np

from kvkeeper.ipc.frame_layout import HEADER_FIELDS, Array, Place
from kvkeeper.kernels.backends.base import Piece, fill_from, swap_used
from kvkeeper.kernels.batch import Batch
from kvkeeper.kernels.compiler.jit import helper, jit
from kvkeeper.kernels.fill_ops import RAMP32, RAMP64, FillOps, add_ramp
from kvkeeper.kernels.tables import Int32s, Tables
from kvkeeper.v1.config_pb2 import CacheConfig, Group


@helper
def local_length(tables: Tables, length: int) -> int:
    """How many of a sequence's first `length` tokens this context-parallel rank keeps."""
    if tables.cp_world == 1:
        return length
    interleave = tables.cp_interleave
    rounds, rest = divmod(length, interleave * tables.cp_world)
    return rounds * interleave + min(max(rest - tables.cp_rank * interleave, 0), interleave)


def _arrays(config: CacheConfig, _: Group) -> list[Array]:
    requests, tokens = config.max_requests, config.max_batch_tokens
    starts = "query_start_loc", "seq_start_loc", "prefill_query_start_loc", "prefill_seq_start_loc"
    values = "seq_lens", "local_seq_lens", "num_computed_tokens", "num_drafts", "rows", "order"
    return [
        Array("header", (len(HEADER_FIELDS),)),
        *(Array(name, (requests + 1,)) for name in starts),
        *(Array(name, (requests,)) for name in values),
        Array("positions", (tokens,), Place.DEVICE, "int64"),
        Array("token_order", (tokens,), Place.DEVICE),
        Array("embedding_sources", (tokens,), Place.DEVICE),
        Array("embedding_targets", (tokens,), Place.DEVICE),
        Array("used_requests", (1,), Place.PRIVATE, unknown=requests),
        Array("used_tokens", (1,), Place.PRIVATE, unknown=tokens),
    ]


@jit
def _fill(
    tables: Tables,
    batch: Batch,
    fill_ops: FillOps,
    _: int,
    header_words: Int32s,  # [len(HEADER_FIELDS)]
    query_start_loc: Int32s,  # [max_requests + 1]
    seq_start_loc: Int32s,  # [max_requests + 1]
    prefill_query_start_loc: Int32s,  # [max_requests + 1] counted from the first prefill
    prefill_seq_start_loc: Int32s,  # [max_requests + 1] counted from the first prefill
    seq_lens: Int32s,  # [max_requests]
    local_seq_lens: Int32s,  # [max_requests]
    num_computed_tokens: Int32s,  # [max_requests]
    num_drafts: Int32s,  # [max_requests]
    rows: Int32s,  # [max_requests]
    order: Int32s,  # [max_requests]
    positions: int,  # offset of int64 [max_batch_tokens]
    token_order: int,  # offset of [max_batch_tokens]
    embedding_sources: int,  # offset of [max_batch_tokens]
    embedding_targets: int,  # offset of [max_batch_tokens]
    used_requests: Int32s,  # [1] see swap_used
    used_tokens: Int32s,  # [1] see swap_used
) -> None:
    """`kvkeeper.ipc.metadata.Metadata` says what each array means."""
    header = batch.header[0]
    count, num_tokens, num_decodes = header.num_requests, header.num_tokens, header.num_decodes
    for i, word in enumerate(batch.header.view(np.int32)):
        header_words[i] = word

    context = decode_context = 0
    # Requests that the scheduler also listed next to each other share one ramp of `token_order`.
    run_start, run_source = 0, batch.requests[0].source_token
    seq_start_loc[0] = prefill_query_start_loc[0] = prefill_seq_start_loc[0] = 0
    for i, request in enumerate(batch.requests[:count]):
        seq_len = request.first + request.tokens
        context += seq_len
        query_start_loc[i], seq_start_loc[i + 1] = request.start, context
        seq_lens[i], local_seq_lens[i] = seq_len, local_length(tables, seq_len)
        num_computed_tokens[i], num_drafts[i] = request.first, request.drafts
        rows[i], order[i] = request.row, request.source
        if i < num_decodes:
            decode_context = context
        else:
            end = request.start + request.tokens
            prefill_query_start_loc[i + 1 - num_decodes] = end - header.num_decode_tokens
            prefill_seq_start_loc[i + 1 - num_decodes] = context - decode_context
        add_ramp(fill_ops, RAMP64, positions + request.start, request.tokens, request.first, 1)
        if request.source_token - run_source != request.start - run_start:
            length = request.start - run_start
            add_ramp(fill_ops, RAMP32, token_order + run_start, length, run_source, 1)
            run_start, run_source = request.start, request.source_token
    add_ramp(fill_ops, RAMP32, token_order + run_start, num_tokens - run_start, run_source, 1)

    placed = 0
    for run in batch.runs:
        if placed == header.num_embeddings:
            break
        add_ramp(fill_ops, RAMP32, embedding_sources + placed, run.count, run.source, 1)
        add_ramp(fill_ops, RAMP32, embedding_targets + placed, run.count, run.target, 1)
        placed += run.count

    # Pad the rest of each array, or as much of it as the buffer's last frame used.
    fill_from(query_start_loc, count, len(query_start_loc), num_tokens)
    fill_from(seq_start_loc, count, len(seq_start_loc), context)
    stale = swap_used(used_requests, count)
    for values in (seq_lens, local_seq_lens, num_computed_tokens, num_drafts):
        fill_from(values, count, stale, 0)
    stale = swap_used(used_tokens, num_tokens)
    add_ramp(fill_ops, RAMP64, positions + num_tokens, stale - num_tokens, 0, 0)
    add_ramp(fill_ops, RAMP32, token_order + num_tokens, stale - num_tokens, 0, 0)


COMMON_PIECES = (
    Piece(
        _arrays, _fill, lambda config, _: 2 * (config.max_requests + config.max_batch_tokens + 1)
    ),
)
