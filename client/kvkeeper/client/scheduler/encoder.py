"""Encodes a `Step`, which names requests by id, as the message, which names them by row."""

from collections.abc import Collection, Iterator, Mapping
from itertools import repeat

from kvkeeper.client.step import Step
from kvkeeper.config.limits import HASH_BYTES
from kvkeeper.ipc.channel import check_message_size
from kvkeeper.v1.codec.steps import STEP_TAGS, array_field, count_field, step_request
from kvkeeper.v1.codec.wire import sized, varint
from kvkeeper.v1.config_pb2 import CacheConfig
from kvkeeper.v1.errors import InvalidArgument, ResourceExhausted

Undo = list[tuple[str, int | None]]
"""Each id whose row a step has changed, with the row that it had.

A change is listed before it is made, since a signal's handler may raise between the two.
"""

# These fields are empty in most steps.
_RARE = slice(Step._fields.index("drafts"), Step._fields.index("attachment"))
_RARE_DEFAULTS = Step()[_RARE]


class StepEncoder:
    def __init__(self, config: CacheConfig, rows: Mapping[str, int]) -> None:
        self._max_requests, self._num_groups = config.max_requests, len(config.groups)
        self.rows: dict[str, int] = {}
        self._generation, self._generation_field = 0, b""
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
                rows.pop(id_, None)
            else:
                rows[id_] = row
        self.reset(rows)

    def encode(self, step: Step, number: int, epoch: int) -> tuple[bytes, Undo]:
        """Returns a StreamStepsRequest. If it raises, no row has changed."""
        changes: Undo = []
        tokens = step.tokens
        fields = [STEP_TAGS["number"], varint(number), STEP_TAGS["epoch"], varint(epoch)]
        try:
            if step.release:
                fields.append(self._release(step.release, changes))
            if step.admit:
                fields += self._admit(step.admit, changes)
            if step.blocks:
                fields += self._append(step)
            if (batch := list(tokens)) != self._batch or changes:
                self._batch, self._batch_rows = batch, self._rows_of("rows", "tokens", batch)
            fields.append(self._batch_rows)
            if (counts := list(tokens.values())).count(1) != len(counts):
                fields.append(array_field("num_tokens", "tokens", counts))
            if step[_RARE] != _RARE_DEFAULTS:
                fields += self._rare_fields(step)
            if attachment := step.attachment:
                if not isinstance(attachment, bytes):
                    raise InvalidArgument(f"attachment: give bytes, not {type(attachment)}")
                fields += STEP_TAGS["attachment"], varint(len(attachment)), attachment
            if (generation := step.index_generation) != self._generation:
                field = count_field("index_generation", generation) if generation != 0 else b""
                self._generation, self._generation_field = generation, field
            fields.append(self._generation_field)
            request = step_request(b"".join(fields))
            check_message_size(len(request))
        except BaseException as error:
            self.undo(changes)
            if type(error) in (AttributeError, TypeError, ValueError):
                raise InvalidArgument(f"a field of the step has the wrong form: {error}") from error
            raise
        return request, changes

    def _rows_of(self, name: str, source: str, ids: Collection[str]) -> bytes:
        try:
            return array_field(name, source, list(map(self.rows.__getitem__, ids)))
        except KeyError as error:
            raise InvalidArgument(f"request {error}: {source}: unknown request; admit it") from None

    def _release(self, ids: Collection[str], changes: Undo) -> bytes:
        if isinstance(ids, str):
            raise InvalidArgument("release: give a collection of ids, not one string")
        rows, released = self.rows, []
        for id_ in ids:
            if (row := rows.get(id_)) is not None:
                changes.append((id_, row))
                del rows[id_]
                released.append(row)
        self._free += released
        return array_field("released_rows", "release", released)

    def _admit(self, admit: Mapping[str, int], changes: Undo) -> list[bytes]:
        rows, free, tag = self.rows, self._free, STEP_TAGS["admitted_ids"]
        for id_ in admit:
            if id_ not in rows:
                if not free:
                    raise ResourceExhausted(
                        f"request {id_!r}: admit: past max_requests, {self._max_requests}"
                    )
                changes.append((id_, None))
                rows[id_] = free.pop()
        try:
            fields = [sized(tag, text) for text in map(str.encode, admit)]
        except (TypeError, ValueError) as error:
            raise InvalidArgument(f"admit: every id must be valid text ({error})") from None
        fields.append(self._rows_of("admitted_rows", "admit", admit))
        fields.append(array_field("admitted_positions", "admit", admit.values()))
        return fields

    def _append(self, step: Step) -> tuple[bytes, ...]:
        groups, counts = self._num_groups, []
        blocks: list[int] = []
        for id_, lists in step.blocks.items():
            if len(lists) != groups:
                raise InvalidArgument(
                    f"request {id_!r}: blocks: {len(lists)} lists for {groups} groups"
                )
            try:
                for of_group in lists:
                    counts.append(len(of_group))
                    blocks.extend(of_group)
            except TypeError:
                raise InvalidArgument("blocks: give each request one list per group") from None
        return (
            self._rows_of("appended_rows", "blocks", step.blocks),
            array_field("appended_counts", "blocks", counts),
            array_field("appended_blocks", "blocks", blocks),
        )

    def _per_request(
        self, source: str, step: Step, values: Mapping[str, int], default: int
    ) -> Collection[int]:
        if list(values) == self._batch:
            return values.values()
        if strangers := values.keys() - step.tokens.keys():
            raise InvalidArgument(f"request {min(strangers)!r}: {source}: it is not in tokens")
        return list(map(values.get, self._batch, repeat(default)))

    def _rare_fields(self, step: Step) -> Iterator[bytes]:
        if step.drafts:
            yield array_field(
                "num_drafts", "drafts", self._per_request("drafts", step, step.drafts, 0)
            )
        if step.positions:
            positions = self._per_request("positions", step, step.positions, -1)
            yield array_field("positions", "positions", positions)
        if step.keep_order:
            yield count_field("keep_order", 1)
        if step.lookahead:
            yield count_field("lookahead", step.lookahead)
        if step.writes:
            yield array_field("written_blocks", "writes", step.writes)
        if step.zero:
            yield array_field("zeroed_blocks", "zero", step.zero)
        if step.copies:
            sources, targets = zip(*step.copies, strict=True)
            yield array_field("copy_sources", "copies", sources)
            yield array_field("copy_targets", "copies", targets)
        if step.embeddings:
            ids, starts, lengths = zip(*step.embeddings, strict=True)
            yield self._rows_of("embedding_rows", "embeddings", ids)
            yield array_field("embedding_positions", "embeddings", starts)
            yield array_field("embedding_lengths", "embeddings", lengths)
        if step.padded_tokens:
            yield count_field("padded_tokens", step.padded_tokens)
        if step.padded_requests:
            yield count_field("padded_requests", step.padded_requests)
        if step.split_points:
            yield array_field("split_points", "split_points", step.split_points)
        if step.publish:
            groups, blocks, tokens, hashes = zip(*step.publish, strict=True)
            if set(map(len, hashes)) != {HASH_BYTES}:
                raise InvalidArgument(f"publish: every hash must have {HASH_BYTES} bytes")
            yield array_field("published_groups", "publish", groups)
            yield array_field("published_blocks", "publish", blocks)
            yield array_field("published_tokens", "publish", tokens)
            yield sized(STEP_TAGS["published_hashes"], b"".join(hashes))
