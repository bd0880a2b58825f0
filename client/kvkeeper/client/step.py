"""What a scheduler says in one step, and what it gets back."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

from kvkeeper.v1.errors import Aborted

_NOTHING: Mapping[str, Any] = MappingProxyType({})


class IndexEntry(NamedTuple):
    """`block` of `group` ends the prefix of `num_tokens` tokens that has this 32-byte hash."""

    group: int
    block: int
    num_tokens: int
    hash: bytes


class Embedding(NamedTuple):
    """A run of a request's tokens that stands for multimodal embeddings."""

    request_id: str
    position: int
    length: int


class Step(NamedTuple):
    """One scheduler output. It applies whole or not at all: release, admit, blocks, then tokens."""

    tokens: Mapping[str, int] = _NOTHING
    """Tokens to run per request, drafts included. Other live requests sit the step out."""
    admit: Mapping[str, int] = _NOTHING
    """New and resumed requests, with the tokens already computed. Each starts with no blocks."""
    blocks: Mapping[str, Sequence[Sequence[int]]] = _NOTHING
    """Blocks to append to a request's row: one list per group."""
    release: Collection[str] = ()
    """Finished and preempted requests. Ids that are not live are ignored."""
    drafts: Mapping[str, int] = _NOTHING
    """How many of a request's tokens, the last ones, are drafts."""
    positions: Mapping[str, int] = _NOTHING
    """Where a request starts, if not after its last accepted token."""
    keep_order: bool = False
    """Keeps the batch in the order of `tokens`. Otherwise decodes move to the front."""
    lookahead: int = 0
    """Tokens past each request's last that the worker also writes."""
    writes: Sequence[int] = ()
    """Further blocks that the worker writes."""
    zero: Sequence[int] = ()
    """Blocks to zero before the forward pass."""
    copies: Sequence[tuple[int, int]] = ()
    """(source, target) blocks to copy after zeroing."""
    embeddings: Sequence[Embedding] = ()
    padded_tokens: int = 0
    """Zero means as the cache's graph sizes say."""
    padded_requests: int = 0
    split_points: Sequence[int] = ()
    """The tokens at which micro-batches after the first start. Empty means even parts."""
    publish: Sequence[IndexEntry] = ()
    """Entries for the prefix index, for work up to and including this step."""
    attachment: bytes = b""
    """Passed to the worker as it is."""
    index_generation: int = 0
    """The `Index.generation` that the step's prefix hits and entries rest on. Zero means any.

    If the index has been dropped since, the step publishes nothing. If it also admits a request
    with computed tokens, it does not run, and the epoch ends with no safe tokens.
    """


class StepResult(NamedTuple):
    number: int
    accepted: Mapping[str, int]
    """1 + the drafts accepted, for each request that had drafts."""
    attachment: bytes


@dataclass(frozen=True)
class LiveRequest:
    id: str
    num_computed_tokens: int
    blocks: list[list[int]]
    """One list per group. Blocks that the scheduler took back are still listed."""


class EpochEnded(Aborted):
    """A failure has cleared all rows and failed every unanswered step. Memory and index stay.

    Admit each request again: with its own blocks, at no more than its safe token count (0 if it is
    not listed), or at any prefix hit that the index has.
    """

    def __init__(self, reason: str, safe_tokens: Mapping[str, int]) -> None:
        super().__init__(reason)
        self.safe_tokens = safe_tokens
