"""FlashInfer's paged KV cache arguments.

All but the page indices have host copies, so a wrapper's `plan()` need not wait for the device.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from kvkeeper.ipc.frame_layout import Array, Place
from kvkeeper.ipc.metadata import leading
from kvkeeper.kernels.backends.base import Backend, Piece, fill_from, swap_used
from kvkeeper.kernels.backends.common import local_length
from kvkeeper.kernels.backends.paged import (
    BLOCK_TABLE,
    SLOT_MAPPING,
    AttentionMetadata,
    first_visible_page,
    table_width,
)
from kvkeeper.kernels.batch import Batch
from kvkeeper.kernels.compiler.jit import jit
from kvkeeper.kernels.fill_ops import PAGES, FillOps, add_lookup
from kvkeeper.kernels.tables import Int32s, Tables
from kvkeeper.v1.config_pb2 import CacheConfig, Group

if TYPE_CHECKING:
    from torch import Tensor

WORKSPACE_BYTES = 394 << 20


class PlanArguments(NamedTuple):
    """The first arguments of a prefill wrapper's `plan()`. A decode wrapper omits `qo_indptr`."""

    qo_indptr: Tensor
    indptr: Tensor
    indices: Tensor
    last_page_len: Tensor


class FlashInferMetadata(AttentionMetadata):
    qo_indptr: Tensor = leading("query_start_loc", "padded_requests", 1)
    qo_indptr_host: Tensor = leading("query_start_loc_host", "padded_requests", 1)
    indptr: Tensor = leading("indptr", "padded_requests", 1)
    indptr_host: Tensor = leading("indptr_host", "padded_requests", 1)
    last_page_len: Tensor = leading("last_page_len", "padded_requests")
    last_page_len_host: Tensor = leading("last_page_len_host", "padded_requests")

    @property
    def indices(self) -> Tensor:
        return self._arrays["indices"][int(self.indptr_host[-1])]

    @property
    def window_left(self) -> int:
        return self.group.attention.window - 1

    @property
    def decode_plan(self) -> PlanArguments:
        """The arguments of `plan()` for the tokens of `decodes`."""
        return self._plan("query_start_loc_host", 0, self._decode_rows)

    @property
    def prefill_plan(self) -> PlanArguments:
        """The arguments of `plan()` for the tokens of `prefills`."""
        return self._plan("prefill_query_start_loc_host", *self._prefill_rows)

    def _plan(self, queries: str, start: int, stop: int) -> PlanArguments:
        arrays = self._arrays
        indptr = arrays["indptr_host"][start, stop + 1]
        first, last = int(indptr[0]), int(indptr[-1])
        return PlanArguments(
            arrays[queries][stop - start + 1],
            indptr - first if first else indptr,
            arrays["indices"][first, last],
            arrays["last_page_len_host"][start, stop],
        )

    @property
    def workspace(self) -> Tensor:
        """One zeroed buffer for all of this worker's wrappers. Micro-batches that run at the same
        time each need their own.
        """
        if "flashinfer" not in self._shared:
            import torch

            self._shared["flashinfer"] = self.indptr.new_zeros(WORKSPACE_BYTES, dtype=torch.uint8)
        workspace: Tensor = self._shared["flashinfer"]
        return workspace


def _arrays(config: CacheConfig, group: Group) -> list[Array]:
    requests = config.max_requests
    return [
        Array("indptr", (requests + 1,)),
        Array("last_page_len", (requests,)),
        Array("indices", (requests * table_width(config, group),), Place.DEVICE),
        Array("used_lengths", (1,), Place.PRIVATE, unknown=requests),
    ]


@jit
def _fill(
    tables: Tables,
    batch: Batch,
    fill_ops: FillOps,
    index: int,
    indptr: Int32s,  # [max_requests + 1] where each request's pages start in `indices`
    last_page_len: Int32s,  # [max_requests] the tokens in each request's last page
    indices: int,  # offset of [max_requests * table width]: all requests' pages, end to end
    used: Int32s,  # [1] see swap_used
) -> None:
    group, count = tables.groups[index], batch.header[0].num_requests
    page_size, total = group.block_size // group.split, 0
    for i, request in enumerate(batch.requests[:count]):
        cell, length = batch.cells[i, index], local_length(tables, request.first + request.tokens)
        pages = (length + page_size - 1) // page_size
        indptr[i] = total
        last_page_len[i] = length - max(pages - 1, 0) * page_size
        low, high = first_visible_page(group, request.first), cell.length * group.split
        add_lookup(fill_ops, PAGES, indices + total, pages, 0, index, request.row, low, high)
        total += pages
    fill_from(indptr, count, len(indptr), total)
    fill_from(last_page_len, count, swap_used(used, count), 0)


_PAGES = Piece(_arrays, _fill, lambda config, _: config.max_requests)
BACKEND = Backend(
    "flashinfer", True, lambda _: (SLOT_MAPPING, BLOCK_TABLE, _PAGES), FlashInferMetadata
)
