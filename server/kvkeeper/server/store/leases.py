"""Who may still write to the arena. `kvkeeper.ipc.lease` says how a lease proves that."""

import itertools
import logging
import threading
import time
from collections.abc import Callable

from kvkeeper.ipc import lease
from kvkeeper.ipc.host_memory import HostRegion

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.05


class Leases:
    """A dismissed worker is *unfenced* until its lease is free, and no step may run meanwhile.

    That outlasts its session, so the store keeps track of it. The caller holds the store's lock.
    """

    def __init__(self, region: HostRegion, lock: threading.RLock) -> None:
        self.region, self._lock = region, lock
        self._numbers = itertools.count()
        self._on_fenced: Callable[[], None] | None = None
        self.unfenced: set[int] = set()
        self.unwatched: set[int] = set()
        """Those of the unfenced that no thread could be started for. `poll` looks after them."""

    def notify(self, on_fenced: Callable[[], None] | None) -> None:
        """From now on, calls this under the lock whenever an unfenced lease has become free."""
        self._on_fenced = on_fenced

    def grant(self) -> tuple[int, int]:
        """Returns a new lease's number, and the descriptor that holds it."""
        number = next(self._numbers)
        return number, lease.grant(self.region, number)

    def revoke(self, number: int) -> None:
        if lease.is_free(self.region, number):
            return
        self.unfenced.add(number)
        try:
            threading.Thread(target=self._wait_until_free, args=(number,), daemon=True).start()
        except RuntimeError as cause:
            logger.warning("polling for a dismissed worker's lease: %s", cause)
            self.unwatched.add(number)

    def poll(self) -> None:
        for number in [each for each in self.unwatched if lease.is_free(self.region, each)]:
            self.unwatched.remove(number)
            self._fence(number)

    def _wait_until_free(self, number: int) -> None:
        while self.region.fd >= 0:
            try:
                lease.wait_until_free(self.region, number)
                break
            except OSError:  # The region has just closed, or descriptors are short for now.
                time.sleep(_RETRY_SECONDS)
        with self._lock:
            self._fence(number)

    def _fence(self, number: int) -> None:
        self.unfenced.remove(number)
        if self._on_fenced:
            self._on_fenced()
