"""A step as compiled code reads it: named columns of int32 in one buffer."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from kvkeeper.kernels.compiler.jit import slicer
from kvkeeper.kernels.tables import Int32s, Int64s

Field = IntEnum(
    "Field",
    """NUMBER EPOCH RELEASED_ROWS ADMITTED_IDS ADMITTED_ROWS ADMITTED_POSITIONS APPENDED_ROWS
    APPENDED_COUNTS APPENDED_BLOCKS ROWS NUM_TOKENS NUM_DRAFTS POSITIONS KEEP_ORDER LOOKAHEAD
    WRITTEN_BLOCKS ZEROED_BLOCKS COPY_SOURCES COPY_TARGETS EMBEDDING_ROWS EMBEDDING_POSITIONS
    EMBEDDING_LENGTHS PADDED_TOKENS PADDED_REQUESTS SPLIT_POINTS PUBLISHED_GROUPS PUBLISHED_BLOCKS
    PUBLISHED_TOKENS PUBLISHED_HASHES ATTACHMENT INDEX_GENERATION""",
    start=0,
)


class ParsedStep(NamedTuple):
    words: Int32s
    starts: Int64s  # [fields] where a column starts in `words`, or a byte string in its message
    sizes: Int64s  # [fields] the length of a column or a byte string, or a number's value


def new_columns(num_words: int) -> ParsedStep:
    return ParsedStep(np.zeros(num_words, np.int32), *np.zeros((2, len(Field)), np.int64))


@slicer
def values_of(step: ParsedStep, field: Field) -> Int32s:
    start = step.starts[field.value]
    return step.words[start : start + step.sizes[field.value]]


@slicer
def size(step: ParsedStep, field: Field) -> int:
    return step.sizes[field.value]  # type: ignore[no-any-return]
