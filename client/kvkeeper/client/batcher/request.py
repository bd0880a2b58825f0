"""A request as the batcher keeps it, and what the engine is told about it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvkeeper.client.allocator import Allocation, Prefix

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
    furthest: int = 0
    """Tokens that have run before. Running one of them again counts as recomputing it."""

    paused: bool = False
    """Set it to make the request sit steps out, as when its reader falls behind."""
    finished: bool = False
    allocation: Allocation | None = None
    """None while it waits."""
    awaited: int = 0
    """Steps in flight that sample for it."""
    drafts: Sequence[int] = ()
    """Those that came with its last result."""

    @property
    def tokens(self) -> list[int]:
        """The prompt, and the samples so far."""
        return self.prefix.tokens

    @property
    def output(self) -> list[int]:
        return self.prefix.tokens[self.prompt_length :]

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
    """What one step has added to a request. `request.finished` says if that was all."""

    request: Request
    tokens: list[int]
