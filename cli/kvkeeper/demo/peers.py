"""The workers of the other tensor-parallel ranks, reached through gloo on loopback."""

import os
from datetime import timedelta
from pathlib import Path

from torch import Tensor, distributed

from kvkeeper.v1.errors import Unavailable

_TIMEOUT = timedelta(seconds=20)


class Peers:
    """A process group breaks when a member dies, so the ranks form a new one for each attempt."""

    def __init__(self, rank: int, ranks: int, rendezvous: Path | None) -> None:
        self._rank, self._ranks, self._rendezvous = rank, ranks, rendezvous
        self._attempt: int | None = None
        self._group: distributed.ProcessGroupGloo | None = None

    def connect(self, attempt: int) -> None:
        if self._rendezvous is None or self._ranks == 1 or attempt == self._attempt:
            return
        self.close()
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        path = self._rendezvous / f"attempt-{attempt:x}"
        store = distributed.FileStore(str(path), -1)  # type: ignore[attr-defined]
        try:
            self._group = distributed.ProcessGroupGloo(store, self._rank, self._ranks, _TIMEOUT)
        except RuntimeError as error:
            raise Unavailable(f"a rank has not come: {error}") from None
        self._attempt = attempt

    def all_reduce(self, part: Tensor) -> Tensor:
        """The sum of all ranks' parts, in place."""
        try:
            if self._group is not None:
                self._group.allreduce([part]).wait()  # type: ignore[attr-defined]
        except RuntimeError as error:
            raise Unavailable(f"a rank is gone: {error}") from None
        return part

    def close(self) -> None:
        """Also wakes the ranks that are waiting for this one."""
        self._group = self._attempt = None
