"""What every recurrent kernel needs: the blocks that hold each request's state.

A request's *running* block holds the state that a step starts from. With speculative decoding, the
kernel writes the state after each draft token to one more block.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from kvkeeper.ipc.frame_layout import Array, Place
from kvkeeper.ipc.metadata import GroupMetadata, leading
from kvkeeper.kernels.backends.base import Backend, Piece, swap_used
from kvkeeper.kernels.backends.paged import BLOCK_TABLE
from kvkeeper.kernels.batch import Batch
from kvkeeper.kernels.compiler.jit import jit
from kvkeeper.kernels.fill_ops import FillOps
from kvkeeper.kernels.tables import Int32s, Tables
from kvkeeper.v1.config_pb2 import STATE_MODE_EXTERNAL, CacheConfig, Group

if TYPE_CHECKING:
    from torch import Tensor


class StateMetadata(GroupMetadata):
    state_indices: Tensor = leading("state_indices", "padded_requests")
    """[requests, 1 + max_drafts]: the running block, then one per draft."""
    state_indices_host: Tensor = leading("state_indices_host", "padded_requests")
    running_indices: Tensor = leading("running_indices", "padded_requests")
    """[requests]: `state_indices[:, 0]`, but contiguous."""
    num_accepted_tokens: Tensor = leading("num_accepted_tokens", "padded_requests")
    """1 + the drafts that a decode's last step accepted, which selects its state. 1 in prefills."""
    num_accepted_tokens_host: Tensor = leading("num_accepted_tokens_host", "padded_requests")
    has_initial_state: Tensor = leading("has_initial_state", "padded_requests")
    """[requests] bool. Where it is false, start from zeros: the block may hold any bytes."""
    block_table: Tensor = leading("block_table", "padded_requests")
    """In STATE_MODE_EXTERNAL the engine finds its own states, and gets only this array."""


def _arrays(config: CacheConfig, _: Group) -> list[Array]:
    requests = config.max_requests
    return [
        Array("state_indices", (requests, 1 + config.max_drafts)),
        Array("running_indices", (requests,)),
        Array("num_accepted_tokens", (requests,)),
        Array("has_initial_state", (requests,), dtype="bool"),
        Array("used_states", (1,), Place.PRIVATE, unknown=requests),
    ]


@jit
def _fill(
    tables: Tables,
    batch: Batch,
    fill_ops: FillOps,
    index: int,
    state_indices: Int32s,  # [max_requests, 1 + max_drafts]
    running_indices: Int32s,  # [max_requests]
    num_accepted_tokens: Int32s,  # [max_requests]
    has_initial_state: NDArray[np.bool],  # [max_requests]
    used: Int32s,  # [1] see swap_used
) -> None:
    group, count = tables.groups[index], batch.header[0].num_requests
    for i in range(max(count, swap_used(used, count))):
        request, cell = batch.requests[i], batch.cells[i, index]
        real = i < count and request.admitted_serial != 0
        running = group.table_start + request.row * group.width + cell.state_index
        state_indices[i, 0] = running_indices[i] = cell.state_block if real else 0
        for draft in range(1, 1 + tables.max_drafts):
            state_indices[i, draft] = tables.block_ids[running + draft] if real else 0
        num_accepted_tokens[i] = cell.accepted if real else 1
        has_initial_state[i] = real and request.first > 0


_STATES = Piece(_arrays, _fill)


def state_pieces(group: Group) -> tuple[Piece, ...]:
    return (BLOCK_TABLE,) if group.recurrent.mode == STATE_MODE_EXTERNAL else (_STATES,)


BACKEND = Backend("state", False, state_pieces, StateMetadata)
