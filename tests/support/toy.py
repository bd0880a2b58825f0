"""An exact toy model that runs in a worker's real tensors, and raises on any wrong read.

    toy = Toy(worker)
    for frame in worker:
        toy.forward(frame, sequences)  # each request's tokens from 0 to seq_len, in step order
    toy.check_block(group, block, tokens)  # the block ends exactly this prefix

Whatever a layer keeps for a token (a key and value, a conv row, a temporal state) is the hash of
the prefix up to that token, spread over all of its bytes. So no value is right by accident.
"""

import numpy as np
import torch

from kvkeeper.config.geometry import cp_world, is_attention, kernel_split, tokens_per_block
from kvkeeper.v1 import config_pb2 as pb

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _odd_numbers(seed, count):
    return np.random.default_rng(seed).integers(2**64, size=count, dtype=np.uint64) | 1


_WEIGHTS = _odd_numbers(0, 1 << 18)


class WrongRead(AssertionError):
    pass


def prefix_hashes(tokens):
    """Entry i is the hash of tokens[: i + 1]."""
    return ((np.asarray(tokens, np.uint64) + 1) * _WEIGHTS[: len(tokens)]).cumsum()


def _host(tensor):
    return tensor.cpu().numpy()


def _runs(starts, stops):
    """(i, j) for each j from starts[i] to stops[i] - 1, as two arrays."""
    counts = stops - starts
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) + (stops - counts.cumsum())[owners]


class _Cells:
    """One tensor as cells that each stand for a hash. The leading axes pick the cell."""

    def __init__(self, name, tensor, leading_axes, seed):
        self.name = name
        words = tensor.view(_INTEGERS[tensor.element_size()])
        words = words.movedim(leading_axes, tuple(range(len(leading_axes))))
        self._on_host = words.device.type == "cpu"
        self._words = words.numpy() if self._on_host else words
        self.shape = words.shape
        cell = words.shape[len(leading_axes) :]
        self._spread = _odd_numbers(seed, cell.numel()).reshape(cell)
        self._dtype = np.dtype(f"i{tensor.element_size()}")

    def _values(self, hashes):
        high_bits = np.multiply.outer(hashes, self._spread) >> (64 - 8 * self._dtype.itemsize)
        return high_bits.astype(self._dtype)

    def write(self, index, hashes):
        values = self._values(hashes)
        if not self._on_host:
            values = torch.from_numpy(values).to(self._words.device)
        self._words[index] = values

    def check(self, index, hashes, requests, positions):
        found = self._words[index] if self._on_host else _host(self._words[index])
        wrong = found != self._values(hashes)
        if wrong.any():
            i = np.argwhere(wrong)[0, 0]
            raise WrongRead(
                f"{self.name}{[int(axis[i]) for axis in index]} does not hold "
                f"position {positions[i]} of the batch's request {requests[i]}"
            )


class _Batch:
    """Requests in batch order, with the prefix hashes of all their tokens."""

    def __init__(self, sequences, firsts, drafts):
        self.ends = np.array([len(tokens) for tokens in sequences])
        self.firsts, self.drafts = np.asarray(firsts, np.int64), np.asarray(drafts, np.int64)
        # Each request's hashes follow a zero, which stands for the positions before its first.
        self._starts = (self.ends + 1).cumsum() - self.ends
        self._hashes = np.zeros(self._starts[-1] + self.ends[-1], np.uint64)
        for start, tokens in zip(self._starts.tolist(), sequences, strict=True):
            self._hashes[start : start + len(tokens)] = prefix_hashes(tokens)

    def hashes(self, requests, positions):
        return self._hashes[self._starts[requests] + np.maximum(positions, -1)]


class _Attention:
    def __init__(self, config, group, tensors, seed):
        self._window, self._page = group.attention.window, group.attention.kernel_block_size
        self._span, self._split = tokens_per_block(config, group), kernel_split(group)
        self._ranks, self._parallel = cp_world(config), config.context_parallel
        self._layers = []
        for i, (name, view) in enumerate(zip(group.layers, group.views, strict=True)):
            # Any axis of a page's length serves as the token axis, if it is always the same one.
            axes = (a for a, n in enumerate(view.shape) if n == self._page and a != view.block_axis)
            self._layers.append(
                _Cells(name, tensors[name], (view.block_axis, next(axes)), (*seed, i))
            )

    def _own(self, requests, positions):
        """This rank's share of the tokens: a mask, then those tokens with their local places."""
        if self._ranks == 1:
            return slice(None), requests, positions, positions
        turn, offset = np.divmod(positions, self._parallel.interleave)
        own = turn % self._ranks == self._parallel.rank
        places = turn // self._ranks * self._parallel.interleave + offset
        return own, requests[own], positions[own], places[own]

    def forward(self, metadata, batch):
        own, requests, positions, _ = self._own(*_runs(batch.firsts, batch.ends))
        slots = _host(metadata.slot_mapping)
        own_slots = slots[: metadata.num_tokens][own]
        if (own_slots < self._page).any() or np.count_nonzero(slots != -1) != len(own_slots):
            raise WrongRead(f"slots {slots.tolist()} are not just those of this rank's tokens")
        for layer in self._layers:
            layer.write(np.divmod(own_slots, self._page), batch.hashes(requests, positions))

        oldest = np.maximum(batch.firsts - self._window + 1, 0) * bool(self._window)
        _, requests, positions, places = self._own(*_runs(oldest, batch.ends))
        block_indices, offsets = np.divmod(places, self._page)
        index = _host(metadata.block_table)[requests, block_indices], offsets
        self._check(index, batch, requests, positions)

    def check_block(self, block, batch):
        _, requests, positions, places = self._own(*_runs(batch.ends - self._span, batch.ends))
        block_indices, offsets = np.divmod(places, self._page)
        self._check(
            (block * self._split + block_indices % self._split, offsets), batch, requests, positions
        )

    def _check(self, index, batch, requests, positions):
        hashes = batch.hashes(requests, positions)
        for layer in self._layers:
            layer.check(index, hashes, requests, positions)


