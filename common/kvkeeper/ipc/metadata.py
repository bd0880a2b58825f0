"""A frame as a worker reads it: integers from the host copy, and tensors that are views.

Nothing here copies or launches, and a view is made once per size. Treat all of it as read-only;
it is valid until the frame is reported done.
"""

from __future__ import annotations

import copy
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from kvkeeper.ipc.frame_layout import HEADER_FIELDS, SHAPE_FIELDS
from kvkeeper.v1.errors import InvalidArgument

if TYPE_CHECKING:
    from torch import Tensor

    from kvkeeper.v1.config_pb2 import CacheConfig, Group

T = TypeVar("T")

_MOST_VIEWS = 1024
SHAPE = struct.Struct(f"{len(SHAPE_FIELDS)}i")


class Views(dict[Any, "Tensor"]):
    """Cached views of an array: `views[n]` is `whole[:n]`, and `views[a, b]` is `whole[a:b]`."""

    def __init__(self, whole: Tensor) -> None:
        self.whole = whole
        self._row_shape, self._strides = tuple(whole.shape[1:]), whole.stride()
        self._offset = int(whole.storage_offset())

    def __missing__(self, rows: int | tuple[int, int]) -> Tensor:
        if len(self) >= _MOST_VIEWS:
            self.clear()
        start, stop = rows if isinstance(rows, tuple) else (0, rows)
        # `as_strided` is faster than slicing.
        shape, offset = (stop - start, *self._row_shape), self._offset + start * self._strides[0]
        view = self[rows] = self.whole.as_strided(shape, self._strides, offset)
        return view


class Arrays(dict[str, Views]):
    """One batch's arrays by name. A name that ends in "_host" gives the array's host copy."""

    def __init__(self, find: Callable[[str], Tensor]) -> None:
        self._find = find

    def __missing__(self, name: str) -> Views:
        views = self[name] = Views(self._find(name))
        return views


class per_shape(Generic[T]):
    """A property that depends only on the batch's shape: the header's `SHAPE_FIELDS`.

    Its value is stored as a plain attribute until the shape changes, so later reads cost no call.
    """

    def __init__(self, read: Callable[[Any], T]) -> None:
        self._read, self.__doc__ = read, read.__doc__

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, metadata: Metadata | None, _: type) -> T:
        if metadata is None:
            return self  # type: ignore[return-value]
        value = self._read(metadata)
        metadata._kept.add(self._name)
        setattr(metadata, self._name, value)
        return value


def header_value(field: str) -> Any:
    """A property for a field of the header."""
    index = HEADER_FIELDS.index(field)
    if field in SHAPE_FIELDS:
        return per_shape(lambda self: self._shape[index])
    return property(lambda self: self._header[index])


def leading(array: str, field: str, more: int = 0) -> Any:
    """A property for `array[: n + more]`, where n is the value of a field of the header."""
    index = SHAPE_FIELDS.index(field)
    return per_shape(lambda self: self._arrays[array][self._shape[index] + more])


@dataclass(frozen=True)
class Phase:
    """A batch's decodes or its prefills, as a batch of their own."""

    requests: slice
    """Their rows in the batch's per-request arrays."""
    tokens: slice
    query_start_loc: Tensor
    seq_start_loc: Tensor
    seq_lens: Tensor
    num_computed_tokens: Tensor
    max_query_len: int
    max_seq_len: int


