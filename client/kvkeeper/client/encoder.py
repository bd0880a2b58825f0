"""Turns steps that name requests into columns that name rows."""

from collections.abc import Iterable, Mapping
from itertools import chain, repeat
from typing import Any

from kvkeeper.client.step import Step
from kvkeeper.config.limits import HASH_BYTES
from kvkeeper.ipc.channel import check_message_size
from kvkeeper.v1.config_pb2 import CacheConfig
from kvkeeper.v1.errors import InvalidArgument, ResourceExhausted
from kvkeeper.v1.packed import Envelope, PackedStep, pack

Undo = list[tuple[str, int | None]]
"""Each id whose row a step has changed, with the row that it had."""

# From here on, a step's fields are empty in most steps.
_FIRST_RARE = Step._fields.index("drafts")
_RARE_DEFAULTS = Step()[_FIRST_RARE:-1]


class StepEncoder:
    def __init__(self, config: CacheConfig, rows: Mapping[str, int]) -> None:
        self._max_requests, self._num_groups = config.max_requests, len(config.groups)
        self.rows: dict[str, int] = {}
        self.reset(rows)

    def reset(self, rows: Mapping[str, int]) -> None:
        self.rows = dict(rows)
        self._free = sorted(set(range(self._max_requests)) - set(rows.values()), reverse=True)
        # The last batch's ids and their rows: most steps run the same requests again.
        self._batch: list[str] = []
        self._batch_rows = b""

    def undo(self, changes: Undo) -> None:
        rows = self.rows
        for id_, row in reversed(changes):
            if row is None:
                del rows[id_]
            else:
                rows[id_] = row
        self.reset(rows)

    def encode(self, step: Step, number: int, epoch: int) -> tuple[bytes, Undo]:
        """Returns a StreamStepsRequest. If it raises, no row has changed."""
        changes: Undo = []
        message = PackedStep(number=number, epoch=epoch)
        try:
            if step.release or step.admit:
                self._change_rows(step, message, changes)
            if step.blocks:
                self._add_blocks(step, message)
            if (batch := list(step.tokens)) != self._batch:
                self._batch, self._batch_rows = batch, self._rows_of("tokens", batch)
            message.rows = self._batch_rows
            if (counts := list(step.tokens.values())).count(1) != len(counts):
                message.num_tokens = pack("tokens", counts)
            if step[_FIRST_RARE:-1] != _RARE_DEFAULTS:
                self._add_rare_fields(step, message)
            if step.attachment:
                message.attachment = step.attachment
            request: bytes = Envelope(step=message.SerializeToString()).SerializeToString()
            check_message_size(len(request))
        except BaseException:
            self.undo(changes)
            raise
        return request, changes

    def _rows_of(self, field: str, ids: Iterable[str]) -> bytes:
        try:
            return pack(field, list(map(self.rows.__getitem__, ids)))
        except KeyError as error:
            raise InvalidArgument(f"request {error}: {field}: unknown request; admit it") from None

    def _change_rows(self, step: Step, message: Any, changes: Undo) -> None:
        rows, free, released = self.rows, self._free, []
        self._batch, self._batch_rows = [], b""
        if isinstance(step.release, str):
            raise InvalidArgument("release: give a collection of ids, not one string")
        for id_ in step.release:
            if (row := rows.pop(id_, None)) is not None:
                changes.append((id_, row))
                released.append(row)
        free += released
        for id_ in step.admit:
            if id_ not in rows:
                if not free:
                    raise ResourceExhausted(
                        f"request {id_!r}: admit: past max_requests, {self._max_requests}"
                    )
                rows[id_] = free.pop()
                changes.append((id_, None))
        message.released_rows = pack("release", released)
        if step.admit:
            try:
                message.admitted_ids.extend(step.admit)
            except (TypeError, ValueError) as error:
                raise InvalidArgument(f"admit: every id must be valid text ({error})") from None
            message.admitted_rows = self._rows_of("admit", step.admit)
            message.admitted_positions = pack("admit", step.admit.values())

    def _add_blocks(self, step: Step, message: Any) -> None:
        groups = self._num_groups
        for id_, lists in step.blocks.items():
            if len(lists) != groups:
                raise InvalidArgument(
                    f"request {id_!r}: blocks: {len(lists)} lists for {groups} groups"
                )
        all_lists = list(chain.from_iterable(step.blocks.values()))
        message.appended_rows = self._rows_of("blocks", step.blocks)
        try:
            message.appended_counts = pack("blocks", list(map(len, all_lists)))
        except TypeError:
            raise InvalidArgument("blocks: give each request one list per group") from None
        message.appended_blocks = pack("blocks", list(chain.from_iterable(all_lists)))

    def _per_request(
        self, field: str, step: Step, values: Mapping[str, int], default: int
    ) -> bytes:
        if list(values) == self._batch:
            return pack(field, values.values())
        if strangers := values.keys() - step.tokens.keys():
            raise InvalidArgument(f"request {min(strangers)!r}: {field}: it is not in tokens")
        return pack(field, list(map(values.get, self._batch, repeat(default))))

    def _add_rare_fields(self, step: Step, message: Any) -> None:
        if step.drafts:
            message.num_drafts = self._per_request("drafts", step, step.drafts, 0)
        if step.positions:
            message.positions = self._per_request("positions", step, step.positions, -1)
        if step.keep_order:
            message.keep_order = True
        for field in ("lookahead", "padded_tokens", "padded_requests"):
            if value := getattr(step, field):
                try:
                    setattr(message, field, value)
                except (TypeError, ValueError):
                    raise InvalidArgument(f"{field}: {value!r} is not a 32-bit count") from None
        if step.writes:
            message.written_blocks = pack("writes", step.writes)
        if step.zero:
            message.zeroed_blocks = pack("zero", step.zero)
        if step.copies:
            sources, targets = zip(*step.copies, strict=True)
            message.copy_sources = pack("copies", sources)
            message.copy_targets = pack("copies", targets)
        if step.embeddings:
            ids, positions, lengths = zip(*step.embeddings, strict=True)
            message.embedding_rows = self._rows_of("embeddings", ids)
            message.embedding_positions = pack("embeddings", positions)
            message.embedding_lengths = pack("embeddings", lengths)
        if step.split_points:
            message.split_points = pack("split_points", step.split_points)
        if step.publish:
            groups, blocks, tokens, hashes = zip(*step.publish, strict=True)
            if set(map(len, hashes)) != {HASH_BYTES}:
                raise InvalidArgument(f"publish: every hash must have {HASH_BYTES} bytes")
            message.published_groups = pack("publish", groups)
            message.published_blocks = pack("publish", blocks)
            message.published_tokens = pack("publish", tokens)
            message.published_hashes = b"".join(hashes)
