"""Where a token's keys and values go, and which blocks a request still needs.

Each rule is plain arithmetic on non-negative integers. Python runs it as it is, and Numba and
Triton compile it, so only the loops around it differ.
"""

STATE_WINDOW = 2
"""A recurrent state is needed as the last token's keys would be: by a window of two tokens."""


def first_needed_block(position: int, window: int, tokens_per_block: int) -> int:
    """The index of the first block in a row that the token at `position`, or a later one, reads.

    `window` is the tokens that a query sees, itself included, and 0 means all. The blocks before
    that one may be another request's by now.
    """
    return max(position - window + 1, 0) // tokens_per_block if window else 0


def owner_of(position: int, interleave: int, world: int) -> int:
    """The context-parallel rank that keeps this token."""
    return position // interleave % world


def local_position(position: int, interleave: int, world: int) -> int:
    """The token's position among those that its owner keeps."""
    return position // (interleave * world) * interleave + position % interleave


def slot_of(block: int, local: int, block_size: int) -> int:
    """`block` is the row's entry at `local // block_size`. The result needs 64 bits."""
    return block * block_size + local % block_size


def page_of(block: int, page_index: int, split: int) -> int:
    """The kernel block at an index of a frame's table. `block` is at `page_index // split`."""
    return block * split + page_index % split
