"""Back ends: the metadata that a frame holds for each family of attention or recurrent kernels.

A back end does the job of one of vLLM's metadata builders. Every module here that defines `BACKEND`
is one, so a new back end is one new file. `base.py` has the contract, and `gdn.py` is a short
example. `common.py`, `paged.py` and `state.py` have the arrays that back ends share.

Workers import this package, so nothing in it may import Numba.
"""

import functools
import importlib
import pkgutil
from collections.abc import Iterator

from kvkeeper.config.geometry import is_attention
from kvkeeper.ipc.frame_layout import COMMON, FrameLayout
from kvkeeper.kernels.backends.base import Backend, Piece
from kvkeeper.kernels.backends.common import COMMON_PIECES
from kvkeeper.v1.config_pb2 import CacheConfig, Group
from kvkeeper.v1.errors import InvalidArgument


@functools.cache
def all_backends() -> dict[str, Backend]:
    modules = (
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    )
    return {m.BACKEND.name: m.BACKEND for m in modules if hasattr(m, "BACKEND")}


def backend_of(group: Group) -> Backend:
    fitting = {n: b for n, b in all_backends().items() if b.for_attention == is_attention(group)}
    if group.backend not in fitting:
        raise InvalidArgument(f"backend {group.backend!r} is none of {', '.join(fitting)}")
    return fitting[group.backend]


def pieces_of(config: CacheConfig) -> Iterator[tuple[int, Group, Piece]]:
    """Yields the pieces that describe one batch, each after its group's index and spec."""
    for piece in COMMON_PIECES:
        yield COMMON, Group(), piece
    for index, group in enumerate(config.groups):
        for piece in backend_of(group).pieces(group):
            yield index, group, piece


def frame_layout(config: CacheConfig) -> FrameLayout:
    arrays = (
        (index, array)
        for index, group, piece in pieces_of(config)
        for array in piece.arrays(config, group)
    )
    parts = config.micro_batching.parts
    return FrameLayout(arrays, 1 + parts if parts > 1 else 1)


def fill_op_capacity(config: CacheConfig) -> int:
    """The most fill ops that one frame can need."""
    per_section = sum(piece.most_fill_ops(config, group) for _, group, piece in pieces_of(config))
    return per_section * frame_layout(config).num_sections
