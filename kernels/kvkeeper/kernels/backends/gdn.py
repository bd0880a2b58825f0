"""Gated delta net and Kimi delta attention (KDA).

Their kernels take speculative decodes apart from the other requests, and scan each prefill in
chunks that count from its first scheduled token.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvkeeper.ipc.frame_layout import Array
from kvkeeper.ipc.metadata import per_shape
from kvkeeper.kernels.backends.base import Backend, Piece
from kvkeeper.kernels.backends.state import StateMetadata, state_pieces
from kvkeeper.kernels.batch import Batch
from kvkeeper.kernels.compiler.jit import jit
from kvkeeper.kernels.fill_ops import FillOps
from kvkeeper.kernels.tables import Int32s, Tables
from kvkeeper.v1.config_pb2 import CacheConfig, Group

if TYPE_CHECKING:
    from torch import Tensor


class GdnMetadata(StateMetadata):
    """In a cache that allows drafts, every decode counts as speculative ("spec").

    Even a decode without drafts must read its state at the count that its last step accepted. The
    speculative requests and their tokens come first in the batch.
    """

    @per_shape
    def num_spec_rows(self) -> int:
        return self._decode_rows if self.config.max_drafts else 0

    @per_shape
    def num_spec_tokens(self) -> int:
        return self.num_decode_tokens if self.config.max_drafts else 0

    @per_shape
    def spec_query_start_loc(self) -> Tensor:
        return self._arrays["query_start_loc"][self.num_spec_rows + 1]

    @per_shape
    def spec_state_indices(self) -> Tensor:
        return self._arrays["state_indices"][self.num_spec_rows]

    @per_shape
    def non_spec_query_start_loc(self) -> Tensor:
        if self.config.max_drafts:
            return self._arrays["prefill_query_start_loc"][self.num_prefills + 1]
        return self.query_start_loc

    @per_shape
    def non_spec_state_indices(self) -> Tensor:
        if self.config.max_drafts:
            return self._arrays["running_indices"][self._prefill_rows]
        return self.running_indices

    @per_shape
    def chunk_offsets(self) -> Tensor:
        """[prefills + 1]: each prefill's first chunk."""
        return self._arrays["chunk_offsets"][self.num_prefills + 1]

    @property
    def chunk_indices(self) -> Tensor:
        """[chunks, 2]: each chunk's prefill, and its number within it."""
        chunks = int(self._arrays["chunk_offsets_host"].whole[self.num_prefills])
        return self._arrays["chunk_indices"][chunks]


def _arrays(config: CacheConfig, group: Group) -> list[Array]:
    chunks = config.max_batch_tokens // group.recurrent.chunk_size + config.max_requests
    return [Array("chunk_offsets", (config.max_requests + 1,)), Array("chunk_indices", (chunks, 2))]


@jit
def _fill(
    tables: Tables,
    batch: Batch,
    fill_ops: FillOps,
    index: int,
    offsets: Int32s,  # [max_requests + 1] each prefill's first chunk
    indices: Int32s,  # [chunks, 2] each chunk's prefill, and its number within that prefill
) -> None:
    header, chunk_size = batch.header[0], tables.groups[index].chunk_size
    chunks = offsets[0] = 0
    for i, request in enumerate(batch.requests[header.num_decodes : header.num_requests]):
        for chunk in range((request.tokens + chunk_size - 1) // chunk_size):
            indices[chunks, 0], indices[chunks, 1] = i, chunk
            chunks += 1
        offsets[i + 1] = chunks


_CHUNKS = Piece(_arrays, _fill)
BACKEND = Backend("gdn", False, lambda group: (*state_pieces(group), _CHUNKS), GdnMetadata)
