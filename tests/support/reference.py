"""What a cache must do with a step, written as plainly as possible and with no care for speed.

It shares no code with the server. tests/support/reference_frames.py says what frames must hold.
"""

import copy
from dataclasses import dataclass, field

import numpy as np
import torch

from kvkeeper.v1 import config_pb2 as pb


class Refused(Exception):
    pass


def require(condition, reason):
    if not condition:
        raise Refused(reason)


def is_attention(group):
    return group.HasField("attention")


def moves_state(group):
    return group.recurrent.mode in (pb.STATE_MODE_ALIGNED, pb.STATE_MODE_PER_REQUEST)


def num_ranks(config):
    return config.context_parallel.decode_ranks * config.context_parallel.prefill_ranks


def tokens_per_block(config, group):
    return group.block_size * (num_ranks(config) if is_attention(group) else 1)


def block_index(config, group, tokens):
    """The index in a row of the block with the last of these tokens, or the state after them."""
    if group.recurrent.mode == pb.STATE_MODE_PER_REQUEST:
        return 0 if tokens else -1
    return (tokens - 1) // tokens_per_block(config, group)


def blocks_for(config, group, tokens):
    return (
        block_index(config, group, tokens) + 1 + (0 if is_attention(group) else config.max_drafts)
    )


@dataclass
class Request:
    computed: int
    blocks: list
    """Per group, as are the next two."""
    state_index: list
    accepted: list


@dataclass
class Run:
    """One request's share of a batch."""

    id: str
    source: int
    source_token: int
    first: int
    tokens: int
    drafts: int
    request: Request | None
    """As the forward pass is to see it. None in a dummy batch."""
    is_decode: bool = False
    embedded: dict = field(default_factory=dict)
    """The embedding at each position."""

    @property
    def seq_len(self):
        return self.first + self.tokens


@dataclass
class Outcome:
    runs: list
    """In batch order."""
    before: list
    """Calls on a `Memory` that precede the forward pass, as (name, *arguments)."""
    after: list


