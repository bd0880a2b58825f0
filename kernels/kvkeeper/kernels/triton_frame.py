"""The frame kernel in Triton. It keeps its own block tables, which APPEND spans bring up to date.

The host cuts the spans into pieces of equal length, so that a one-token decode and a long table
row load the programs alike.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl

from kvkeeper.config.geometry import ceil_div
from kvkeeper.kernels import rules
from kvkeeper.kernels import spans as s
from kvkeeper.kernels.jit import entry, jit
from kvkeeper.kernels.tables import GROUP, Int32s, Records, Tables
from kvkeeper.kernels.triton_jit import DeviceFunction, Kernel, upload


class FrameShape(NamedTuple):
    pieces: int
    """Per program."""
    elements: int
    """Per piece."""


GPU_SHAPE = FrameShape(pieces=1, elements=256)
GPU_WARPS = 2
INTERPRETER_SHAPE = FrameShape(pieces=256, elements=16)
"""Interpreted time goes by the number of programs."""


def _columns(record: np.dtype[np.void], names: str) -> list[tl.constexpr]:
    """Where the named fields lie in a record of equal fields, then the record's length."""
    fields = record.names or ()
    return [
        *(tl.constexpr(fields.index(name)) for name in names.split()),
        tl.constexpr(len(fields)),
    ]


OP, TARGET, COUNT, START, STEP, GROUP_INDEX, ROW, KEPT, FRESH, LOW, HIGH, SPAN_COLUMNS = _columns(
    s.SPAN, "op target count start step group row kept fresh low high"
)
BLOCK_SIZE, SPLIT, TABLE_START, WIDTH, GROUP_COLUMNS = _columns(
    GROUP, "block_size split table_start width"
)
RAMP32, RAMP64, SLOTS, PAGES, COLUMNS, APPEND = map(
    tl.constexpr, (s.RAMP32, s.RAMP64, s.SLOTS, s.PAGES, s.COLUMNS, s.APPEND)
)

owner_of = DeviceFunction(rules.owner_of)
local_position = DeviceFunction(rules.local_position)
slot_of = DeviceFunction(rules.slot_of)
page_of = DeviceFunction(rules.page_of)


class TritonFramer:
    """Launches the spans in use into a frame, on the current stream."""

    def __init__(
        self, tables: Tables, spans: s.Spans, device: torch.device, shape: FrameShape | None = None
    ) -> None:
        self._shape = shape or (INTERPRETER_SHAPE if device.type == "cpu" else GPU_SHAPE)
        self._tables, self._spans, self._device = tables, spans, device
        self._groups = torch.tensor(tables.groups.view(np.int64), device=device)
        self._block_ids = torch.tensor(tables.block_ids, device=device)
        self._pieces = np.empty((0, 2), np.int32)
        self._cut = entry(_cut, spans.items, 0, self._pieces)

    def warm_up(self, frame: torch.Tensor) -> None:
        """Compiles and loads the kernel, and writes nothing."""
        self._launch(frame, self._spans.items[:0], 0, np.empty(0, np.int32))

    def run(self, frame: torch.Tensor, appended: Int32s) -> None:
        """`frame` is int32."""
        spans = self._spans.items[: self._spans.used[0]]
        num_pieces, num_appended = self._cut(spans, self._shape.elements, self._pieces)
        if num_pieces > len(self._pieces):
            self._pieces = np.empty((2 * num_pieces, 2), np.int32)
            self._cut(spans, self._shape.elements, self._pieces)
        if num_pieces:
            self._launch(frame, spans, num_pieces, appended[:num_appended])

    def _launch(self, frame: torch.Tensor, spans: Records, pieces: int, appended: Int32s) -> None:
        span_words, piece_words = spans.view(np.int32), self._pieces[:pieces].reshape(-1)
        frame_kernel.launch(
            (max(ceil_div(pieces, self._shape.pieces), 1),),
            frame,
            self._block_ids,
            self._groups,
            upload(self._device, piece_words, span_words, appended),
            pieces,
            len(spans),
            WORLD=self._tables.cp_world,
            RANK=self._tables.cp_rank,
            INTERLEAVE=self._tables.cp_interleave,
            PIECES=self._shape.pieces,
            ELEMENTS=self._shape.elements,
            num_warps=GPU_WARPS,
        )


