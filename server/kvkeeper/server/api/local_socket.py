"""The Unix socket for workers, and for schedulers that share the server's host."""

import contextlib
import logging
import secrets
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Executor

from google.protobuf.message import DecodeError

from kvkeeper.config.limits import MAX_CONNECTIONS
from kvkeeper.ipc.channel import Channel
from kvkeeper.server.api.streams import serve_scheduler, serve_worker
from kvkeeper.server.auth.tickets import Tickets
from kvkeeper.server.peers import SocketPeer, refused
from kvkeeper.server.registry import Registry
from kvkeeper.v1.cache_pb2 import LocalSocket
from kvkeeper.v1.errors import KvkeeperError
from kvkeeper.v1.local_pb2 import Hello, Welcome

logger = logging.getLogger(__name__)

_HELLO_SECONDS = 5


class LocalListener:
    """Each connection has a thread that sleeps in `recv`, and handles each message itself."""

    def __init__(
        self,
        listener: socket.socket,
        registry: Registry,
        tickets: Tickets,
        allows: Callable[[socket.socket], bool],
        pool: Executor,
    ) -> None:
        self.description = LocalSocket(
            path=listener.getsockname(), greeting=secrets.token_bytes(16)
        )
        self._listener, self._registry, self._allows = listener, registry, allows
        self._tickets, self._pool = tickets, pool
        self._room = threading.Semaphore(MAX_CONNECTIONS)
        self._closed = threading.Event()

    def run(self) -> None:
        """Takes connections until `close`."""
        with self._listener:
            while not self._closed.is_set():
                try:
                    self._admit(self._listener.accept()[0])
                except (OSError, MemoryError):  # Closed, or out of descriptors or memory for now.
                    self._closed.wait(0.05)

    def _admit(self, connection: socket.socket) -> None:
        if not self._allows(connection):
            connection.close()
        elif not self._room.acquire(blocking=False):
            logger.warning("refused a local peer: MAX_CONNECTIONS is %d", MAX_CONNECTIONS)
            connection.close()
        else:
            self._pool.submit(self._serve, SocketPeer(Channel(connection)))

    def _serve(self, peer: SocketPeer) -> None:
        try:
            with contextlib.suppress(OSError, DecodeError):
                self._converse(peer)
        finally:
            peer.release()
            self._room.release()

    def _converse(self, peer: SocketPeer) -> None:
        channel = peer.channel
        try:
            channel.socket.settimeout(_HELLO_SECONDS)
            channel.send(self.description.greeting)
            hello = Hello.FromString(channel.receive())
            channel.socket.settimeout(None)
            if hello.HasField("join"):
                requests = iter(channel.receive, None)
                serve_scheduler(self._registry, hello.join, requests, peer)
            else:
                session = self._tickets.redeem(hello.ticket)
                serve_worker(session.worker_calls, peer, not hello.no_deadline)
        except KvkeeperError as error:
            peer.send(Welcome(refused=refused(error)).SerializeToString())

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):  # `run` has closed it already.
            self._listener.shutdown(socket.SHUT_RDWR)
