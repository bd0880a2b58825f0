"""A session's rows, and the calls into the compiled validation that changes them."""

from collections.abc import Sequence

import numpy as np

from kvkeeper.ipc.frame_layout import HEADER_FIELDS, NUM_BUFFERS, NUM_STEP_BUFFERS
from kvkeeper.kernels.backends import fill_op_capacity
from kvkeeper.kernels.batch import new_batch
from kvkeeper.kernels.compiler.jit import entry
from kvkeeper.kernels.fill_ops import new_fill_ops
from kvkeeper.kernels.moves import Moves
from kvkeeper.kernels.tables import OTHER_MODEL, Int32s, new_tables
from kvkeeper.kernels.validate.staged import PREPARING, new_moves, new_staged_update
from kvkeeper.kernels.validate.states import apply_accepted
from kvkeeper.kernels.validate.step import commit, validate
from kvkeeper.server.session.refusals import refusal
from kvkeeper.server.session.request_table import RequestTable, admitted_ids
from kvkeeper.server.session.step import Parser, PendingStep
from kvkeeper.server.store.block_store import BlockStore
from kvkeeper.v1.cache_pb2 import BlockList, LiveRequest
from kvkeeper.v1.codec.steps import Field
from kvkeeper.v1.config_pb2 import CacheConfig
from kvkeeper.v1.errors import InvalidArgument

_RELEASED_ROWS, _ADMITTED_IDS = Field.RELEASED_ROWS.value, Field.ADMITTED_IDS.value
_NUM_REQUESTS = HEADER_FIELDS.index("num_requests")


class BlockTables:
    def __init__(self, config: CacheConfig, store: BlockStore) -> None:
        self.tables = tables = new_tables(config, store.pool)
        self.requests = RequestTable()
        self.fill_ops = new_fill_ops(fill_op_capacity(config))
        self.batches = [new_batch(tables) for _ in range(NUM_BUFFERS)]
        """The batch of each frame buffer."""
        self.headers = [batch.header.view(np.int32).data for batch in self.batches]
        """The batches' headers, in a form that Python reads quickly."""
        self._store = store
        staged = new_staged_update(tables)
        # A step's moves wait for the step before, so each buffer has room for its own.
        self._staged = [staged._replace(moves=new_moves(tables)) for _ in range(NUM_STEP_BUFFERS)]
        self._phases = [list(each.moves) for each in self._staged]
        self._result, self._num_moves = staged.result[0], staged.num_moves.data
        self._reordered = np.zeros(config.max_requests, np.int32)
        arguments = tables, staged, Parser().parsed, self.batches[0]
        self._validate = entry(validate, *arguments, 0)
        self._commit = entry(commit, *arguments, False)
        counts = memoryview(b"").cast("i")
        self._apply_accepted = entry(
            apply_accepted, tables, staged, self.batches[0], counts, self._reordered
        )

    def apply(self, step: PendingStep, buffer_index: int) -> Sequence[Moves]:
        """Validates a step and applies it, or else raises and changes nothing.

        It fills that buffer's batch, and returns the phases of moves that have work.
        """
        store, tables, parsed = self._store, self.tables, step.parser.parsed
        staged, batch = self._staged[buffer_index], self.batches[buffer_index]
        if not self._validate(tables, staged, parsed, batch, store.next_serial()):
            raise refusal(self._result, self.requests.ids | admitted_ids(step))
        if step.sizes[_RELEASED_ROWS] or step.sizes[_ADMITTED_IDS]:
            self.requests.update(step)
        has_moves, overwritten = self._commit(tables, staged, parsed, batch, store.generation > 1)
        if overwritten:
            store.index.remove(staged.overwritten[:overwritten])
        if not has_moves:
            return ()
        phases = zip(self._phases[buffer_index], self._num_moves)  # noqa: B905
        return [moves[:count] for moves, count in phases if count]

    @property
    def hits_other_model(self) -> bool:
        """Whether the step just applied goes on from blocks that another model wrote."""
        return bool(self._result["origin"] == OTHER_MODEL)

    def outdate(self, origin: int) -> None:
        """Marks every request that has computed tokens, and so all that it will compute."""
        rows = self.tables.rows
        np.maximum(rows["origin"], origin, out=rows["origin"], where=rows["computed"] > 0)

    def apply_accepted(self, buffer_index: int, counts: bytes) -> tuple[bytes, Sequence[Moves]]:
        """Takes a worker's accepted counts, in the batch's order.

        Returns them in the step's order, and the post-copies.
        """
        batch, staged = self.batches[buffer_index], self._staged[buffer_index]
        accepted = memoryview(counts).cast("i")
        if len(accepted) != (num_requests := self.headers[buffer_index][_NUM_REQUESTS]):
            raise InvalidArgument(f"{len(accepted)} accepted counts for {num_requests} requests")
        if not self._apply_accepted(self.tables, staged, batch, accepted, self._reordered):
            raise self._wrong_count(batch.requests[:num_requests])
        num_moves = self._num_moves[PREPARING]
        moves = [self._phases[buffer_index][PREPARING][:num_moves]] if num_moves else ()
        return self._reordered[:num_requests].tobytes(), moves

    def _wrong_count(self, requests: np.ndarray) -> InvalidArgument:
        row, count = int(self._result["row"]), self._result["value"]
        request = requests[requests["row"] == row][0]
        # A step that was sent ahead may have given the row away.
        if self.tables.rows["admitted_serial"][row] == request["admitted_serial"]:
            name = f"request {self.requests.ids[row]!r}"
        else:
            name = f"the request that was in row {row}"
        drafts = request["drafts"]
        return InvalidArgument(
            f"{name}: accepted: {count} is outside 1 to {1 + drafts}, for {drafts} drafts"
        )

    def row_blocks(self, row: int, group: int) -> Int32s:
        spec = self.tables.groups[group]
        start = spec["table_start"] + row * spec["width"]
        return self.tables.block_ids[start : start + self.tables.cells["length"][row, group]]

    def live_requests(self) -> list[LiveRequest]:
        groups = range(len(self.tables.groups))
        return [
            LiveRequest(
                id=id_,
                row=row,
                num_computed_tokens=self.tables.rows["computed"][row],
                blocks=[BlockList(ids=self.row_blocks(row, group).tolist()) for group in groups],
            )
            for row, id_ in self.requests.ids.items()
        ]

    def clear(self) -> None:
        """Frees every row."""
        self.requests.clear()
        self.tables.rows["admitted_serial"] = 0
