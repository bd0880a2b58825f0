"""The part of a step that makes the batch: which tokens run, in what order, padded how far."""

import numpy as np

from kvkeeper.kernels.batch import Batch, choose_cuts, pad, summarize
from kvkeeper.kernels.compiler.jit import helper
from kvkeeper.kernels.parsed_step import size, values_of
from kvkeeper.kernels.tables import Tables
from kvkeeper.kernels.validate.staged import NO_ROW, Fault, StagedUpdate, refuse, touch, within
from kvkeeper.v1.codec.steps import Field, ParsedStep

INT32_MAX = 2**31 - 1


@helper
def _is_decode(first: int, tokens: int, drafts: int) -> bool:
    # A first token is a prefill however short its chunk: there is no state for it to read.
    return first > 0 and tokens - drafts == 1


@helper
def schedule(tables: Tables, staged: StagedUpdate, step: ParsedStep, batch: Batch) -> bool:
    result = staged.result[0]
    rows, positions = values_of(step, Field.ROWS), values_of(step, Field.POSITIONS)
    all_tokens, all_drafts = values_of(step, Field.NUM_TOKENS), values_of(step, Field.NUM_DRAFTS)
    keep_order = size(step, Field.KEEP_ORDER) != 0

    num_decodes = total = context = 0
    for i, row in enumerate(rows):
        if not touch(tables, staged, row, Field.ROWS, True):
            return False
        own = staged.rows[row]
        if own.index >= 0:
            return refuse(result, Fault.REPEATED, Field.ROWS, row, 0, 0)
        own.index = i
        tokens = all_tokens[i] if len(all_tokens) else 1
        drafts = all_drafts[i] if len(all_drafts) else 0
        if tokens < 1:
            return refuse(result, Fault.BELOW, Field.NUM_TOKENS, row, tokens, 1)
        if not within(result, Field.NUM_DRAFTS, row, drafts, 0, min(tables.max_drafts, tokens - 1)):
            return False
        if len(positions) and positions[i] != -1:
            if positions[i] < 0:
                return refuse(result, Fault.BELOW, Field.POSITIONS, row, positions[i], -1)
            if tables.moves_state and positions[i] != own.computed:
                fault = Fault.STATE_ELSEWHERE
                return refuse(result, fault, Field.POSITIONS, row, positions[i], own.computed)
            own.has_jumped, own.computed = positions[i] > own.computed, positions[i]
        end = own.computed + tokens
        if end > tables.max_model_len:
            return refuse(result, Fault.TOO_LONG, Field.NUM_TOKENS, row, end, tables.max_model_len)
        if _is_decode(own.computed, tokens, drafts) and (num_decodes == i or not keep_order):
            num_decodes += 1
        elif drafts and tables.moves_state:
            return refuse(result, Fault.DRAFTS_IN_PREFILL, Field.NUM_DRAFTS, row, drafts, 0)
        total += tokens
        context += end
    if total > tables.max_batch_tokens:
        bound = tables.max_batch_tokens
        return refuse(result, Fault.TOO_MANY_TOKENS, Field.NUM_TOKENS, NO_ROW, total, bound)
    if context > INT32_MAX:
        return refuse(result, Fault.TOO_MUCH_CONTEXT, Field.ROWS, NO_ROW, context, INT32_MAX)

    next_decode, next_prefill, source_token = 0, num_decodes, 0
    for i, row in enumerate(rows):
        own = staged.rows[np.uint32(row)]
        tokens = all_tokens[i] if len(all_tokens) else 1
        drafts = all_drafts[i] if len(all_drafts) else 0
        if next_decode < num_decodes and _is_decode(own.computed, tokens, drafts):
            own.index = next_decode
            next_decode += 1
        else:
            own.index = next_prefill
            next_prefill += 1
        request = batch.requests[own.index]
        request.admitted_serial, request.row = own.admitted_serial, row
        request.source, request.source_token = i, source_token
        request.first, request.tokens, request.drafts = own.computed, tokens, drafts
        source_token += tokens
        own.computed += tokens - drafts  # Accepted drafts are added when the step is done.
    summarize(batch, len(rows), num_decodes)
    return True


@helper
def shape_batch(tables: Tables, staged: StagedUpdate, step: ParsedStep, batch: Batch) -> bool:
    """Checks the padding and the split points, and applies them."""
    result, header = staged.result[0], batch.header[0]
    tokens, requests = size(step, Field.PADDED_TOKENS), size(step, Field.PADDED_REQUESTS)
    for field, padded, low, high in (
        (Field.PADDED_TOKENS, tokens, header.num_tokens, tables.max_batch_tokens),
        (Field.PADDED_REQUESTS, requests, header.num_requests, len(tables.rows)),
    ):
        if padded and not within(result, field, NO_ROW, padded, low, high):
            return False
    points = values_of(step, Field.SPLIT_POINTS)
    if len(points) >= tables.parts:
        return refuse(
            result, Fault.LENGTH, Field.SPLIT_POINTS, NO_ROW, len(points), tables.parts - 1
        )
    previous = 0
    for point in points:
        if point < previous:
            return refuse(result, Fault.BELOW, Field.SPLIT_POINTS, NO_ROW, point, previous)
        previous = point
    if header.num_tokens:
        pad(tables, header, tokens, requests)
        choose_cuts(tables, batch, points)
    return True


@helper
def place_embeddings(tables: Tables, staged: StagedUpdate, step: ParsedStep, batch: Batch) -> bool:
    result, header = staged.result[0], batch.header[0]
    positions = values_of(step, Field.EMBEDDING_POSITIONS)
    lengths = values_of(step, Field.EMBEDDING_LENGTHS)
    source = num_runs = 0
    for i, row in enumerate(values_of(step, Field.EMBEDDING_ROWS)):
        if not touch(tables, staged, row, Field.EMBEDDING_ROWS, True):
            return False
        own, position, length = staged.rows[row], positions[i], lengths[i]
        if own.index < 0:
            return refuse(result, Fault.NOT_SCHEDULED, Field.EMBEDDING_ROWS, row, 0, 0)
        limit = tables.max_model_len
        if not within(result, Field.EMBEDDING_POSITIONS, row, position, own.embedded_to, limit):
            return False
        limit = min(limit - position, INT32_MAX - source)
        if not within(result, Field.EMBEDDING_LENGTHS, row, length, 0, limit):
            return False
        own.embedded_to = position + length
        request = batch.requests[own.index]
        start = max(position, request.first)
        stop = min(position + length, request.first + request.tokens)
        if start < stop:
            run = batch.runs[num_runs]
            run.source, run.count = source + start - position, stop - start
            run.target = request.start + start - request.first
            header.num_embeddings += run.count
            num_runs += 1
        source += length
    return True
