"""Where a token's keys and values go. Each rule is plain arithmetic on non-negative integers,
which both `numba.njit` and `triton.jit` compile; only the loops around them differ.
"""


def owner_of(position: int, interleave: int, world: int) -> int:
    """The context-parallel rank that keeps this token."""
    return position // interleave % world


def local_position(position: int, interleave: int, world: int) -> int:
    """The token's position among those that its owner keeps."""
    return position // (interleave * world) * interleave + position % interleave


def slot_of(block: int, local: int, block_size: int) -> int:
    """`block` is the row's entry at `local // block_size`. The result needs 64 bits."""
    return block * block_size + local % block_size


def page_of(block: int, column: int, split: int) -> int:
    """The kernel block at a table's column. `block` is the row's at `column // split`."""
    return block * split + column % split
