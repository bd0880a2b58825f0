"""Starts a checked step's work on the device, or hands its launches to the worker."""

from collections.abc import Sequence
from enum import IntEnum
from time import perf_counter

from kvkeeper.ipc.channel import framed
from kvkeeper.ipc.signals import LAUNCH, READY, SIGNAL
from kvkeeper.kernels.moves import Moves
from kvkeeper.server.observability.stats import Stats
from kvkeeper.server.session.parts import Store

_MOST_HANDED_OVER = 4 << 20
"""The most bytes of launches that go through a worker's socket. The server runs longer ones."""


class Launching(IntEnum):
    """What a worker does of a step's launches."""

    NONE = 0
    ALL = 1
    IN_TURN = 2
    """All, and only once its frame before is done. So a step with moves need not wait here."""


class Work:
    """What is left to do for a step once its frame's host arrays are written."""

    number: int
    buffer_index: int
    launches: bytes
    """Those that finish the frame."""
    moves: Sequence[Moves]
    attachment: bytes


class Dispatcher:
    def __init__(self, store: Store, stats: Stats) -> None:
        self._store, self._stats = store, stats

    def start(self, work: Work, launching: Launching, is_behind: bool) -> bytes | None:
        """Returns the worker's signal, or None if the moves must wait for the step before.

        `is_behind` says that the worker has a frame that is not done.
        """
        if launching and len(work.launches) + sum(m.nbytes for m in work.moves) > _MOST_HANDED_OVER:
            launching = Launching.NONE
        if work.moves and is_behind and launching is not Launching.IN_TURN:
            return None
        if launching:
            return self._hand_over(work)
        if work.launches:
            self._store.launcher.launch(work.launches, work.buffer_index)
        if work.moves:
            self.move(work.moves)
        else:
            self._store.launcher.wait()
        return SIGNAL.pack(READY, work.buffer_index, work.number) + work.attachment

    def move(self, phases: Sequence[Moves]) -> None:
        """Returns once other processes can see the moves, and all that was launched before."""
        launcher, began = self._store.launcher, perf_counter()
        for moves in phases:
            self._stats.bytes_moved += launcher.move(moves)
        launcher.wait()
        self._stats.moves.add(perf_counter() - began)

    def _hand_over(self, work: Work) -> bytes:
        launches = work.launches
        for moves in work.moves:
            more, nbytes = self._store.launcher.encode(moves)
            launches += more
            self._stats.bytes_moved += nbytes
        return (
            SIGNAL.pack(LAUNCH, work.buffer_index, work.number) + framed(launches) + work.attachment
        )
