"""The HTTP server behind --metrics-listen.

Anyone may connect, so all connections share one thread, and their number and lives are bounded.
"""

import asyncio
import contextlib
import io
import logging
import re
import socket

from prometheus_client import CollectorRegistry, MetricsHandler

from kvkeeper.v1.errors import FailedPrecondition

logger = logging.getLogger(__name__)

MOST_CONNECTIONS = 32
CONNECTION_SECONDS = 10.0
_MOST_REQUEST_BYTES = 16 << 10
_END_OF_REQUEST = re.compile(rb"\n\r?\n")


class _Exchange(MetricsHandler):
    """Answers a request that has arrived whole, into memory."""

    def __init__(self, request: bytes, metrics: CollectorRegistry) -> None:
        self.registry, self.rfile = metrics, io.BytesIO(request)
        self.wfile = self.answer = io.BytesIO()
        self.handle_one_request()


class MetricsServer:
    def __init__(self, address: tuple[str, int], metrics: CollectorRegistry) -> None:
        family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        try:
            self._listener = socket.create_server(
                address, family=family, dualstack_ipv6=family == socket.AF_INET6
            )
        except OSError as error:
            raise FailedPrecondition(
                f"cannot serve metrics on port {address[1]} ({error.strerror}): choose another"
            ) from None
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self._metrics, self._is_closed = metrics, False
        self._scrapes: dict[asyncio.Task[None], socket.socket] = {}
        """Oldest first."""

    def run(self) -> None:
        """Serves until `close`."""
        with self._listener:
            asyncio.run(self._accept())

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        while not self._is_closed:
            try:
                connection, _ = await loop.sock_accept(self._listener)
            except OSError:  # Closed, or out of descriptors for now.
                await asyncio.sleep(0.05)
                continue
            # A real scrape is soon over. So the oldest gives way, and idle ones lock nobody out.
            if len(self._scrapes) >= MOST_CONNECTIONS:
                oldest = next(iter(self._scrapes))
                oldest.cancel()
                await asyncio.wait([oldest])
            scrape = loop.create_task(self._serve(connection))
            self._scrapes[scrape] = connection
            scrape.add_done_callback(lambda done: self._scrapes.pop(done).close())
            await asyncio.sleep(0)  # Lets it read its request before a burst can displace it.

    async def _serve(self, connection: socket.socket) -> None:
        loop, request = asyncio.get_running_loop(), b""
        with contextlib.suppress(OSError):  # The peer has gone, or its time is up.
            async with asyncio.timeout(CONNECTION_SECONDS):
                while not _END_OF_REQUEST.search(request):
                    room = _MOST_REQUEST_BYTES - len(request)
                    if not (room and (data := await loop.sock_recv(connection, room))):
                        return
                    request += data
                await loop.sock_sendall(connection, self._answer(request))

    def _answer(self, request: bytes) -> bytes:
        try:
            return _Exchange(request, self._metrics).answer.getvalue()
        except Exception:
            logger.exception("a scrape failed")
            return b"HTTP/1.0 500 Internal Server Error\r\n\r\n"

    def close(self) -> None:
        self._is_closed = True
        with contextlib.suppress(OSError):  # `run` has closed it already.
            self._listener.shutdown(socket.SHUT_RDWR)
