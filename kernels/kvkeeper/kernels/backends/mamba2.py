"""Mamba2's chunked scan. A chunk ends at each position that is a multiple of the chunk size."""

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


class Mamba2Metadata(StateMetadata):
    """The chunk tables count from the first prefill, and from its first token."""

    @per_shape
    def decode_state_indices(self) -> Tensor:
        """[decodes, 1 + max_drafts], padded as `decodes` is."""
        return self._arrays["state_indices"][self._decode_rows]

    @per_shape
    def prefill_state_indices(self) -> Tensor:
        return self._arrays["running_indices"][self._prefill_rows]

    @per_shape
    def has_initial_states(self) -> Tensor:
        """[prefills] bool: whether each prefill continues from a stored state."""
        return self._arrays["has_initial_state"][self._prefill_rows]

    @property
    def num_chunks(self) -> int:
        return int(self._arrays["num_chunks_host"].whole)

    @property
    def cu_chunk_seqlens(self) -> Tensor:
        return self._arrays["cu_chunk_seqlens"][self.num_chunks + 1]

    @property
    def seq_idx(self) -> Tensor:
        """Each chunk's prefill."""
        return self._arrays["seq_idx"][self.num_chunks]

    @per_shape
    def last_chunk_indices(self) -> Tensor:
        return self._arrays["last_chunk_indices"][self.num_prefills]


def _arrays(config: CacheConfig, group: Group) -> list[Array]:
    chunks = config.max_batch_tokens // group.recurrent.chunk_size + 2 * config.max_requests
    return [
        Array("num_chunks", (1,)),
        Array("cu_chunk_seqlens", (chunks + 1,)),
        Array("seq_idx", (chunks,)),
        Array("last_chunk_indices", (config.max_requests,)),
    ]


@jit
def _fill(
    tables: Tables,
    batch: Batch,
    fill_ops: FillOps,
    index: int,
    num_chunks: Int32s,  # [1]
    cu_chunk_seqlens: Int32s,  # [chunks + 1] where each chunk starts among the prefills' tokens
    seq_idx: Int32s,  # [chunks] each chunk's prefill
    last_chunk_indices: Int32s,  # [max_requests] each prefill's last chunk
) -> None:
    header, chunk_size = batch.header[0], tables.groups[index].chunk_size
    chunks = tokens = cu_chunk_seqlens[0] = 0
    for i, request in enumerate(batch.requests[header.num_decodes : header.num_requests]):
        position, end = request.first, request.first + request.tokens
        while position < end:
            length = min(chunk_size - position % chunk_size, end - position)
            position += length
            tokens += length
            seq_idx[chunks], cu_chunk_seqlens[chunks + 1] = i, tokens
            chunks += 1
        last_chunk_indices[i] = chunks - 1
    num_chunks[0] = chunks


_CHUNKS = Piece(_arrays, _fill)
BACKEND = Backend("mamba2", False, lambda group: (*state_pieces(group), _CHUNKS), Mamba2Metadata)