class Reference:
    def __init__(self, config):
        self.config, self.requests, self._dtypes = config, {}, {}

    def apply(self, step, accepted):
        """Raises Refused, and changes nothing, or returns the Outcome."""
        trial = Reference(self.config)
        trial.requests, trial._dtypes = copy.deepcopy(self.requests), dict(self._dtypes)
        trial._change_rows(step)
        runs = trial._schedule(step)
        trial._check_shape(step, runs)
        before = trial._prepare(step, runs)
        seen = copy.deepcopy(runs)
        after = [move for run in runs for move in trial._settle(run, accepted.get(run.id, 1))]
        self.requests, self._dtypes = trial.requests, trial._dtypes
        return Outcome(seen, before, after)

    def _change_rows(self, step):
        config, groups = self.config, self.config.groups
        for id_ in step.release:
            self.requests.pop(id_, None)
        for id_, computed in step.admit.items():
            require(0 <= computed <= config.max_model_len, "admitted position")
            indices = [block_index(config, group, computed) for group in groups]
            self.requests[id_] = Request(computed, [[] for _ in groups], indices, [1] * len(groups))
        require(len(self.requests) <= config.max_requests, "too many requests")
        for id_, lists in step.blocks.items():
            require(id_ in self.requests, "unknown request")
            for group, row, more in zip(groups, self.requests[id_].blocks, lists, strict=True):
                row += more
                require(all(0 <= block < config.num_blocks for block in more), "no such block")
                require(len(row) <= blocks_for(config, group, config.max_model_len), "row full")

    def _schedule(self, step):
        config, runs = self.config, []
        has_state = any(map(moves_state, config.groups))
        for id_, tokens in step.tokens.items():
            require(id_ in self.requests, "unknown request")
            request, drafts = self.requests[id_], step.drafts.get(id_, 0)
            first = step.positions.get(id_, request.computed)
            require(first == request.computed or (first >= 0 and not has_state), "position")
            require(0 <= drafts < tokens and drafts <= config.max_drafts, "token counts")
            require(first + tokens <= config.max_model_len, "too long")
            run = Run(id_, len(runs), sum(r.tokens for r in runs), first, tokens, drafts, request)
            may_lead = not step.keep_order or all(earlier.is_decode for earlier in runs)
            run.is_decode = first > 0 and tokens == 1 + drafts and may_lead
            require(run.is_decode or not (drafts and has_state), "drafts on a prefill")
            runs.append(run)
        return sorted(runs, key=lambda run: not run.is_decode)

    def _check_shape(self, step, runs):
        config, tokens = self.config, sum(step.tokens.values())
        require(tokens <= (step.padded_tokens or tokens) <= config.max_batch_tokens, "batch size")
        require(len(runs) <= (step.padded_requests or len(runs)) <= config.max_requests, "padding")
        points = [0, *step.split_points]
        require(len(points) <= config.micro_batching.parts and points == sorted(points), "splits")
        by_id, ends, count = {run.id: run for run in runs}, {}, 0
        for id_, position, length in step.embeddings:
            end = position + length
            require(id_ in by_id, "embedding of an idle request")
            require(ends.get(id_, 0) <= position <= end <= config.max_model_len, "embedding")
            by_id[id_].embedded |= {position + i: count + i for i in range(length)}
            ends[id_], count = end, count + length

    def _prepare(self, step, runs):
        config, dtypes = self.config, self._dtypes
        if not config.groups:
            return []
        sources, targets = [s for s, _ in step.copies], [t for _, t in step.copies]
        require(all(0 <= block < config.num_blocks for block in sources), "no such block")
        named = [*step.writes, *step.zero, *targets]
        require(all(0 < block < config.num_blocks for block in named), "block cannot be written")
        require(len(set(targets) - set(sources)) == len(targets), "copies meet")
        calls = [("zero", block) for block in step.zero] + [("copy", *c) for c in step.copies]

        prepared = {*step.zero, *targets}
        if any(group.recurrent.mode == pb.STATE_MODE_EXTERNAL for group in config.groups):
            prepared |= set(step.writes)
        writers = {}
        for run in runs:
            for index, group in enumerate(config.groups):
                for at in self._written_columns(run, group, step.lookahead, index):
                    block = run.request.blocks[index][at]
                    require(block != 0, "null block written")
                    require(block not in writers, "two writers")
                    writers[block] = run.id, index
                    is_new = (
                        is_attention(group) and at * tokens_per_block(config, group) >= run.first
                    )
                    dtype = group.attention.dtype
                    if is_new and dtypes.get(block, dtype) != dtype and block not in prepared:
                        calls.append(("zero", block))
        for run in runs:
            for index, group in enumerate(config.groups):
                if moves_state(group):
                    calls += self._pre_copy(run, index, writers)

        for block in step.zero:
            dtypes.pop(block, None)
        for source, target in step.copies:
            dtypes.pop(target, None)
            dtypes |= {target: dtypes[source]} if source in dtypes else {}
        dtypes |= dict.fromkeys(step.writes, "")
        dtypes |= {b: config.groups[index].attention.dtype for b, (_, index) in writers.items()}
        return calls

    def _written_columns(self, run, group, lookahead, index):
        config = self.config
        if is_attention(group):
            start, end, extra = run.first + 1, min(run.seq_len + lookahead, config.max_model_len), 0
        elif moves_state(group):
            start, end, extra = run.seq_len - run.drafts, run.seq_len, run.drafts
        else:
            return ()
        require(len(run.request.blocks[index]) >= blocks_for(config, group, end), "too few blocks")
        return range(block_index(config, group, start), block_index(config, group, end) + extra + 1)

    def _pre_copy(self, run, index, writers):
        request, row = run.request, run.request.blocks[index]
        old, shift = request.state_index[index], request.accepted[index] - 1
        new = block_index(self.config, self.config.groups[index], run.seq_len)
        request.state_index[index] = new
        if old < 0:
            return []
        for block in row[old], row[old + shift]:
            require(block != 0, "null block read")
            require(writers.get(block, (run.id, index)) == (run.id, index), "reads a write")
        if old == new and (run.is_decode or not shift):
            return []
        request.accepted[index] = 1
        return [("move", index, row[old], row[old + shift], row[new], shift)]

    def _settle(self, run, accepted):
        request, certain = run.request, run.seq_len - run.drafts
        request.computed = certain + accepted - 1
        request.accepted = [accepted] * len(request.accepted)
        for index, group in enumerate(self.config.groups):
            boundary = request.computed // group.block_size * group.block_size
            if group.recurrent.mode == pb.STATE_MODE_ALIGNED and boundary >= certain:
                row, running = request.blocks[index], request.state_index[index]
                full, shift = boundary // group.block_size - 1, boundary - certain
                yield "move", index, row[running], row[running + shift], row[full], shift
                if full == running:
                    request.accepted[index] = 1


class Memory:
    """A copy of the arena. Blocks and states are arrays of their bytes' addresses."""

    def __init__(self, config):
        self._config, self.bytes = config, np.zeros(config.arena_bytes, np.uint8)
        self._views = [list(map(self._addresses, group.views)) for group in config.groups]
        pieces = [v.reshape(config.num_blocks, -1) for views in self._views for v in views]
        self._blocks = np.concatenate(pieces or [np.zeros((1, 0), int)], axis=1)

    @staticmethod
    def _addresses(view):
        item = getattr(torch, view.dtype).itemsize
        elements = np.tensordot(np.array(view.strides, int), np.indices(list(view.shape)), 1)
        return np.moveaxis(
            view.offset + item * elements[..., None] + range(item), view.block_axis, 0
        )

    def scribble(self, rng):
        self.bytes[self._blocks] = rng.integers(256, size=self._blocks.shape, dtype=np.uint8)

    def zero(self, block):
        self.bytes[self._blocks[block]] = 0

    def copy(self, source, target):
        self.bytes[self._blocks[target]] = self.bytes[self._blocks[source]]

    def move(self, group, conv_source, temporal_source, target, shift):
        states = self._config.groups[group].recurrent.states
        for number, view in enumerate(self._views[group]):
            kind = states[number % len(states)].kind
            if kind == pb.STATE_KIND_TEMPORAL:
                self.bytes[view[target]] = self.bytes[view[temporal_source]]
                continue
            rows = view.swapaxes(1, 2) if kind == pb.STATE_KIND_CONV_TRANSPOSED else view
            self.bytes[rows[target, : rows.shape[1] - shift]] = self.bytes[
                rows[conv_source, shift:]
            ]
