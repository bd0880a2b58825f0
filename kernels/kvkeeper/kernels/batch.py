"""A validated step's requests in batch order, and how a batch is padded and cut.

Batch order puts the decodes first. A *part* is a micro-batch: a run of the batch's tokens.
"""

from typing import NamedTuple

import numpy as np

from kvkeeper.ipc.frame_layout import HEADER
from kvkeeper.kernels.compiler.jit import helper, jit
from kvkeeper.kernels.tables import CELL, Int32s, Int64s, Records, Tables, copy_cell, record

REQUEST = record(
    admitted_serial="i8",  # the serial of the step that admitted it; 0 in a dummy batch
    row="u4",  # unsigned, because Numba checks every signed index for being negative
    source="i4",  # its index among the step's requests, as the scheduler listed them
    source_token="i4",  # the index of its first token in that order
    start="i4",  # the index of its first token in the batch
    first="i4",  # the position of that token in its sequence
    tokens="i4",  # scheduled in this step, with the drafts
    drafts="i4",
)
# `count` multimodal embeddings, from index `source` on, belong at the batch's token `target` on.
EMBEDDING_RUN = record(source="i4", target="i4", count="i4")


class Batch(NamedTuple):
    header: Records  # [1] HEADER
    requests: Records  # [max_requests] REQUEST, decodes first
    cells: Records  # [max_requests, groups] CELL: each request's block count and state, by group
    runs: Records  # [max_batch_tokens] EMBEDDING_RUN, whose counts add up to num_embeddings
    cuts: Int64s  # [parts + 1] the token at which each micro-batch starts, then the end


def new_batch(tables: Tables) -> Batch:
    return Batch(
        header=np.zeros(1, HEADER),
        requests=np.zeros(len(tables.rows), REQUEST),
        cells=np.zeros(tables.cells.shape, CELL),
        runs=np.zeros(tables.max_batch_tokens, EMBEDDING_RUN),
        cuts=np.zeros(tables.parts + 1, np.int64),
    )


@helper
def summarize(batch: Batch, num_requests: int, num_decodes: int) -> None:
    """Lays the requests' tokens end to end, and fills in the header's counts and maxima."""
    tokens = drafts = decode_tokens = 0
    decode_query = decode_seq = prefill_query = prefill_seq = 0
    for i in range(num_requests):
        request = batch.requests[i]
        request.start = tokens
        tokens += request.tokens
        drafts += request.drafts
        if i < num_decodes:
            decode_tokens = tokens
            decode_query = max(decode_query, request.tokens)
            decode_seq = max(decode_seq, request.first + request.tokens)
        else:
            prefill_query = max(prefill_query, request.tokens)
            prefill_seq = max(prefill_seq, request.first + request.tokens)
    header = batch.header[0]
    header.num_requests = header.padded_requests = num_requests
    header.num_tokens = header.padded_tokens = tokens
    header.num_decodes, header.num_decode_tokens = num_decodes, decode_tokens
    header.max_decode_query_len, header.max_decode_seq_len = decode_query, decode_seq
    header.max_prefill_query_len, header.max_prefill_seq_len = prefill_query, prefill_seq
    header.max_query_len = max(decode_query, prefill_query)
    header.max_seq_len = max(decode_seq, prefill_seq)
    header.num_drafts = drafts
    header.num_embeddings = header.num_parts = header.first_request = header.first_token = 0


