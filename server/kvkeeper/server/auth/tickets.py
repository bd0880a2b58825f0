"""Tickets carry a worker's permission from a gRPC call to the local socket."""

import secrets
import threading
import time
import weakref

from kvkeeper.server.session.session import Session
from kvkeeper.v1.errors import PermissionDenied

TICKET_SECONDS = 60
_MOST_TICKETS = 1024


class Tickets:
    """A ticket works once, and only for the session whose config came with it."""

    def __init__(self) -> None:
        self._issued: dict[bytes, tuple[weakref.ref[Session], float]] = {}
        self._lock = threading.Lock()

    def issue(self, session: Session) -> bytes:
        ticket = secrets.token_bytes(32)
        with self._lock:
            if len(self._issued) == _MOST_TICKETS:
                del self._issued[next(iter(self._issued))]
            self._issued[ticket] = weakref.ref(session), time.monotonic() + TICKET_SECONDS
        return ticket

    def redeem(self, ticket: bytes) -> Session:
        with self._lock:
            reference, expiry = self._issued.pop(ticket, (None, 0.0))
        session = reference() if reference else None
        if session is None or session.has_ended or time.monotonic() > expiry:
            raise PermissionDenied("the ticket is unknown, used or expired: ask for a new one")
        return session
