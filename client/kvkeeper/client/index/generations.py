"""Tracks the generation of each cache's index, which grows whenever the index is dropped."""

import threading
from collections.abc import Callable
from functools import partial

from kvkeeper.v1.cache_pb2 import Header


class Generations:
    """The newest generation of each cache, by its incarnation. Any thread may use it."""

    def __init__(self) -> None:
        self._newest: dict[int, int] = {}
        self._lock = threading.RLock()  # A signal handler may drop the index.

    def note(self, header: Header) -> Callable[[], int]:
        """Returns a function that gives this cache's newest generation from now on."""
        with self._lock:
            known = self._newest.get(header.incarnation, 0)
            self._newest[header.incarnation] = max(known, header.index_generation)
        return partial(self._newest.__getitem__, header.incarnation)
