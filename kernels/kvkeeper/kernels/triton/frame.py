"""The frame kernel in Triton, and the work that the host makes for it.

The host cuts the spans into *pieces* of equal length, so that a one-token decode and a long table
row load the programs alike. It sends along the block ids that each piece needs, so the kernel
keeps no table, and reads only twice before it writes.
"""

from typing import Any, NamedTuple

import numpy as np
import triton.language as tl

from kvkeeper.config.geometry import round_up
from kvkeeper.kernels import fill_ops as s
from kvkeeper.kernels import rules
from kvkeeper.kernels.compiler.jit import entry, jit, quotient
from kvkeeper.kernels.tables import Int32s, Int64s, Records, Tables, record
from kvkeeper.kernels.triton import launches
from kvkeeper.kernels.triton.jit import DeviceFunction, Kernel


class FrameShape(NamedTuple):
    pieces: int
    """Per program."""
    elements: int
    """Per piece."""
    warps: int = 1


GPU_SHAPE = FrameShape(pieces=4, elements=128, warps=4)
INTERPRETER_SHAPE = FrameShape(pieces=256, elements=16)
"""Interpreted time goes by the number of programs."""

PIECE = record(
    op="i4",  # The first four are as in a span.
    target="i4",
    count="i4",
    start="i4",
    step="i4",  # A ramp's step, or else how many positions or columns one block id stands for.
    ids="i4",  # Where the row's first entry would be among the work's block ids.
)

