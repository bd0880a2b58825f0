"""What the server knows of a cache's rows and blocks, as arrays that compiled code can use.

Workers cannot reach any of it, so it is trusted to address memory.
"""

from enum import IntEnum
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvkeeper.config.geometry import cp_world, kernel_split, row_width, tokens_per_block
from kvkeeper.kernels.compiler.jit import helper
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


# What a block's bytes are. Positive values stand for the attention groups' dtypes.
ZEROS, FOREIGN = 0, -1
UNKNOWN_TOKENS = -1
NOBODY = -1

# The origin of a block's or a request's values is the worst of all that they were computed from.
CURRENT = 0
DROPPED = 1  # from before the index was last dropped
OTHER_MODEL = 2

GROUP = record(
    kind="i8",
    block_size="i8",
    tokens_per_block="i8",  # tokens per block id, over all context-parallel ranks
    split="i8",  # kernel blocks per block
    window="i8",  # 0 where no block is ever left behind
    table_start="i8",
    width="i8",  # blocks per row
    content="i8",
    chunk_size="i8",
)
ROW = record(
    admitted_serial="i8",  # serial of the step that admitted the request; 0 in a free row
    computed="i8",
    origin="i8",
)
CELL = record(  # one group's part of a row
    length="i4",
    kept="i4",  # entries that were there before the step; the rest are in its columns...
    fresh="i4",  # ...from this index of the appended blocks
    state_index="i4",  # where the running state is; -1 before there is one
    state_block="i4",  # the entry there, to spare most steps a look at the row; 0 if not known
    accepted="i4",
)
BLOCK = record(  # 32 bytes, so that each lies within one cache line
    written_at="i8",  # serial of the last accepted step that writes it
    claim="i8",  # scratch of the check: the last serial that claimed it, and the claimant
    claimed_by="i4",  # row * groups + group of the last request that an accepted step had write it
    state_tokens="i4",  # length of the prefix whose state, or last keys and values, it holds
    content="i1",
    group="i1",  # whose tokens those are
    origin="i1",
)


class Tables(NamedTuple):
    groups: Records  # [groups] GROUP
    rows: Records  # [max_requests] ROW
    cells: Records  # [max_requests, groups] CELL
    block_ids: Int32s  # each group's [max_requests, width], end to end
    pool: Records  # [num_blocks] BLOCK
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
    """The range of a row that a request reads its past from, if it goes on after so many tokens.

    Both Python and compiled code call it.
    """
    if tokens == 0:
        return 0, 0
    if group["kind"] == Kind.PER_REQUEST.value:
        return 0, 1
    last = (tokens - 1) // group["tokens_per_block"]
    if group["kind"] != Kind.ATTENTION.value:
        return last, last + 1
    oldest = max(tokens - group["window"] + 1, 0) if group["window"] else 0
    return oldest // group["tokens_per_block"], last + 1


def kind_of(group: Group) -> Kind:
    return Kind(group.recurrent.mode) if group.HasField("recurrent") else Kind.ATTENTION


def table_entries(config: CacheConfig) -> int:
    return config.max_requests * sum(row_width(config, group) for group in config.groups)


def _aligned_zeros(count: int, dtype: np.dtype[np.void]) -> Records:
    room = np.zeros((count + 1) * dtype.itemsize, np.uint8)
    return np.frombuffer(room.data, dtype, count, -room.ctypes.data % dtype.itemsize)


def new_tables(config: CacheConfig) -> Tables:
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
    return Tables(
        groups=groups,
        rows=np.zeros(config.max_requests, ROW),
        cells=np.zeros((config.max_requests, len(groups)), CELL),
        block_ids=np.zeros(table_start, np.int32),
        pool=_aligned_zeros(config.num_blocks, BLOCK),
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
