"""A request as the batcher keeps it, and what the engine is told about it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvkeeper.client.allocator import Allocation, Prefix
from kvkeeper.v1.errors import Aborted

LAST_SAMPLE = -1
"""Stands for an input token that a step in flight samples. The worker uses its own last sample."""


@dataclass(slots=True, eq=False)
class Request:
    id: str
    prefix: Prefix
    prompt_length: int
    max_new_tokens: int
    stop: Collection[int]
    final_position: int
    """The most tokens that ever run. The last sample does not."""
    arrival: int
    """Its place among the requests added."""
    _report_pause: Callable[["Request"], None] = field(repr=False)
    """Tells the batcher that `paused` has changed."""
    admission: int = 0
    """Its place among those admitted, as of its last admission."""
    furthest: int = 0
    """Tokens that have run before. Running one of them again counts as recomputing it."""

    _paused: bool = False
    finished: bool = False
    error: Aborted | None = None
    """Why it has finished early, if it has failed."""
    allocation: Allocation | None = None
    """None while it waits."""
    awaited: int = 0
    """How many steps in flight sample a token for it."""
    drafts: Sequence[int] = ()
    """The drafts that came with its last result."""

    @property
    def paused(self) -> bool:
        """Set it to make the request sit steps out, as when its reader falls behind."""
        return self._paused

    @paused.setter
    def paused(self, paused: bool) -> None:
        if paused != self._paused:
            self._paused = paused
            self._report_pause(self)

    @property
    def tokens(self) -> list[int]:
        """The prompt, and the samples so far."""
        return self.prefix.tokens

    @property
    def output(self) -> list[int]:
        return self.prefix.tokens[self.prompt_length :]

    @property
    def next_token(self) -> int | None:
        """The token after those last scheduled, for a drafter. None if that step samples it."""
        tokens, allocation = self.prefix.tokens, self.allocation
        return tokens[allocation.low] if allocation and allocation.low < len(tokens) else None

    def extend(self, samples: Sequence[int]) -> list[int]:
        """Appends the samples up to the request's end, and returns those."""
        tokens = self.prefix.tokens
        length = len(tokens)
        if self.max_new_tokens:
            for token in samples:
                tokens.append(token)
                if token in self.stop or len(tokens) > self.final_position:
                    self.finished = True
                    break
        else:
            self.finished = True
        return tokens[length:]


class Work(NamedTuple):
    """One request's part of a step."""

    request_id: str
    tokens: list[int]
    """The input, drafts last. A decode that runs ahead has `LAST_SAMPLE` as its first."""
    drafts: int
    samples: bool
    """False for a chunk that stops short of the known tokens' end."""


class Output(NamedTuple):
    """What one step has added to a request. `request.finished` says if that was all.

    A request that has failed gets one with no tokens, and has its `error` set.
    """

    request: Request
    tokens: list[int]
