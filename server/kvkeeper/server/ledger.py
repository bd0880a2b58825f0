"""A cache's rows: who is in them, and the only code that changes them."""

from collections.abc import Sequence

import numpy as np
from google.protobuf.message import DecodeError

from kvkeeper.config.limits import MAX_NAME_BYTES, check_limit
from kvkeeper.ipc.frame_layout import HEADER_FIELDS, SLOTS
from kvkeeper.kernels.backends import span_capacity
from kvkeeper.kernels.batch import new_batch
from kvkeeper.kernels.check.accept import check, commit
from kvkeeper.kernels.check.draft import PREPARING, new_draft
from kvkeeper.kernels.check.states import settle
from kvkeeper.kernels.columns import Field
from kvkeeper.kernels.jit import entry
from kvkeeper.kernels.moves import Moves
from kvkeeper.kernels.spans import new_spans
from kvkeeper.kernels.tables import FOREIGN, Int32s, new_tables
from kvkeeper.server.refusals import refusal
from kvkeeper.server.scanner import Scanner
from kvkeeper.v1.cache_pb2 import BlockList, LiveRequest
from kvkeeper.v1.config_pb2 import CacheConfig
from kvkeeper.v1.errors import InvalidArgument
from kvkeeper.v1.step_pb2 import Step

_RELEASED_ROWS, _ADMITTED_IDS = Field.RELEASED_ROWS.value, Field.ADMITTED_IDS.value
_NUM_REQUESTS = HEADER_FIELDS.index("num_requests")
_APPENDED_BLOCKS = Field.APPENDED_BLOCKS.value


class Ledger:
    def __init__(self, config: CacheConfig, scanner: Scanner) -> None:
        self.tables = tables = new_tables(config)
        self.spans = new_spans(span_capacity(config))
        self.batches = [new_batch(tables) for _ in range(SLOTS)]
        self.headers = [batch.header.view(np.int32).data for batch in self.batches]
        """The server's own copy of each slot's header."""
        self.ids: dict[int, str] = {}
        """The request in each occupied row."""
        self.serial = 0
        """Of the last step checked."""
        self.prefix_hit_tokens = 0
        self._rows: dict[str, int] = {}
        self._scanner = scanner
        self._draft = draft = new_draft(tables)
        self._num_moves = draft.num_moves.data
        arguments = tables, draft, scanner.columns, self.batches[0]
        self._check = entry(check, *arguments)
        self._commit = entry(commit, *arguments, self.spans)
        self._settle = entry(
            settle, tables, draft, self.batches[0], np.frombuffer(b"", np.int32), tables.block_ids
        )

    def apply(self, message: bytes, slot: int) -> list[Moves]:
        """Applies the scanned step, or raises and changes nothing.

        Fills the slot's batch, starts the spans, and returns the phases of moves that have work.
        """
        scanner, tables, draft, batch = self._scanner, self.tables, self._draft, self.batches[slot]
        step = None
        if scanner.sizes[_RELEASED_ROWS] or scanner.sizes[_ADMITTED_IDS]:
            try:
                step = Step.FromString(message)
            except DecodeError:
                raise InvalidArgument("admitted_ids: an id is not UTF-8") from None
        self.serial += 1
        if not self._check(tables, draft, scanner.columns, batch):
            admitted = zip(step.admitted_rows, step.admitted_ids, strict=False) if step else ()
            raise refusal(draft.tally[0], self.ids | dict(admitted))
        if step:
            self._rename_rows(step)
        self._commit(tables, draft, scanner.columns, batch, self.spans)
        if not any(self._num_moves):
            return []
        return [draft.moves[phase, :n].copy() for phase, n in enumerate(self._num_moves) if n]

    @property
    def appended(self) -> Int32s:
        """Starts with the blocks that the step just applied has appended."""
        return self._scanner.columns.words[self._scanner.starts[_APPENDED_BLOCKS] :]

    def _rename_rows(self, step: Step) -> None:
        """The last check: a live id is admitted in its own row, and a new one in a free row."""
        ids, rows, released = self.ids, self._rows, set(step.released_rows)
        admitted: dict[str, int] = {}
        for id_, row in zip(step.admitted_ids, step.admitted_rows, strict=True):
            if (size := len(id_.encode())) > MAX_NAME_BYTES:
                what = f"request {id_[:32]!r}...: admitted_ids: its size"
                check_limit(what, size, "MAX_NAME_BYTES")
            old_row = rows.get(id_, row)
            if id_ in admitted:
                problem = "admitted_ids: the request is listed twice"
            elif old_row != row and old_row not in released:
                problem = (
                    f"admitted_rows: it is live in row {old_row}; admit it there or release it"
                )
            elif ids.get(row, id_) != id_ and row not in released:
                problem = f"admitted_rows: row {row} holds request {ids[row]!r}"
            else:
                admitted[id_] = row
                continue
            raise InvalidArgument(f"request {id_!r}: {problem}")
        for row in released:
            del rows[ids.pop(row)]
        for id_, row in admitted.items():
            ids[row], rows[id_] = id_, row
        self.prefix_hit_tokens += sum(step.admitted_positions)

    def settle(self, slot: int, counts: bytes) -> tuple[Sequence[int], list[Moves]]:
        """Takes a worker's accepted counts, in batch order. Returns them in the step's order, and
        the post-copies.
        """
        batch, draft = self.batches[slot], self._draft
        accepted, num_requests = np.frombuffer(counts, np.int32), self.headers[slot][_NUM_REQUESTS]
        if len(accepted) != num_requests:
            raise InvalidArgument(f"{len(accepted)} accepted counts for {num_requests} requests")
        reordered = np.empty(num_requests, np.int32)
        if not self._settle(self.tables, draft, batch, accepted, reordered):
            requests = batch.requests[:num_requests]
            row, count = int(draft.tally["row"][0]), draft.tally["value"][0]
            request = requests[requests["row"] == row][0]
            # A step sent ahead may have given the row away.
            is_live = self.tables.rows["tenant"][row] == request["tenant"]
            name = f"request {self.ids[row]!r}" if is_live else f"the request that was in row {row}"
            drafts = request["drafts"]
            raise InvalidArgument(
                f"{name}: accepted: {count} is outside 1 to {1 + drafts}, for {drafts} drafts"
            )
        num_moves = self._num_moves[PREPARING]
        return reordered.data, [draft.moves[PREPARING, :num_moves]] if num_moves else []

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
            for row, id_ in self.ids.items()
        ]

    def clear(self, first_failed_serial: int) -> None:
        """Frees every row, and forgets what the failed steps were to leave in their blocks."""
        self.ids.clear()
        self._rows.clear()
        self.tables.rows["tenant"] = 0
        pool = self.tables.pool
        spoiled = np.flatnonzero(pool["written_at"] >= first_failed_serial)
        pool["content"][spoiled] = FOREIGN
        pool["state_tokens"][spoiled] = 0
