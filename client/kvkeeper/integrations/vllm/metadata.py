"""What vLLM's scheduler has to tell kvkeeper. Each output carries it to every rank."""

from collections.abc import Sequence
from typing import NamedTuple

from kvkeeper.client import IndexEntry


class SchedulerMetadata(NamedTuple):
    publish: Sequence[IndexEntry] = ()
    """Entries for blocks that are full once this output has run."""
    was_reset: bool = False
    """Whether the prefix cache has been reset since the output before."""
