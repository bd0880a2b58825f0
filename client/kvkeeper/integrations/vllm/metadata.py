"""What vLLM's scheduler has to tell kvkeeper. It rides on each output, to every rank."""

from collections.abc import Sequence
from typing import NamedTuple

from kvkeeper.client import IndexEntry


class SchedulerMetadata(NamedTuple):
    publish: Sequence[IndexEntry] = ()
    """True once this output has run."""
    was_reset: bool = False
    """Whether the prefix cache has been reset since the output before."""
