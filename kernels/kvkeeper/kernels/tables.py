"""What the server knows of a cache's rows and blocks, as arrays that compiled code can use.

Workers cannot reach any of it, so it is trusted to address memory.
"""

from enum import IntEnum
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvkeeper.config.geometry import cp_world, kernel_split, row_width, tokens_per_block
from kvkeeper.kernels.compiler.jit import helper, jitable
from kvkeeper.kernels.rules import STATE_WINDOW, first_needed_block
from kvkeeper.v1 import config_pb2
from kvkeeper.v1.config_pb2 import CacheConfig, Group

Int32s: TypeAlias = NDArray[np.int32]
Int64s: TypeAlias = NDArray[np.int64]
Records: TypeAlias = NDArray[np.void]


def record(**fields: str) -> np.dtype[np.void]:
    return np.dtype(list(fields.items()), align=True)


class Kind(IntEnum):
    ATTENTION = 0
    ALIGNED = config_pb2.STATE_MODE_ALIGNED
    PER_REQUEST = config_pb2.STATE_MODE_PER_REQUEST
    EXTERNAL = config_pb2.STATE_MODE_EXTERNAL


# A block's content is zeros, an attention group's dtype (a positive value), or anything else.
ZEROS, FOREIGN = 0, -1
UNKNOWN_TOKENS = -1
"""The worker has declared that it writes the block, and the server does not know with what."""
NOBODY = -1

# The origin of a block's or a request's values is the worst of all that they were computed from.
CURRENT = 0
DROPPED = 1  # They rest on bytes from before the index was last dropped.
OTHER_MODEL = 2  # They rest on bytes that another model wrote.

GROUP = record(
    kind="i8",
    block_size="i8",
    tokens_per_block="i8",  # The block size times the context-parallel ranks, for attention.
    split="i8",  # Kernel blocks per block.
    window="i8",  # The attention window, or 0.
    table_start="i8",  # Where the group's rows start in `block_ids`.
    width="i8",  # Blocks per row.
    content="i8",  # What the group's layers leave in a block.
    chunk_size="i8",
)
ROW = record(
    admitted_serial="i8",  # The serial of the step that admitted the request, or 0 in a free row.
    computed="i8",  # Tokens.
    origin="i8",
)
CELL = record(  # One group's part of a row.
    length="i4",  # Blocks in the row.
    kept="i4",  # How many of them were there before the step that is being validated.
    fresh="i4",  # Where the others start in that step's appended blocks.
    state_index="i4",  # The block index of the running state, or -1 before there is one.
    state_block="i4",  # The block at that index, or 0 if not known. It spares a look at the row.
    accepted="i4",  # 1 + the drafts accepted in the last step.
)
BLOCK = record(  # It has 32 bytes, so that each lies within one cache line.
    written_at="i8",  # The serial of the last validated step that writes the block.
    claim="i8",  # Scratch of validation: the last serial that claimed it, and the claimant.
    claimed_by="i4",  # row * groups + group, for the last request that wrote it.
    state_tokens="i4",  # The length of the prefix whose state, or last keys and values, it holds.
    newest_entry="i4",  # Its newest entry in the prefix index, or 0.
    content="i1",
    group="i1",  # The group that wrote it.
    origin="i1",
)


class Tables(NamedTuple):
    groups: Records  # [groups] GROUP
    rows: Records  # [max_requests] ROW
    cells: Records  # [max_requests, groups] CELL
    block_ids: Int32s  # each group's [max_requests, width], end to end
    pool: Records  # [num_blocks] BLOCK, which is the block store's
    graph_sizes: Int64s
    max_batch_tokens: int
    max_model_len: int
    max_drafts: int
    moves_state: bool  # whether any group's states are ours to move
    cp_world: int
    cp_rank: int
    cp_interleave: int
    parts: int
    decode_threshold: int
    prefill_threshold: int


@helper
def copy_cell(target: np.record, source: np.record) -> None:
    """Numba assigns a whole record byte by byte."""
    target.length, target.kept, target.fresh = source.length, source.kept, source.fresh
    target.state_index, target.state_block = source.state_index, source.state_block
    target.accepted = source.accepted


def past_blocks(group: np.record, tokens: int) -> tuple[int, int]:
    """The range of a row that a request reads its past from, if it goes on after so many tokens."""
    per_block = group["tokens_per_block"]
    if group["kind"] == Kind.PER_REQUEST.value:
        return 0, min(tokens, 1)
    window = group["window"] if group["kind"] == Kind.ATTENTION.value else STATE_WINDOW
    return first_needed_block(tokens, window, per_block), (tokens - 1) // per_block + 1


jitable(first_needed_block, past_blocks)


def kind_of(group: Group) -> Kind:
    return Kind(group.recurrent.mode) if group.HasField("recurrent") else Kind.ATTENTION


def table_entries(config: CacheConfig) -> int:
    return config.max_requests * sum(row_width(config, group) for group in config.groups)


def new_pool(config: CacheConfig) -> Records:
    """A BLOCK for each block, aligned to its size."""
    room = np.zeros((config.num_blocks + 1) * BLOCK.itemsize, np.uint8)
    return np.frombuffer(room.data, BLOCK, config.num_blocks, -room.ctypes.data % BLOCK.itemsize)


def new_groups(config: CacheConfig) -> Records:
    dtypes = [group.attention.dtype for group in config.groups]
    groups = np.zeros(len(config.groups), GROUP)
    table_start = 0
    for index, group in enumerate(config.groups):
        kind = kind_of(group)
        groups[index] = (
            kind,
            group.block_size,
            tokens_per_block(config, group),
            kernel_split(group),
            group.attention.window,
            table_start,
            row_width(config, group),
            1 + dtypes.index(group.attention.dtype) if kind is Kind.ATTENTION else FOREIGN,
            group.recurrent.chunk_size,
        )
        table_start += config.max_requests * row_width(config, group)
    return groups


def new_tables(config: CacheConfig, pool: Records) -> Tables:
    groups = new_groups(config)
    return Tables(
        groups=groups,
        rows=np.zeros(config.max_requests, ROW),
        cells=np.zeros((config.max_requests, len(groups)), CELL),
        block_ids=np.zeros(table_entries(config), np.int32),
        pool=pool,
        graph_sizes=np.array(config.graph_sizes, np.int64),
        max_batch_tokens=config.max_batch_tokens,
        max_model_len=config.max_model_len,
        max_drafts=config.max_drafts,
        moves_state=bool(np.isin(groups["kind"], (Kind.ALIGNED, Kind.PER_REQUEST)).any()),
        cp_world=cp_world(config),
        cp_rank=config.context_parallel.rank,
        cp_interleave=config.context_parallel.interleave,
        parts=config.micro_batching.parts,
        decode_threshold=config.micro_batching.decode_threshold,
        prefill_threshold=config.micro_batching.prefill_threshold,
    )
