"""FlashAttention's variable-length arguments, which vLLM's Triton attention takes too."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvkeeper.ipc.metadata import header_value, leading
from kvkeeper.kernels.backends.base import Backend
from kvkeeper.kernels.backends.paged import BLOCK_TABLE, SLOT_MAPPING, AttentionMetadata

if TYPE_CHECKING:
    from torch import Tensor


class FlashAttentionMetadata(AttentionMetadata):
    """The arguments of `flash_attn_varlen_func`, under their names there."""

    cu_seqlens_q: Tensor = leading("query_start_loc", "padded_requests", 1)
    seqused_k: Tensor = leading("local_seq_lens", "padded_requests")
    max_seqlen_q: int = header_value("max_query_len")
    max_seqlen_k: int = header_value("max_seq_len")

    @property
    def window_size(self) -> tuple[int, int]:
        window = self.group.attention.window
        return (window - 1, 0) if window else (-1, -1)


BACKEND = Backend("flash_attn", True, lambda _: (SLOT_MAPPING, BLOCK_TABLE), FlashAttentionMetadata)
