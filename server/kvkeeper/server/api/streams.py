"""The loops that read from a scheduler and from a worker, whichever way they are connected."""

import logging
from collections.abc import Iterator

from google.protobuf.message import DecodeError

from kvkeeper.ipc.signals import (
    BIND,
    DONE,
    DUMMY,
    DUMMY_SHAPE,
    GOODBYE,
    SIGNAL,
    WANT_KERNELS,
    check_digest,
)
from kvkeeper.server.peers import Peer, SocketPeer, hang_up
from kvkeeper.server.registry import Registry
from kvkeeper.server.session.worker_calls import WorkerCalls
from kvkeeper.v1.errors import InvalidArgument, KvkeeperError, Unavailable
from kvkeeper.v1.step_pb2 import Join

logger = logging.getLogger(__name__)


def serve_scheduler(registry: Registry, join: Join, requests: Iterator[bytes], peer: Peer) -> None:
    """Returns when the scheduler stops sending. The peer is closed once it has its answers."""
    calls = None
    try:
        calls = registry.get(join.cache).session.scheduler_calls
        calls.join(join, peer)
        for request in requests:
            calls.submit(request, peer)
    except DecodeError as error:
        hang_up(peer, InvalidArgument(str(error)))
    except KvkeeperError as error:
        hang_up(peer, error)
    finally:
        if calls:
            calls.leave(peer)


def serve_worker(calls: WorkerCalls, peer: SocketPeer, has_deadline: bool) -> None:
    """Returns when the worker has gone."""
    worker, channel, size = calls.attach(peer, has_deadline), peer.channel, SIGNAL.size
    error: KvkeeperError | None = None
    try:
        while True:
            message = channel.receive()
            kind, value, number = SIGNAL.unpack_from(message) if len(message) >= size else (0, 0, 0)
            if kind == DONE and (end := size + 4 * value) <= len(message):
                calls.complete(worker, number, message[size:end], message[end:])
            elif kind == DUMMY and len(message) == size + DUMMY_SHAPE.size:
                calls.build_dummy(worker, *DUMMY_SHAPE.unpack_from(message, size))
            elif kind == BIND:
                check_digest(message[size:])
                calls.bind_model(worker, message[size:], number)
            elif kind == WANT_KERNELS:
                calls.send_kernels(worker, one_at_a_time=bool(value))
            elif kind == GOODBYE:
                return
            else:
                raise InvalidArgument("it sent a message that means nothing")
    except OSError:
        error = Unavailable("its connection has closed")
    except KvkeeperError as cause:
        error = cause
    except Exception as cause:
        logger.exception("the server failed on a worker's message")
        error = KvkeeperError(f"the server failed: {cause!r:.1024}")
    finally:
        calls.detach(worker, error)