# Triton's disk cache notices a changed constant only if it is a global of this type.
OP, TARGET, COUNT, START, STEP, IDS, PIECE_WORDS = map(tl.constexpr, range(PIECE.itemsize // 4 + 1))
WORLD, RANK, INTERLEAVE, HEADER_WORDS = map(tl.constexpr, range(4))
RAMP32, RAMP64, SLOTS, COLUMNS = map(tl.constexpr, (s.RAMP32, s.RAMP64, s.SLOTS, s.COLUMNS))

owner_of = DeviceFunction(rules.owner_of)
local_position = DeviceFunction(rules.local_position)
slot_of = DeviceFunction(rules.slot_of)
page_of = DeviceFunction(rules.page_of)


class FrameEncoder:
    """Turns the spans in use into launches."""

    def __init__(self, tables: Tables, fill_ops: s.FillOps, shape: FrameShape) -> None:
        self._fill_ops, self._shape = fill_ops, shape
        self._header = np.array([tables.cp_world, tables.cp_rank, tables.cp_interleave], np.int32)
        # Half of a launch's work may be pieces, and the other half block ids.
        half = (launches.MOST_WORK_BYTES - self._header.nbytes) // 2
        self._pieces = np.zeros(half // PIECE.itemsize // shape.pieces * shape.pieces, PIECE)
        self._ids = np.zeros(half // 4, np.int32)
        self._progress = np.zeros(2, np.int64)
        self._arguments = tables, fill_ops, shape.elements, self._pieces, self._ids, self._progress
        self._cut = entry(_cut, *self._arguments)

    def encode(self) -> bytes:
        encoded, words = [], self._pieces.view(np.int32).reshape(len(self._pieces), -1)
        self._progress.fill(0)
        while (counts := self._cut(*self._arguments))[0]:
            num_pieces, num_ids = counts
            padded = round_up(num_pieces, self._shape.pieces)
            words[num_pieces:padded] = 0
            work = self._header, words[:padded], self._ids[:num_ids]
            encoded.append(launches.encode(launches.FRAME, (padded // self._shape.pieces, 1), work))
        return b"".join(encoded)


@jit
def _cut(
    tables: Tables,
    fill_ops: s.FillOps,
    elements: int,
    pieces: Records,
    ids: Int32s,
    progress: Int64s,
) -> tuple[int, int]:
    """Fills `pieces` and `ids` as far as they go, and counts both.

    It goes on from element `progress[1]` of span `progress[0]`, and leaves there where it stopped.
    """
    index, done = progress
    num_pieces = num_ids = 0
    while index < fill_ops.used[0] and num_pieces < len(pieces) and num_ids + elements <= len(ids):
        fill_op, piece = fill_ops.items[index], pieces[num_pieces]
        op, start, count = fill_op.op, fill_op.start + done, min(fill_op.count - done, elements)
        piece.target = fill_op.target if op == s.COLUMNS else fill_op.target + done
        if op == s.RAMP32 or op == s.RAMP64:
            piece.start, piece.step = fill_op.start + done * fill_op.step, fill_op.step
        elif op == s.PAGES and not fill_op.low <= start < fill_op.high:
            op, count = s.RAMP32, min(count, fill_op.low - start) if start < fill_op.low else count
            piece.start = piece.step = 0
        else:
            group = tables.groups[fill_op.group]
            count = min(count, fill_op.high - start) if op == s.PAGES else count
            per_id = group.tokens_per_block if op == s.SLOTS else group.split
            first, last = quotient(start, per_id), quotient(start + count - 1, per_id)
            piece.start, piece.step, piece.ids = start, per_id, num_ids - first
            row = tables.block_ids[group.table_start + fill_op.row * group.width :]
            for block in row[first : last + 1]:
                ids[num_ids] = block
                num_ids += 1
        piece.op, piece.count = op, count
        num_pieces += 1
        done += count
        if done == fill_op.count:
            index, done = index + 1, 0
    progress[0], progress[1] = index, done
    return num_pieces, num_ids


def compile_frame_kernel(capability: int, shape: FrameShape) -> Any:
    constants = {"PIECES": shape.pieces, "ELEMENTS": shape.elements}
    return frame_kernel.compile(capability, ("i32", "i32"), shape.warps, **constants)


@Kernel
def frame_kernel(
    words: tl.tensor,  # int32: the frame
    work: tl.tensor,  # int32: [HEADER_WORDS], pieces [programs * PIECES, PIECE_WORDS], block ids
    PIECES: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    world, interleave = tl.load(work + WORLD), tl.load(work + INTERLEAVE)
    pieces = work + HEADER_WORDS
    ids = pieces + tl.num_programs(0) * PIECES * PIECE_WORDS

    # What holds for a whole piece is [PIECES, 1]. A piece past the last has a count of 0.
    piece = pieces + (tl.program_id(0) * PIECES + tl.arange(0, PIECES)[:, None]) * PIECE_WORDS
    op, start, step = tl.load(piece + OP), tl.load(piece + START), tl.load(piece + STEP)
    target = tl.load(piece + TARGET).to(tl.int64)
    i = tl.arange(0, ELEMENTS)[None, :]
    in_piece = i < tl.load(piece + COUNT)

    # Each element needs at most one block id. `at` is a position, or else a column.
    is_ramp, is_slot, is_column = (op == RAMP32) | (op == RAMP64), op == SLOTS, op == COLUMNS
    at, per_id = start + i, tl.maximum(step, 1)
    block = tl.load(ids + tl.load(piece + IDS) + at // per_id, in_piece & ~is_ramp, 0)
    ramp = start + i * step

    local, block_size = local_position(at, interleave, world), tl.maximum(per_id // world, 1)
    is_ours = owner_of(at, interleave, world) == tl.load(work + RANK)
    slot = tl.where(is_ours, slot_of(block.to(tl.int64), local, block_size), -1)
    is_wide = is_slot | (op == RAMP64)
    wide_words = words.to(tl.pointer_type(tl.int64))
    tl.store(wide_words + target + i, tl.where(is_slot, slot, ramp), in_piece & is_wide)

    page = page_of(block, at, per_id)
    word = tl.where(is_column, at, tl.where(is_ramp, ramp, page))
    tl.store(words + target + tl.where(is_column, page, i), word, in_piece & ~is_wide)