@jit
def _cut(spans: Records, elements: int, pieces: Int32s) -> tuple[int, int]:
    """Lists each piece's span and first element, as far as they fit. Counts them all, and the
    appended blocks in use."""
    num_pieces = num_appended = 0
    for index in range(len(spans)):
        span = spans[index]
        if span.op == s.APPEND:
            num_appended = max(num_appended, span.fresh + span.count)
        for first in range(0, span.count, elements):
            if num_pieces < len(pieces):
                pieces[num_pieces, 0], pieces[num_pieces, 1] = index, first
            num_pieces += 1
    return num_pieces, num_appended


@Kernel
def frame_kernel(
    words: tl.tensor,  # int32: the frame
    block_ids: tl.tensor,  # int32: each group's [max_requests, width], end to end
    groups: tl.tensor,  # int64 [groups, GROUP_COLUMNS]
    work: tl.tensor,  # int32: pieces [num_pieces, 2], spans [num_spans, SPAN_COLUMNS], new blocks
    num_pieces: int,
    num_spans: int,
    WORLD: tl.constexpr,
    RANK: tl.constexpr,
    INTERLEAVE: tl.constexpr,
    PIECES: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    spans = work + 2 * num_pieces
    appended = spans + num_spans * SPAN_COLUMNS

    # What holds for a whole piece is [PIECES, 1]. A piece past the last has a count of 0.
    piece = tl.program_id(0) * PIECES + tl.arange(0, PIECES)[:, None]
    is_piece = piece < num_pieces
    span = spans + tl.load(work + 2 * piece, is_piece, 0) * SPAN_COLUMNS
    op = tl.load(span + OP, is_piece, RAMP32)
    target = tl.load(span + TARGET, is_piece, 0).to(tl.int64)
    start = tl.load(span + START, is_piece, 0)
    i = tl.load(work + 2 * piece + 1, is_piece, 0) + tl.arange(0, ELEMENTS)[None, :]
    in_span = i < tl.load(span + COUNT, is_piece, 0)

    # A ramp's other fields are left over from earlier steps.
    has_row = (op != RAMP32) & (op != RAMP64)
    group = groups + tl.load(span + GROUP_INDEX, has_row, 0) * GROUP_COLUMNS
    block_size = tl.load(group + BLOCK_SIZE, has_row, 1).to(tl.int32)
    split = tl.load(group + SPLIT, has_row, 1).to(tl.int32)
    row = block_ids + tl.load(group + TABLE_START, has_row, 0)
    row += tl.load(span + ROW, has_row, 0) * tl.load(group + WIDTH, has_row, 0)
    kept = tl.load(span + KEPT, has_row, 0)

    # Each element needs at most one entry of its row. `at` is a position, or else a column.
    at = start + i
    is_slot, is_page, is_append = op == SLOTS, op == PAGES, op == APPEND
    local = local_position(at, INTERLEAVE, WORLD)
    column = tl.where(is_append, kept + i, tl.where(is_slot, local // block_size, at // split))
    is_foreign = is_slot & (owner_of(at, INTERLEAVE, WORLD) != RANK)
    is_outside = (at < tl.load(span + LOW, is_page, 0)) | (at >= tl.load(span + HIGH, is_page, 0))
    has_block = in_span & has_row & ~is_foreign & ~(is_page & is_outside)
    # New entries come from the step, since other programs are writing them to the table.
    new = appended + tl.load(span + FRESH, has_row, 0) + (column - kept)
    block = tl.load(row + column, has_block & (column < kept), 0)
    block += tl.load(new, has_block & (column >= kept), 0)
    tl.store(row + column, block, in_span & is_append)

    ramp = start + i * tl.load(span + STEP, is_piece, 0).to(tl.int64)
    slot = tl.where(has_block, slot_of(block.to(tl.int64), local, block_size), -1)
    is_wide = is_slot | (op == RAMP64)
    wide_words = words.to(tl.pointer_type(tl.int64))
    tl.store(wide_words + target + i, tl.where(is_slot, slot, ramp), in_span & is_wide)

    page = tl.where(has_block, page_of(block, at, split), 0)
    is_column = op == COLUMNS
    word = tl.where(is_column, at, tl.where(is_page, page, ramp.to(tl.int32)))
    tl.store(words + target + tl.where(is_column, page, i), word, in_span & ~is_wide & ~is_append)