@helper
def pad(tables: Tables, header: np.record, padded_tokens: int, padded_requests: int) -> None:
    """Pads to the given sizes. If they are 0, it pads to the smallest CUDA graph that fits."""
    if padded_tokens == 0:
        for size in tables.graph_sizes:
            if size >= header.num_tokens:
                padded_tokens = size
                break
    if padded_tokens and not padded_requests:
        # Equally long decodes are padded with more of that length, and others with single tokens.
        only_decodes = header.num_decodes == header.num_requests
        uniform = only_decodes and header.num_tokens == header.num_decodes * header.max_query_len
        per_row = header.max_query_len if uniform else 1
        padded_requests = min(-(-padded_tokens // per_row), len(tables.rows))
    header.padded_tokens = max(padded_tokens, header.num_tokens)
    header.padded_requests = max(padded_requests, header.num_requests)


@helper
def choose_cuts(tables: Tables, batch: Batch, points: Int32s) -> None:
    """Decides where micro-batches start: at the scheduler's `points`, or else evenly.

    The batch stays whole if a part would hold nothing but padding.
    """
    header, cuts = batch.header[0], batch.cuts
    parts = len(points) + 1
    if parts == 1:
        only_decodes = header.num_decodes == header.num_requests
        threshold = tables.decode_threshold if only_decodes else tables.prefill_threshold
        if tables.parts == 1 or header.num_tokens < threshold:
            return
        parts = tables.parts
    for part in range(1, parts):
        cut = points[part - 1] if len(points) else header.padded_tokens // parts * part
        if tables.moves_state and cut < header.num_decode_tokens:
            # One kernel call must see a decode with all its drafts, so cut after it.
            for request in batch.requests[: header.num_decodes]:
                if request.start < cut < request.start + request.tokens:
                    cut = request.start + request.tokens
        if not cuts[part - 1] < cut < header.num_tokens:
            return
        cuts[part] = cut
    cuts[parts] = header.num_tokens
    header.num_parts = parts


@jit
def cut_part(whole: Batch, index: int, part: Batch) -> None:
    """Makes `part` the micro-batch with this index. The last one takes the padding."""
    header = whole.header[0]
    low, high = whole.cuts[index], whole.cuts[index + 1]
    first_request = count = 0
    for i in range(header.num_requests):
        request = whole.requests[i]
        end = request.start + request.tokens
        if end <= low:
            first_request = i + 1
        elif request.start < high:
            part.requests[count] = request
            piece = part.requests[count]
            before, after = max(low - request.start, 0), max(end - high, 0)
            piece.first += before
            piece.source_token += before
            piece.tokens -= before + after
            piece.drafts = min(max(request.drafts - after, 0), piece.tokens)
            for group in range(whole.cells.shape[1]):
                copy_cell(part.cells[count, group], whole.cells[i, group])
            count += 1
    summarize(part, count, min(max(header.num_decodes - first_request, 0), count))
    own = part.header[0]
    own.first_request, own.first_token = first_request, low
    if index == header.num_parts - 1:
        own.padded_requests = header.padded_requests - first_request
        own.padded_tokens = header.padded_tokens - low

    left, kept = header.num_embeddings, 0
    for run in whole.runs:
        if left == 0:
            break
        left -= run.count
        start, stop = max(run.target, low), min(run.target + run.count, high)
        if start < stop:
            piece = part.runs[kept]
            piece.source = run.source + start - run.target
            piece.target, piece.count = start - low, stop - start
            own.num_embeddings += piece.count
            kept += 1


@jit
def make_dummy(
    tables: Tables, batch: Batch, num_requests: int, num_tokens: int, seq_len: int
) -> None:
    """Makes a batch for warm-up or graph capture, whose requests hold no blocks.

    The requests share the tokens evenly. `batch.cells` must be all zeros.
    """
    start = 0
    for i in range(num_requests):
        request = batch.requests[i]
        request.tokens = (num_tokens + i) // num_requests
        request.first = max(seq_len - request.tokens, 0)
        request.source, request.source_token = i, start
        start += request.tokens
    # Short queries of equal length count as decodes, since their graph will replay decodes.
    query_len = num_tokens // num_requests
    decodes = num_tokens % num_requests == 0 and query_len <= 1 + tables.max_drafts
    for request in batch.requests[:num_requests]:
        request.drafts = query_len - 1 if decodes else 0
    summarize(batch, num_requests, num_requests if decodes else 0)
    choose_cuts(tables, batch, tables.block_ids[:0])