class Metadata:
    """What all layers share. Tensors are int32, on the cache's device, and as long as the padded
    batch, unless they say otherwise. Padding has length 0 and points at the null block.
    """

    def __init__(self, config: CacheConfig, header: memoryview, arrays: Arrays) -> None:
        self.config = config
        self._header = header
        self._arrays = arrays
        self._shape: tuple[int, ...] = ()
        self._kept: set[str] = set()
        """The `per_shape` attributes that have ever been read."""

    num_requests: int = header_value("num_requests")
    num_tokens: int = header_value("num_tokens")
    padded_requests: int = header_value("padded_requests")
    padded_tokens: int = header_value("padded_tokens")
    num_decodes: int = header_value("num_decodes")
    """Decodes come first in the batch. A decode continues a request by one token and its drafts."""
    num_decode_tokens: int = header_value("num_decode_tokens")
    max_query_len: int = header_value("max_query_len")
    max_seq_len: int = header_value("max_seq_len")
    max_decode_query_len: int = header_value("max_decode_query_len")
    max_decode_seq_len: int = header_value("max_decode_seq_len")
    max_prefill_query_len: int = header_value("max_prefill_query_len")
    max_prefill_seq_len: int = header_value("max_prefill_seq_len")
    total_drafts: int = header_value("num_drafts")
    first_request: int = header_value("first_request")
    """Where a micro-batch starts in the whole batch."""
    first_token: int = header_value("first_token")

    positions: Tensor = leading("positions", "padded_tokens")
    """[tokens] int64: each token's position in its sequence."""
    query_start_loc: Tensor = leading("query_start_loc", "padded_requests", 1)
    query_start_loc_host: Tensor = leading("query_start_loc_host", "padded_requests", 1)
    seq_start_loc: Tensor = leading("seq_start_loc", "padded_requests", 1)
    seq_lens: Tensor = leading("seq_lens", "padded_requests")
    seq_lens_host: Tensor = leading("seq_lens_host", "padded_requests")
    local_seq_lens: Tensor = leading("local_seq_lens", "padded_requests")
    """The tokens that this context-parallel rank keeps."""
    local_seq_lens_host: Tensor = leading("local_seq_lens_host", "padded_requests")
    num_computed_tokens: Tensor = leading("num_computed_tokens", "padded_requests")
    """The context lengths: each request's first position."""
    num_computed_tokens_host: Tensor = leading("num_computed_tokens_host", "padded_requests")
    num_drafts: Tensor = leading("num_drafts", "padded_requests")
    num_drafts_host: Tensor = leading("num_drafts_host", "padded_requests")

    rows: Tensor = leading("rows", "num_requests")
    """Each request's row, which it keeps while it is live. Not padded."""
    rows_host: Tensor = leading("rows_host", "num_requests")
    order: Tensor = leading("order", "num_requests")
    """Each request's index in the step, as the scheduler listed them. Not padded."""
    order_host: Tensor = leading("order_host", "num_requests")
    token_order: Tensor = leading("token_order", "padded_tokens")
    """Each token's index in the step, so `input_ids[token_order]` is in batch order."""
    embedding_sources: Tensor = leading("embedding_sources", "num_embeddings")
    """`hidden[embedding_targets] = embeddings[embedding_sources]` places multimodal embeddings."""
    embedding_targets: Tensor = leading("embedding_targets", "num_embeddings")

    @per_shape
    def num_prefills(self) -> int:
        return self.num_requests - self.num_decodes

    @per_shape
    def num_prefill_tokens(self) -> int:
        return self.num_tokens - self.num_decode_tokens

    @property
    def _decode_rows(self) -> int:
        """The decodes' rows. Without prefills they include the padding, as a CUDA graph needs."""
        return self.num_decodes if self.num_prefills else self.padded_requests

    @property
    def _prefill_rows(self) -> tuple[int, int]:
        return self.num_decodes, self.num_requests

    @property
    def decodes(self) -> Phase | None:
        """The decodes as a batch of their own. It is padded only if there is no prefill."""
        if not self.num_decodes:
            return None
        tokens = self.num_decode_tokens if self.num_prefills else self.padded_tokens
        maxima = self.max_decode_query_len, self.max_decode_seq_len
        return self._phase("", (0, self._decode_rows), slice(0, tokens), *maxima)

    @property
    def prefills(self) -> Phase | None:
        """The prefills as a batch of their own, which is never padded."""
        if not self.num_prefills:
            return None
        tokens = slice(self.num_decode_tokens, self.num_tokens)
        maxima = self.max_prefill_query_len, self.max_prefill_seq_len
        return self._phase("prefill_", self._prefill_rows, tokens, *maxima)

    def _phase(self, prefix: str, rows: tuple[int, int], tokens: slice, *maxima: int) -> Phase:
        arrays, count = self._arrays, rows[1] - rows[0]
        return Phase(
            slice(*rows),
            tokens,
            arrays[prefix + "query_start_loc"][count + 1],
            arrays[prefix + "seq_start_loc"][count + 1],
            arrays["seq_lens"][rows],
            arrays["num_computed_tokens"][rows],
            *maxima,
        )

    def padded(self, num_requests: int, num_tokens: int) -> Self:
        """The same batch at the same addresses, padded to other sizes."""
        header = memoryview(bytearray(self._header)).cast("i")
        for name, size, least, most in (
            ("padded_requests", num_requests, self.num_requests, self.config.max_requests),
            ("padded_tokens", num_tokens, self.num_tokens, self.config.max_batch_tokens),
        ):
            if not least <= size <= most:
                raise InvalidArgument(f"{name} must be from {least} to {most}, not {size}")
            header[HEADER_FIELDS.index(name)] = size
        return self._with_header(header)

    def _with_header(self, header: memoryview) -> Self:
        other = copy.copy(self)
        other._header = header
        other._reshape(SHAPE.unpack_from(header))
        return other

    def _reshape(self, shape: tuple[int, ...]) -> None:
        self._shape, attributes = shape, vars(self)
        for name in self._kept:
            attributes.pop(name, None)


class GroupMetadata(Metadata):
    """What one group's layers need. Each back end adds its own arrays."""

    def __init__(
        self,
        config: CacheConfig,
        header: memoryview,
        arrays: Arrays,
        group: Group,
        shared: dict[str, Any],
    ) -> None:
        super().__init__(config, header, arrays)
        self.group = group
        self._shared = shared  # A back end keeps here what it makes once per worker.
