"""Turns a batch into its frame: every back end's host arrays and fill ops, then one launch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvkeeper.ipc.frame_layout import HEADER_FIELDS, NUM_BUFFERS, Array, Place
from kvkeeper.ipc.signals import check_dummy_shape
from kvkeeper.kernels.backends import pieces_of
from kvkeeper.kernels.batch import Batch, cut_part, make_dummy, new_batch
from kvkeeper.kernels.compiler.jit import entry
from kvkeeper.kernels.launcher import Launcher
from kvkeeper.server.session.block_tables import BlockTables
from kvkeeper.server.session.frame_buffers import FrameBuffers
from kvkeeper.v1.config_pb2 import CacheConfig

_NUM_TOKENS, _NUM_PARTS = map(HEADER_FIELDS.index, ("num_tokens", "num_parts"))


class FrameBuilder:
    def __init__(
        self,
        config: CacheConfig,
        buffers: FrameBuffers,
        block_tables: BlockTables,
        launcher: Launcher,
    ) -> None:
        self.buffers, self._config, self._layout = buffers, config, buffers.layout
        self._block_tables, self._launcher = block_tables, launcher
        self._part = new_batch(block_tables.tables)
        self._num_fill_ops = block_tables.fill_ops.used.data
        self._private: list[list[tuple[NDArray[Any], int]]] = [[] for _ in range(NUM_BUFFERS)]
        self._entries: dict[Callable[..., None], Callable[..., None]] = {}
        self._fills = [
            [
                self._bind(buffer_index, section, host)
                for section in range(buffers.layout.num_sections)
            ]
            for buffer_index, host in enumerate(buffers.host_frames)
        ]
        self._cut_part = entry(cut_part, self._part, 0, self._part)
        self._make_dummy = entry(make_dummy, block_tables.tables, self._part, 0, 0, 0)
        self.forget_all()

    def _bind(
        self, buffer_index: int, section: int, host: NDArray[np.uint8]
    ) -> list[Callable[[], None]]:
        def argument(group: int, array: Array) -> Any:
            if array.place is Place.PRIVATE:
                values = np.empty(array.shape, array.dtype)
                self._private[buffer_index].append((values, array.unknown))
                return values
            offset = self._layout.offset(section, group, array.name)
            if array.place is Place.DEVICE:
                return offset // np.dtype(array.dtype).itemsize
            return host[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)

        block_tables = self._block_tables
        batch: Batch = self._part if section else block_tables.batches[buffer_index]
        fills: list[Callable[[], None]] = []
        for index, group, piece in pieces_of(self._config):
            arrays = (argument(index, array) for array in piece.arrays(self._config, group))
            arguments = block_tables.tables, batch, block_tables.fill_ops, index, *arrays
            if piece.fill not in self._entries:
                self._entries[piece.fill] = entry(piece.fill, *arguments)
            fills.append(partial(self._entries[piece.fill], *arguments))
        return fills

    def build(self, buffer_index: int) -> bytes:
        """Builds the frame of the step just applied. Returns the launches that are still to run."""
        block_tables = self._block_tables
        header, sections = block_tables.headers[buffer_index], self._fills[buffer_index]
        if not header[_NUM_TOKENS]:
            return b""
        self._num_fill_ops[0] = 0
        for fill in sections[0]:
            fill()
        for part in range(header[_NUM_PARTS]):
            self._cut_part(block_tables.batches[buffer_index], part, self._part)
            for fill in sections[1 + part]:
                fill()
        return self._launcher.build_frame(buffer_index)

    def build_dummy(
        self, buffer_index: int, num_requests: int, num_tokens: int, seq_len: int
    ) -> None:
        """The buffer must be one that steps never use."""
        check_dummy_shape(self._config, num_requests, num_tokens, seq_len)
        block_tables = self._block_tables
        self._make_dummy(
            block_tables.tables,
            block_tables.batches[buffer_index],
            num_requests,
            num_tokens,
            seq_len,
        )
        launches = self.build(buffer_index)
        if encoded := self._launcher.encoded:
            encoded.launch(launches, buffer_index)
        self._launcher.wait()

    def forget(self, buffer_index: int) -> None:
        """Makes the next build write the whole frame, as a worker may have written to it."""
        for values, unknown in self._private[buffer_index]:
            values.fill(unknown)

    def forget_all(self) -> None:
        for buffer_index in range(NUM_BUFFERS):
            self.forget(buffer_index)

    def close(self) -> None:
        """Lets go of the views of the frames."""
        self._fills = []
