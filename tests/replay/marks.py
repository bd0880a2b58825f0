"""Finds out which states the server has copied, from nothing but the bytes.

The arena is filled with random marks, so each row of each state can be recognised wherever it turns
up. After every look the marks are put back.
"""

import numpy as np
import torch

from kvkeeper.config.dtypes import item_size
from kvkeeper.config.geometry import is_attention
from kvkeeper.v1.config_pb2 import STATE_KIND_TEMPORAL


class Marks:
    def __init__(self, worker):
        self._arena, self._config = worker.arena, worker.config
        self._marks = np.random.default_rng(0).integers(256, size=len(self._arena), dtype=np.uint8)
        self._arena.copy_(torch.from_numpy(self._marks))
        depth = max(len(group.layers) for group in self._config.groups)
        self._layer_bytes = self._config.arena_bytes // depth
        self._page_bytes = self._config.groups[0].page_bytes
        self._origins = {}
        for group in self._config.groups:
            for view in () if is_attention(group) else group.views:
                rows = _rows(self._marks, view)
                for block, row in np.ndindex(rows.shape[:2]):
                    self._origins[view.offset, rows[block, row].tobytes()] = block, row

    def copies_before(self, frame):
        """The frame says whose each block is, also for the copies after it."""
        self._owners, order, written = {}, frame.order_host.tolist(), set()
        for index, metadata in enumerate(frame.groups):
            if is_attention(metadata.group):
                written.update((metadata.slot_mapping // metadata.group.block_size).tolist())
                continue
            for request, blocks in zip(order, metadata.state_indices.tolist(), strict=False):
                self._owners |= dict.fromkeys(blocks, (request, index))
        return self.copies(may_be_zeroed=written)

    def copies(self, may_be_zeroed=()):
        """Records as in a trace, with each request as its index in the step. It raises on a
        change that no record describes.
        """
        now = self._arena.cpu().numpy()
        changed = np.flatnonzero(now.view(np.int64) != self._marks.view(np.int64)) * 8
        records = []
        for block in np.unique(changed % self._layer_bytes // self._page_bytes).tolist():
            layers = now.reshape(-1, self._layer_bytes)
            page = layers[:, block * self._page_bytes :][:, : self._page_bytes]
            if page.any() or block not in may_be_zeroed:
                records += self._copies_into(now, block)
        if len(changed):
            self._arena.copy_(torch.from_numpy(self._marks))
        if self._arena.is_cuda:
            torch.cuda.synchronize(self._arena.device)
        return records

    def _copies_into(self, now, block):
        # Groups overlay each other, so go by whose block the copy reads or writes.
        for index, group in enumerate(self._config.groups):
            records, states = [], group.recurrent.states
            for number, state in enumerate(states):
                views = group.views[number :: len(states)]
                runs = {self._copied_run(now, view, block) for view in views}
                if len(runs) > 1:
                    raise AssertionError(f"block {block}'s layers got different copies: {runs}")
                if run := runs.pop():
                    source, row, rows = run
                    request, owner = self._owners.get(block) or self._owners.get(source, (0, None))
                    kind = "temporal" if state.kind == STATE_KIND_TEMPORAL else "conv"
                    records.append(
                        {"req": request, "group": owner, "state": number, "kind": kind}
                        | {"src_block": source, "dst_block": block, "src_row": row, "rows": rows}
                    )
            if records and all(record["group"] == index for record in records):
                return records
        raise AssertionError(f"block {block} has changed, and not by a copy of a request's state")

    def _copied_run(self, now, view, block):
        """(block, first row, rows) of the marks that this block's leading rows now hold."""
        rows = _rows(now, view)[block]
        changed = np.flatnonzero((rows != _rows(self._marks, view)[block]).any(axis=1))
        if not len(changed):
            return None
        origins = [self._origins.get((view.offset, r.tobytes())) for r in rows[: changed[-1] + 1]]
        source, first = origins[0] or (None, 0)
        is_run = origins == [(source, first + i) for i in range(len(origins))]
        return (source, first, len(origins)) if is_run else None


def _rows(arena, view):
    """A state as bytes: [blocks, rows, bytes per row]."""
    item = item_size(view.dtype)
    block_stride, row_bytes = view.strides[0] * item, view.strides[1] * item
    shape, strides = (*view.shape[:2], row_bytes), (block_stride, row_bytes, 1)
    return np.ndarray(shape, np.uint8, arena, view.offset, strides)
