"""Keeps what vLLM's callers choose within kvkeeper's limits. A refused step ends the engine."""

from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any, TypeVar

from kvkeeper.client import Step
from kvkeeper.config.geometry import ceil_div
from kvkeeper.config.limits import MAX_MESSAGE_BYTES, MAX_NAME_BYTES

Value = TypeVar("Value")

_HASHED = "sha256:"

MOST_ROW_BYTES = MAX_MESSAGE_BYTES // 2
"""The room for block ids of one step's new requests. The rest of a step needs the other half."""
MOST_CONTEXT = 1 << 30
"""Admission stops at this many running tokens. The server allows twice that, so they can grow."""


class ShortIds:
    """Callers choose request ids. Those that the server would refuse go by their hashes."""

    def __init__(self) -> None:
        self._live: dict[str, str] = {}

    def apply(self, step: Step) -> Step:
        live = self._live
        for id_ in step.admit:
            # An id that looks like a hash is hashed too, or it could take another's place.
            if len(id_) > MAX_NAME_BYTES or not id_.isascii() or id_.startswith(_HASHED):
                live[id_] = _HASHED + sha256(id_.encode(errors="surrogatepass")).hexdigest()
        if not live:
            return step
        release = [live.get(id_, id_) for id_ in step.release]
        for id_ in step.release:
            if id_ not in step.admit:
                live.pop(id_, None)
        return step._replace(
            tokens=self._renamed(step.tokens),
            admit=self._renamed(step.admit),
            blocks=self._renamed(step.blocks),
            release=release,
            drafts=self._renamed(step.drafts),
            positions=self._renamed(step.positions),
            embeddings=[
                run._replace(request_id=live.get(run.request_id, run.request_id))
                for run in step.embeddings
            ],
        )

    def _renamed(self, by_id: Mapping[str, Value]) -> dict[str, Value]:
        return {self._live.get(id_, id_): value for id_, value in by_id.items()}


class Admissions:
    """Limits how many requests one step admits, so that their block tables fit in its message.

    vLLM has no such limit: requests that share a long prefix have long tables, but use few blocks.
    """

    def __init__(self, block_sizes: Sequence[int], max_model_len: int, max_requests: int) -> None:
        row_bytes = 4 * sum(ceil_div(max_model_len, size) for size in block_sizes)
        self._per_step = max(MOST_ROW_BYTES // row_bytes, 1)
        self._max_model_len = max_model_len
        self._counts_context = max_requests * max_model_len >= 2 * MOST_CONTEXT

    def room(self, running: Sequence[Any]) -> int:
        """How many requests the next step may admit, whatever their lengths."""
        if not self._counts_context:
            return self._per_step
        left = MOST_CONTEXT - sum(int(request.num_tokens) for request in running)
        return min(self._per_step, max(left, 0) // self._max_model_len)
