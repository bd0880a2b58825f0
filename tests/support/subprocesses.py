"""Workers and schedulers in processes of their own, which cost milliseconds to start and to kill.

They are forked from a process that has imported torch, and has never used gRPC.
"""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import pkgutil
import signal
import threading
import time

import numpy as np

from kvkeeper.client import Client, KvkeeperError, Step
from kvkeeper.ipc import lease
from kvkeeper.kernels import backends
from kvkeeper.v1.errors import Aborted, FailedPrecondition, NotFound, ResourceExhausted, Unavailable
from tests.support import toy_engine
from tests.support.wire import TIMEOUT

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(
    [
        *("grpc._channel", "kvkeeper.client.worker.worker", "pytest", __name__),
        *(
            module.name
            for module in pkgutil.iter_modules(backends.__path__, f"{backends.__name__}.")
        ),
    ]
)
os.register_at_fork(after_in_child=gc.freeze)  # A collection would copy all of torch's objects.


def start(function, *arguments):
    process = forks.Process(target=function, args=arguments, daemon=True)
    process.start()
    return process


def stop(pid):
    """Returns once no thread of the process runs."""
    os.kill(pid, signal.SIGSTOP)
    for thread in os.listdir(f"/proc/{pid}/task"):
        while _state(f"/proc/{pid}/task/{thread}/stat") not in "TZ":
            os.sched_yield()


def _state(path):
    try:
        with open(path) as stat:
            return stat.read().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


class Subprocess:
    """Calls the methods of a `role` that lives in another process."""

    def __init__(self, role, *arguments):
        self._pipe, theirs = forks.Pipe()
        self.process = start(_obey, theirs, role, arguments)
        theirs.close()
        self._result()

    def __getattr__(self, method):
        def call(*arguments):
            self._pipe.send((method, arguments))
            return self._result()

        return call

    def _result(self):
        assert self._pipe.poll(TIMEOUT), "the subprocess has not answered"
        if isinstance(result := self._pipe.recv(), KvkeeperError):
            raise result
        return result

    def kill(self):
        self.process.kill()
        self.process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._pipe.close()


def _obey(pipe, role, arguments):
    actor = role(*arguments)
    pipe.send(None)
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send(getattr(actor, method)(*arguments))
        except KvkeeperError as error:
            pipe.send(error)


def channel_of(worker):
    return worker._channel._channel


class WorkerRole:
    def __init__(self, address, cache):
        with Client(address) as client:  # gRPC is then idle, so that a fork is safe.
            self._worker = client.worker(cache)
        self._host, self._frames = self._worker._mapping._regions
        self._scribbling = threading.Event()

    def bind(self, digest):
        self._worker.bind_model(digest)

    def take(self):
        self._frame = self._worker.next_frame()
        return self._frame.number

    def done(self):
        self._frame.done()

    def serve(self):
        self.take()
        self.done()

    def fill(self, block, value):
        self._worker.kv["attn"][:, block] = value

    def inode(self):
        return os.fstat(self._host.fd).st_ino

    def fork(self, in_c=False):
        """Returns the id of a child that idles for a while. A fork in C runs no hook of Python's:
        that child keeps the mapping, and closes the socket itself.
        """
        if pid := ctypes.PyDLL(None).fork() if in_c else os.fork():
            return pid
        if in_c:
            channel_of(self._worker).socket.close()
        signal.alarm(2 * TIMEOUT)
        while True:
            signal.pause()

    def misbehave_in_a_child(self):
        """Returns the exit status of a child that tries all that its parent may do."""
        if pid := os.fork():
            return os.waitpid(pid, 0)[1]
        refusals = 0
        calls = self.take, self.done, lambda: self.bind("B"), lambda: self._worker.dummy_frame(1, 1)
        try:
            signal.alarm(TIMEOUT)
            for call in calls:
                try:
                    call()
                except FailedPrecondition as error:
                    refusals += "forked child" in str(error)
            self.fill(1, 6)
            self.leave()
            del self._worker, self._frame
            gc.collect()
        finally:
            os._exit(refusals != len(calls))

    def close_files(self):
        """As a killed process does, a moment before it ends."""
        lease.disinherit(self._host)
        lease.disinherit(self._frames)
        channel_of(self._worker).close()

    def start_scribbling(self):
        """Over every byte that it has mapped, again and again."""
        rng = np.random.default_rng(0)

        def scribble():
            while self._scribbling.is_set():
                for memory in self._host.bytes, self._frames.bytes:
                    memory[:] = rng.integers(256, size=len(memory), dtype=np.uint8)

        self._scribbling.set()
        self._scribbler = threading.Thread(target=scribble, daemon=True)
        self._scribbler.start()

    def stop_scribbling(self):
        self._scribbling.clear()
        self._scribbler.join()

    def can_shrink_the_memory(self):
        try:
            os.ftruncate(self._host.fd, 0)
        except PermissionError:
            return False
        return True

    def leave(self):
        self._worker.close()


def serve_toy(address, cache):
    """Runs the toy model until it is killed, through lost epochs, caches and servers."""
    while True:
        errors = contextlib.suppress(Aborted, NotFound, ResourceExhausted, Unavailable)
        with errors, Client(address) as client, client.worker(cache) as worker:
            toy_engine.serve(worker)
        time.sleep(0.02)


class SchedulerRole:
    def __init__(self, address, cache, local):
        self._client = Client(address)
        self._scheduler = self._client.scheduler(cache, local=local)

    def submit(self, fields):
        self._scheduler.submit(Step(**fields))
