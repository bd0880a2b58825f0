"""Which scheduler may send steps to a session, and the stream that it sends them on."""

import hmac
import secrets

from kvkeeper.server.peers import Peer, hang_up
from kvkeeper.v1.errors import FailedPrecondition, KvkeeperError

FENCED = "another scheduler has taken over the cache"


class SchedulerLink:
    def __init__(self) -> None:
        self.peer: Peer | None = None
        """The scheduler's stream, while one is connected."""
        self._key = b""

    def replace(self) -> bytes:
        """Fences out the scheduler, and returns the secret with which the next one joins."""
        self.fence()
        self._key = secrets.token_bytes(16)
        return self._key

    def fence(self) -> None:
        self._key = b""
        self.disconnect(FailedPrecondition(FENCED))

    def check(self, key: bytes) -> None:
        if not self._key or not hmac.compare_digest(key, self._key):
            raise FailedPrecondition(FENCED)

    def connect(self, peer: Peer, error_for_the_last: KvkeeperError) -> None:
        self.disconnect(error_for_the_last)
        self.peer = peer

    def disconnect(self, error: KvkeeperError) -> None:
        peer, self.peer = self.peer, None
        if peer is not None:
            hang_up(peer, error)

    def forget(self, peer: Peer) -> None:
        """That stream has stopped sending."""
        if self.peer is peer:
            self.peer = None