class _Recurrent:
    """The kernels' side of the contract: reads through the accepted count, writes every draft."""

    def __init__(self, config, group, tensors, seed):
        self._temporal, self._conv = [], []
        for i, name in enumerate(group.layers):
            for j, state in enumerate(group.recurrent.states):
                label, tensor = f"{name} state {j} ", tensors[name][j]
                block_axis = group.views[i * len(group.recurrent.states) + j].block_axis
                if state.kind == pb.STATE_KIND_TEMPORAL:
                    self._temporal.append(_Cells(label, tensor, (block_axis,), (*seed, i, j)))
                    continue
                others = [axis for axis in range(3) if axis != block_axis]
                row_axis = others[state.kind == pb.STATE_KIND_CONV_TRANSPOSED]
                cells = _Cells(label, tensor, (block_axis, row_axis), (*seed, i, j))
                self._conv.append((cells, cells.shape[1] - config.max_drafts))

    def forward(self, metadata, batch):
        count = len(batch.ends)
        blocks = _host(metadata.state_indices)[:count]
        if (_host(metadata.has_initial_state)[:count] != (batch.firsts > 0)).any():
            raise WrongRead(f"has_initial_state is wrong for first positions {batch.firsts}")
        self._check(blocks, _host(metadata.num_accepted_tokens)[:count] - 1, batch)

        zeros, verified = np.zeros(count, np.int64), batch.ends - batch.drafts
        requests, drafts = _runs(zeros, batch.drafts + 1)
        hashes = batch.hashes(requests, verified[requests] - 1 + drafts)
        for cells in self._temporal:
            cells.write((blocks[requests, drafts],), hashes)
        for cells, width in self._conv:
            requests, rows = _runs(zeros, batch.drafts + width)
            hashes = batch.hashes(requests, verified[requests] - width + rows)
            cells.write((blocks[requests, 0], rows), hashes)

    def check_block(self, block, batch):
        self._check(np.array([[block]]), np.array([0]), batch)

    def _check(self, blocks, shifts, batch):
        """That each request that has a state finds the one after its first position."""
        started = batch.firsts > 0
        requests = np.flatnonzero(started)
        positions = batch.firsts[requests] - 1
        index, hashes = (blocks[requests, shifts[requests]],), batch.hashes(requests, positions)
        for cells in self._temporal:
            cells.check(index, hashes, requests, positions)
        for cells, width in self._conv:
            requests, positions = _runs(batch.firsts - width * started, batch.firsts)
            rows = positions - batch.firsts[requests] + width + shifts[requests]
            hashes = batch.hashes(requests, positions)
            cells.check((blocks[requests, 0], rows), hashes, requests, positions)


class Toy:
    def __init__(self, worker):
        config, tensors = worker.config, {**worker.kv, **worker.states}
        self._groups = [
            (_Attention if is_attention(group) else _Recurrent)(config, group, tensors, (1, index))
            for index, group in enumerate(config.groups)
        ]

    def forward(self, frame, sequences):
        """Runs a frame. `sequences` has each request's tokens so far, drafts too, in step order."""
        count = frame.num_requests
        batch = _Batch(
            [sequences[i] for i in frame.order_host.tolist()],
            frame.num_computed_tokens_host.numpy()[:count],
            frame.num_drafts_host.numpy()[:count],
        )
        if frame.seq_lens_host.tolist()[:count] != batch.ends.tolist():
            raise WrongRead(
                f"seq_lens is {frame.seq_lens_host.tolist()}, not {batch.ends.tolist()}"
            )
        for group, metadata in zip(self._groups, frame.groups, strict=True):
            group.forward(metadata, batch)

    def check_block(self, group, block, tokens):
        """That a completed or indexed block is the last one of exactly these tokens."""
        self._groups[group].check_block(block, _Batch([tokens], [len(tokens)], [0]))
