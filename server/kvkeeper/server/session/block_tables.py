"""A cache's rows and blocks, and the only code that changes them."""

from collections.abc import Sequence

import numpy as np

from kvkeeper.ipc.frame_layout import HEADER_FIELDS, NUM_BUFFERS, NUM_STEP_BUFFERS
from kvkeeper.kernels.backends import fill_op_capacity
from kvkeeper.kernels.batch import new_batch
from kvkeeper.kernels.compiler.jit import entry
from kvkeeper.kernels.fill_ops import new_fill_ops
from kvkeeper.kernels.moves import Moves
from kvkeeper.kernels.parsed_step import Field
from kvkeeper.kernels.tables import FOREIGN, OTHER_MODEL, Int32s, new_tables
from kvkeeper.kernels.validate.staged import PREPARING, new_moves, new_staged_update
from kvkeeper.kernels.validate.states import settle
from kvkeeper.kernels.validate.step import check, commit
from kvkeeper.server.session.refusals import refusal
from kvkeeper.server.session.request_table import RequestTable
from kvkeeper.server.session.scanner import Scanner
from kvkeeper.v1.cache_pb2 import BlockList, LiveRequest
from kvkeeper.v1.config_pb2 import CacheConfig
from kvkeeper.v1.errors import InvalidArgument

_RELEASED_ROWS, _ADMITTED_IDS = Field.RELEASED_ROWS.value, Field.ADMITTED_IDS.value
_NUM_REQUESTS = HEADER_FIELDS.index("num_requests")


class BlockTables:
    def __init__(self, config: CacheConfig, scanner: Scanner) -> None:
        self.tables = tables = new_tables(config)
        self.fill_ops = new_fill_ops(fill_op_capacity(config))
        self.batches = [new_batch(tables) for _ in range(NUM_BUFFERS)]
        self.headers = [batch.header.view(np.int32).data for batch in self.batches]
        """The server's own copy of each slot's header."""
        self.request_table = RequestTable(scanner)
        self.serial = 0
        """Of the last step checked."""
        self._scanner = scanner
        staged = new_staged_update(tables)
        # A step's moves wait for the step before, so each slot has room for its own.
        self._drafts = [staged._replace(moves=new_moves(tables)) for _ in range(NUM_STEP_BUFFERS)]
        self._phases = [list(each.moves) for each in self._drafts]
        self._tally = staged.result[0]
        self._num_moves = staged.num_moves.data
        self._reordered = np.zeros(config.max_requests, np.int32)
        self._reordered_view = self._reordered.data
        arguments = tables, staged, scanner.columns, self.batches[0]
        self._check = entry(check, *arguments)
        self._commit = entry(commit, *arguments)
        self._settle = entry(
            settle, tables, staged, self.batches[0], memoryview(b"").cast("i"), self._reordered
        )

    def apply(self, message: bytes, buffer_index: int) -> Sequence[Moves]:
        """Applies the scanned step, or raises and changes nothing.

        Fills the slot's batch, and returns the phases of moves that have work.
        """
        scanner, tables, batch = self._scanner, self.tables, self.batches[buffer_index]
        staged = self._drafts[buffer_index]
        self.serial += 1
        if not self._check(tables, staged, scanner.columns, batch):
            raise refusal(
                self._tally, self.request_table.ids | self.request_table.newcomers(message)
            )
        if scanner.sizes[_RELEASED_ROWS] or scanner.sizes[_ADMITTED_IDS]:
            self.request_table.update(message)
        if not self._commit(tables, staged, scanner.columns, batch):
            return ()
        return [moves[:n] for moves, n in zip(self._phases[buffer_index], self._num_moves) if n]  # noqa: B905

    @property
    def hits_other_model(self) -> bool:
        """Whether the step just applied goes on from blocks that another model wrote."""
        return bool(self._tally["origin"] == OTHER_MODEL)

    def outdate(self, origin: int) -> None:
        """Marks all that has been computed so far, and so all that will be computed from it."""
        pool, rows = self.tables.pool, self.tables.rows
        self._tally["has_dropped"] = True
        for origins, is_used in (
            (pool["origin"], pool["written_at"] > 0),
            (rows["origin"], rows["computed"] > 0),
        ):
            np.maximum(origins, origin, out=origins, where=is_used)

    def settle(self, buffer_index: int, counts: bytes) -> tuple[bytes, Sequence[Moves]]:
        """Takes a worker's accepted counts, in batch order. Returns them in the step's order, and
        the post-copies.
        """
        batch, staged = self.batches[buffer_index], self._drafts[buffer_index]
        accepted, num_requests = (
            memoryview(counts).cast("i"),
            self.headers[buffer_index][_NUM_REQUESTS],
        )
        if len(accepted) != num_requests:
            raise InvalidArgument(f"{len(accepted)} accepted counts for {num_requests} requests")
        if not self._settle(self.tables, staged, batch, accepted, self._reordered):
            requests = batch.requests[:num_requests]
            row, count = int(staged.result["row"][0]), staged.result["value"][0]
            request = requests[requests["row"] == row][0]
            # A step sent ahead may have given the row away.
            is_live = self.tables.rows["admitted_serial"][row] == request["admitted_serial"]
            ids = self.request_table.ids
            name = f"request {ids[row]!r}" if is_live else f"the request that was in row {row}"
            drafts = request["drafts"]
            raise InvalidArgument(
                f"{name}: accepted: {count} is outside 1 to {1 + drafts}, for {drafts} drafts"
            )
        num_moves = self._num_moves[PREPARING]
        moves = [self._phases[buffer_index][PREPARING][:num_moves]] if num_moves else ()
        return self._reordered_view[:num_requests].tobytes(), moves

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
            for row, id_ in self.request_table.ids.items()
        ]

    def clear(self, first_failed_serial: int) -> None:
        """Frees every row, and forgets what the failed steps were to leave in their blocks."""
        self.request_table.clear()
        self._tally["serial"] = self.serial  # A check that raised may not have counted itself.
        self.tables.rows["admitted_serial"] = 0
        pool = self.tables.pool
        spoiled = np.flatnonzero(pool["written_at"] >= first_failed_serial)
        pool["content"][spoiled] = FOREIGN
        pool["state_tokens"][spoiled] = 0
