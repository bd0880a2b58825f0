"""Views reduced to the runs of bytes that make up a block: all that the copy kernels see."""

from typing import NamedTuple


class Segment(NamedTuple):
    """Block b owns, for each lane and row, `cell_bytes` bytes at
    `offset + b * block_stride + lane * lane_stride + row * row_stride`. All in bytes.

    Only a conv window has more than one row: a state move shifts it along its rows.
    """

    offset: int
    block_stride: int
    cell_bytes: int
    lanes: int = 1
    lane_stride: int = 0
    rows: int = 1
    row_stride: int = 0
    is_window: bool = False
