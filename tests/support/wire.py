"""The step protocol with no client logic in the way, and a link that can be cut."""

import contextlib
import shutil
import socket
import tempfile
import threading
from pathlib import Path
from queue import SimpleQueue

from kvkeeper.ipc.addresses import GRPC_SOCKET, LOCAL_SOCKET
from kvkeeper.v1 import step_pb2
from kvkeeper.v1.codec.steps import step_request
from kvkeeper.v1.errors import error_for
from kvkeeper.v1.local_pb2 import Hello

TIMEOUT = 60
"""Seconds to wait for what must come."""

FIRST = {
    "admitted_ids": ["a"],
    "admitted_rows": [0],
    "appended_rows": [0],
    "appended_counts": [2],
    "appended_blocks": [1, 2],
    "rows": [0],
    "num_tokens": [3],
}
"""The fields of a step that admits request "a" into row 0, and runs 3 tokens."""


def as_request(step):
    """A StreamStepsRequest around an encoded step, which may be broken."""
    return step_request(step)


class Wire:
    """A session of its own, over the local socket or gRPC."""

    def __init__(self, client, cache, local=True):
        self.endpoint, self._local = client._endpoint, local
        self._opened = self.endpoint.steps.OpenSession(step_pb2.OpenSessionRequest(cache=cache))
        self._join = step_pb2.Join(
            cache=cache, session=self._opened.session, header=self._opened.header
        )
        self._streams = contextlib.ExitStack()
        self.join()

    def join(self):
        """Starts another stream, and leaves the old one unread."""
        if self._local:
            channel = self.channel = self.endpoint.connect_local(self._opened.socket)
            channel.socket.settimeout(TIMEOUT)
            self._streams.callback(channel.close)
            self.write, self._read = channel.send, channel.receive
            self.write(Hello(join=self._join).SerializeToString())
        else:
            outbox = SimpleQueue()
            method = self.endpoint.channel.stream_stream("/kvkeeper.v1.StepService/StreamSteps")
            call = method(iter(outbox.get, None))
            self._streams.callback(call.cancel)
            self._streams.callback(outbox.put, None)
            self.write, self._read = outbox.put, call.__next__
            self.write(step_pb2.StreamStepsRequest(join=self._join).SerializeToString())
        assert self.receive().HasField("joined")

    def send(self, number, **fields):
        self.send_encoded(step_pb2.Step(number=number, **fields).SerializeToString())

    def send_encoded(self, step):
        self.write(as_request(step))

    def receive(self):
        return step_pb2.StreamStepsResponse.FromString(self._read())

    def hear(self):
        """The next response in brief: its kind, or its error's name, and its step's number."""
        self.last = response = self.receive()
        kind = response.WhichOneof("response")
        body = getattr(response, kind)
        if kind in ("refused", "closed"):
            kind = type(error_for(body.code, "")).__name__
        return kind, getattr(body, "number", None)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._streams.close()


class Proxy:
    """A socket folder that leads to a server's, for schedulers."""

    def __init__(self, server_folder):
        self.folder = Path(tempfile.mkdtemp(prefix="kvkeeper-proxy-"))
        self.loses = None
        """Either "steps" or "answers", which then vanish until the next cut."""
        self._lock = threading.Lock()
        self._connections = set()
        self._listeners = []
        for name in (GRPC_SOCKET, LOCAL_SOCKET):
            listener = socket.create_server(str(self.folder / name), family=socket.AF_UNIX)
            self._listeners.append(listener)
            _in_background(self._accept, listener, str(server_folder / name))

    def cut(self):
        with self._lock:
            for connection in self._connections:
                _shut_down(connection)
            self.loses = None

    def _accept(self, listener, target):
        with listener, contextlib.suppress(OSError):
            while True:
                _in_background(self._carry, listener.accept()[0], target)

    def _carry(self, near, target):
        with near, socket.socket(socket.AF_UNIX) as far, contextlib.suppress(OSError):
            far.connect(target)
            with self._lock:
                self._connections |= {near, far}
            answers = _in_background(self._pump, far, near, "answers")
            self._pump(near, far, "steps")
            answers.join()
            with self._lock:
                self._connections -= {near, far}

    def _pump(self, source, sink, what):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                with self._lock:
                    is_lost = self.loses == what
                if not is_lost:
                    sink.sendall(data)
        _shut_down(sink)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for listener in self._listeners:
            _shut_down(listener)
        self.cut()
        shutil.rmtree(self.folder)


def _shut_down(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _in_background(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
