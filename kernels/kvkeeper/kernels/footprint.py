"""The memory that a cache takes beside its arena, known before any of it is allocated."""

from kvkeeper.config.limits import check_limit
from kvkeeper.ipc.frame_layout import NUM_BUFFERS, NUM_STEP_BUFFERS
from kvkeeper.kernels.backends import fill_op_capacity, frame_layout
from kvkeeper.kernels.batch import EMBEDDING_RUN, REQUEST
from kvkeeper.kernels.fill_ops import FILL_OP
from kvkeeper.kernels.moves import MOVE, MOVE_FIELDS
from kvkeeper.kernels.tables import BLOCK, CELL, ROW, table_entries
from kvkeeper.kernels.validate.staged import CLAIM, PHASES, STAGED_ROW
from kvkeeper.v1.config_pb2 import CacheConfig


def overhead_bytes(config: CacheConfig) -> int:
    """The frames and the block tables, as counted against the device. `config` is resolved."""
    frame_bytes = frame_layout(config).nbytes
    check_limit(
        "a frame's size, by max_requests and max_model_len,", frame_bytes, "MAX_FRAME_BYTES"
    )
    return NUM_BUFFERS * frame_bytes + 4 * table_entries(config)


def bookkeeping_bytes(config: CacheConfig) -> int:
    """The most that the arrays of validation take, always on the host."""
    row = ROW.itemsize + STAGED_ROW.itemsize + 2 * CELL.itemsize * len(config.groups)
    request = REQUEST.itemsize + CELL.itemsize * len(config.groups)
    batch = config.max_requests * request + config.max_batch_tokens * EMBEDDING_RUN.itemsize
    block = (
        BLOCK.itemsize
        + 8  # StagedUpdate.prepared_at
        + 4  # StagedUpdate.overwritten
        + CLAIM.itemsize
        + NUM_STEP_BUFFERS * PHASES * MOVE_FIELDS * MOVE.itemsize
    )
    return (
        config.max_requests * row
        + (NUM_BUFFERS + 1) * batch
        + config.num_blocks * block
        + fill_op_capacity(config) * FILL_OP.itemsize
        + NUM_BUFFERS * frame_layout(config).private_bytes
    )
