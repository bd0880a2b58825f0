"""Starts a prepared step's work on the device, or hands its launches to the worker."""

from collections.abc import Sequence
from time import perf_counter

from kvkeeper.ipc.channel import framed
from kvkeeper.ipc.signals import LAUNCH, READY, SIGNAL
from kvkeeper.kernels.launcher import EncodedLaunches, Launcher
from kvkeeper.kernels.moves import Moves
from kvkeeper.server.observability.stats import Stats
from kvkeeper.server.session.step import PendingStep
from kvkeeper.server.session.workers import Launching
from kvkeeper.v1.codec.steps import Field

_ATTACHMENT = Field.ATTACHMENT.value
_MOST_HANDED_OVER = 4 << 20
"""The most bytes of launches that go through a worker's socket. The server runs longer ones."""


class Dispatcher:
    def __init__(self, launcher: Launcher, stats: Stats) -> None:
        self._launcher, self._stats = launcher, stats
        self.kernels = launcher.encoded.kernels if launcher.encoded else b""
        """What a worker needs to launch for itself. It is empty where it cannot."""

    def start(self, step: PendingStep, launching: Launching, is_behind: bool) -> bytes | None:
        """Returns the worker's signal, or None if the moves must wait for the step before.

        `is_behind` says that the worker has a frame that is not done.
        """
        if launching and len(step.launches) + sum(m.nbytes for m in step.moves) > _MOST_HANDED_OVER:
            launching = Launching.NONE
        if step.moves and is_behind and launching is not Launching.ONE_AT_A_TIME:
            return None
        if encoded := self._launcher.encoded:
            if launching:
                return self._hand_over(step, encoded) + step.payload(_ATTACHMENT)
            encoded.launch(step.launches, step.buffer_index)
        if step.moves:
            self.move(step.moves)
        else:
            self._launcher.wait()
        return SIGNAL.pack(READY, step.buffer_index, step.number) + step.payload(_ATTACHMENT)

    def move(self, phases: Sequence[Moves]) -> None:
        """Returns once other processes can see the moves, and all that was launched before."""
        began, nbytes = perf_counter(), sum(map(self._launcher.move, phases))
        self._launcher.wait()
        self._stats.count_moves(nbytes, perf_counter() - began)

    def _hand_over(self, step: PendingStep, encoded: EncodedLaunches) -> bytes:
        launches = step.launches
        for moves in step.moves:
            more, nbytes = encoded.encode(moves)
            launches += more
            self._stats.count_moves(nbytes)
        return SIGNAL.pack(LAUNCH, step.buffer_index, step.number) + framed(launches)
