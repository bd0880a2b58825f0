"""What a frame must hold for the runs of tests/support/reference.py, worked out token by token."""

import dataclasses
from itertools import accumulate, groupby, pairwise
from math import ceil

import torch

from tests.support.reference import (
    Run,
    blocks_for,
    is_attention,
    moves_state,
    num_ranks,
    tokens_per_block,
)


def dummy_runs(config, num_requests, num_tokens, seq_len):
    sizes = sorted(len(range(i, num_tokens, num_requests)) for i in range(num_requests))
    decodes = sizes[0] == sizes[-1] <= 1 + config.max_drafts
    return [
        Run("", i, sum(sizes[:i]), max(seq_len - n, 0), n, (n - 1) * decodes, None, decodes)
        for i, n in enumerate(sizes)
    ]


def padding(config, runs, step):
    """(requests, tokens)"""
    real = sum(run.tokens for run in runs)
    tokens = step.padded_tokens or min((n for n in config.graph_sizes if n >= real), default=0)
    uniform = all(run.is_decode and run.tokens == runs[0].tokens for run in runs)
    rows = min(ceil(tokens / (runs[0].tokens if uniform else 1)), config.max_requests)
    return step.padded_requests or max(rows, len(runs)), tokens or real


def cuts(config, runs, padded_tokens, points):
    """The tokens at which the micro-batches start, then the end."""
    rule, ends = config.micro_batching, list(accumulate(run.tokens for run in runs))
    threshold = rule.decode_threshold if runs[-1].is_decode else rule.prefill_threshold
    if not points and ends[-1] >= threshold:
        points = [padded_tokens // rule.parts * i for i in range(1, rule.parts)]
    for run, end in zip(runs, ends, strict=True):
        if run.is_decode and any(map(moves_state, config.groups)):
            points = [end if end - run.tokens < point < end else point for point in points]
    edges = [0, *points, ends[-1]]
    return edges if all(a < b for a, b in pairwise(edges)) else [0, ends[-1]]


def check_frame(frame, runs, padded, points=()):
    """Checks the whole batch and every part, as padded and as padded to the cache's capacity."""
    config, (padded_requests, padded_tokens) = frame.config, padded
    sections = [(frame, runs, 0, 0, *padded)]
    edges = cuts(config, runs, padded_tokens, points)
    assert len(frame.parts) == len(edges) - 1
    tokens = [(i, offset) for i, run in enumerate(runs) for offset in range(run.tokens)]
    for part, (low, high) in zip(frame.parts, pairwise(edges), strict=True):
        own = groupby(tokens[low:high], key=lambda token: token[0])
        pieces = [_piece(runs[i], [offset for _, offset in taken]) for i, taken in own]
        first, sizes = tokens[low][0], (len(pieces), high - low)
        if high == edges[-1]:
            sizes = padded_requests - first, padded_tokens - low
        if part is not frame:
            sections.append((part, pieces, first, low, *sizes))
    for batch, own, first_request, first_token, *sizes in sections:
        assert (batch.first_request, batch.first_token) == (first_request, first_token)
        check_batch(batch, own, *sizes)
        capacity = config.max_requests, config.max_batch_tokens
        check_batch(batch.padded(*capacity), own, *capacity)


def _piece(run, offsets):
    return dataclasses.replace(
        run,
        source_token=run.source_token + offsets[0],
        first=run.first + offsets[0],
        tokens=len(offsets),
        drafts=sum(offset >= run.tokens - run.drafts for offset in offsets),
    )


def _compare(metadata, **expected):
    for name, value in expected.items():
        for twin in (name, f"{name}_host") if hasattr(type(metadata), f"{name}_host") else (name,):
            found = getattr(metadata, twin)
            found = found.tolist() if isinstance(found, torch.Tensor) else found
            assert found == value, f"{type(metadata).__name__}.{twin} is {found}, not {value}"


def _pad(values, length, filler=0):
    values = list(values)
    return values + [filler] * (length - len(values))


def _starts(values):
    return list(accumulate(values, initial=0))


def _tokens(runs):
    """(run, position) for each token."""
    return [(run, position) for run in runs for position in range(run.first, run.seq_len)]


def _kept(config, length):
    """The positions that this rank keeps, in their local order."""
    ranks, world = config.context_parallel, num_ranks(config)
    return [p for p in range(length) if p // ranks.interleave % world == ranks.rank]


def _lengths(runs, rows):
    return {
        "query_start_loc": _starts(_pad((run.tokens for run in runs), rows)),
        "seq_start_loc": _starts(_pad((run.seq_len for run in runs), rows)),
        "seq_lens": _pad((run.seq_len for run in runs), rows),
        "num_computed_tokens": _pad((run.first for run in runs), rows),
        "max_query_len": max(run.tokens for run in runs),
        "max_seq_len": max(run.seq_len for run in runs),
    }


def check_batch(batch, runs, rows, padded_tokens):
    config, tokens = batch.config, _tokens(runs)
    decodes, prefills = [r for r in runs if r.is_decode], [r for r in runs if not r.is_decode]
    split = len(_tokens(decodes))
    _compare(
        batch,
        **_lengths(runs, rows),
        num_requests=len(runs),
        num_tokens=len(tokens),
        padded_requests=rows,
        padded_tokens=padded_tokens,
        num_decodes=len(decodes),
        num_prefills=len(prefills),
        num_decode_tokens=split,
        num_prefill_tokens=len(tokens) - split,
        max_decode_query_len=max((run.tokens for run in decodes), default=0),
        max_decode_seq_len=max((run.seq_len for run in decodes), default=0),
        max_prefill_query_len=max((run.tokens for run in prefills), default=0),
        max_prefill_seq_len=max((run.seq_len for run in prefills), default=0),
        total_drafts=sum(run.drafts for run in runs),
        num_drafts=_pad((run.drafts for run in runs), rows),
        local_seq_lens=_pad((len(_kept(config, run.seq_len)) for run in runs), rows),
        order=[run.source for run in runs],
        positions=_pad((position for _, position in tokens), padded_tokens),
        token_order=_pad((run.source_token + p - run.first for run, p in tokens), padded_tokens),
    )
    placed = zip(batch.embedding_targets.tolist(), batch.embedding_sources.tolist(), strict=True)
    assert sorted(placed) == [
        (i, r.embedded[p]) for i, (r, p) in enumerate(tokens) if p in r.embedded
    ]

    decode_rows, decode_tokens = (len(decodes), split) if prefills else (rows, padded_tokens)
    for phase, own, requests, span_ in (
        (batch.decodes, decodes, slice(0, decode_rows), slice(0, decode_tokens)),
        (batch.prefills, prefills, slice(len(decodes), len(runs)), slice(split, len(tokens))),
    ):
        assert (phase is None) == (not own)
        if own:
            lengths = _lengths(own, requests.stop - requests.start)
            _compare(phase, **lengths, requests=requests, tokens=span_)
    for index, metadata in enumerate(batch.groups):
        check = _check_attention if is_attention(metadata.group) else _check_recurrent
        check(metadata, index, runs, decode_rows if decodes else 0, len(decodes))


def _table(metadata, index, runs):
    config, group, table = metadata.config, metadata.group, []
    split = group.block_size // (group.attention.kernel_block_size or group.block_size)
    width, window = blocks_for(config, group, config.max_model_len) * split, group.attention.window
    for run in runs:
        row = []
        for at, block in enumerate(run.request.blocks[index] if run.request else ()):
            is_behind = (
                window and (at + 1) * tokens_per_block(config, group) - 1 <= run.first - window
            )
            row += [0 if is_behind else block * split + i for i in range(split)]
        table.append(_pad(row, width))
    return _pad(table, metadata.padded_requests, [0] * width)


def _slots(metadata, index, run):
    """The slot of each of the request's positions that this rank keeps."""
    size, kept = metadata.group.block_size, _kept(metadata.config, run.seq_len)
    blocks = run.request.blocks[index] if run.request else None
    return {p: blocks[i // size] * size + i % size for i, p in enumerate(kept) if blocks}


def _check_attention(metadata, index, runs, decode_rows, num_decodes):
    table, slots = _table(metadata, index, runs), {id(r): _slots(metadata, index, r) for r in runs}
    mapping = (slots[id(run)].get(position, -1) for run, position in _tokens(runs))
    _compare(metadata, block_table=table, slot_mapping=_pad(mapping, metadata.padded_tokens, -1))
    queries, lengths = _pad((r.tokens for r in runs), len(table)), metadata.local_seq_lens.tolist()
    page = metadata.group.attention.kernel_block_size
    match metadata.group.backend:
        case "flash_attn":
            _compare(metadata, cu_seqlens_q=_starts(queries), seqused_k=lengths)
            _compare(metadata, max_seqlen_q=max(queries), max_seqlen_k=max(r.seq_len for r in runs))
        case "flashinfer":

            def plan(rows):
                pages = [table[i][: ceil(lengths[i] / page)] for i in rows]
                return {
                    "qo_indptr": _starts(queries[i] for i in rows),
                    "indptr": _starts(map(len, pages)),
                    "indices": [each for row in pages for each in row],
                    "last_page_len": [lengths[i] and (lengths[i] - 1) % page + 1 for i in rows],
                }

            _compare(metadata, **plan(range(len(table))))
            _compare(metadata.decode_plan, **plan(range(decode_rows)))
            _compare(metadata.prefill_plan, **plan(range(num_decodes, len(runs))))
        case "flex":
            _check_mask(metadata, runs, slots)


def _check_mask(metadata, runs, slots):
    """Each query meets each of its keys once, and no other, in the pages listed for its tile."""
    mask, group, met = metadata.block_mask, metadata.group, []
    (tile, page), window = mask.BLOCK_SIZE, group.attention.window or metadata.config.max_model_len
    queries = torch.arange(metadata.padded_tokens, device=mask.kv_indices.device)
    for i, count in enumerate(mask.kv_num_blocks[0, 0].tolist()):
        pages = mask.kv_indices[0, 0, i, :count, None]
        keys = (pages * page + torch.arange(page, device=pages.device)).flatten().sort().values
        visible = mask.mask_mod(0, 0, queries[i * tile :][:tile, None], keys[None]).cpu().numpy()
        keys = keys.cpu().numpy()
        met += [keys[row].tolist() for row in visible]
    assert met[metadata.num_tokens :] == [[]] * (metadata.padded_tokens - metadata.num_tokens)
    for (run, position), keys in zip(_tokens(runs), met, strict=False):
        own, size = slots[id(run)], group.block_size
        oldest = max(run.first - window + 1, 0) // tokens_per_block(metadata.config, group)
        in_view = [slot // size for slot in list(own.values())[oldest * size :: size]]
        if 0 not in in_view and len(set(in_view)) == len(in_view):  # Else no mask can be right.
            assert keys == sorted(slot for p, slot in own.items() if 0 <= position - p < window)


def _check_recurrent(metadata, index, runs, decode_rows, num_decodes):
    group, rows, width = metadata.group, metadata.padded_requests, 1 + metadata.config.max_drafts
    prefills, size = runs[num_decodes:], group.recurrent.chunk_size
    if group.backend == "mamba2":
        chunks = [
            (i, len(list(positions)))
            for i, run in enumerate(prefills)
            for _, positions in groupby(range(run.first, run.seq_len), lambda p: p // size)
        ]
        _compare(
            metadata,
            cu_chunk_seqlens=_starts(length for _, length in chunks),
            seq_idx=[i for i, _ in chunks],
            last_chunk_indices=list({i: at for at, (i, _) in enumerate(chunks)}.values()),
        )
    if group.backend == "gdn":
        counts = [ceil(run.tokens / size) for run in prefills]
        chunks = [[i, chunk] for i, count in enumerate(counts) for chunk in range(count)]
        _compare(metadata, chunk_offsets=_starts(counts), chunk_indices=chunks)
    if not moves_state(group):
        _compare(metadata, block_table=_table(metadata, index, runs))
        return

    real = [run.request for run in runs if run.request]
    states = _pad(
        (r.blocks[index][r.state_index[index] :][:width] for r in real), rows, [0] * width
    )
    running, others = [row[0] for row in states], slice(num_decodes, len(runs))
    started = _pad((bool(run.request and run.first) for run in runs), rows, False)
    _compare(metadata, state_indices=states, running_indices=running, has_initial_state=started)
    _compare(metadata, num_accepted_tokens=_pad((r.accepted[index] for r in real), rows, 1))
    if group.backend == "mamba2":
        _compare(metadata, decode_state_indices=states[:decode_rows])
        _compare(
            metadata, prefill_state_indices=running[others], has_initial_states=started[others]
        )
    if group.backend == "gdn":
        queries = _pad((run.tokens for run in runs), rows)
        spec, others = (slice(decode_rows), others) if width > 1 else (slice(0), slice(None))
        _compare(
            metadata,
            num_spec_tokens=sum(queries[spec]),
            spec_query_start_loc=_starts(queries[spec]),
            spec_state_indices=states[spec],
            non_spec_query_start_loc=_starts(queries[others]),
            non_spec_state_indices=running[others],
        )
