"""A cache in this process, with no socket between it and its scheduler or its worker."""

from types import SimpleNamespace

from kvkeeper.client.scheduler.encoder import StepEncoder
from kvkeeper.server.cache import Cache
from kvkeeper.server.devices import open_device
from kvkeeper.v1.errors import NotFound
from kvkeeper.v1.step_pb2 import Join


def _nothing(*_):
    pass


class InlineCache:
    """`on_frame` is called with each signal to the worker."""

    def __init__(self, config, device="cpu", use_triton=False, on_frame=_nothing):
        self.cache = Cache("inline", config, open_device(device), use_triton)
        session, self._encoder, self._number = self.cache.session, StepEncoder(config, {}), 0
        self._scheduler_calls, self._worker_calls = session.scheduler_calls, session.worker_calls
        self._scheduler = _Peer(_nothing)
        self._scheduler_calls.join(
            Join(session=self._scheduler_calls.open().session), self._scheduler
        )
        self._worker_calls.watches_processes = False
        self._worker = self._worker_calls.attach(_Peer(on_frame), has_deadline=False)
        self._worker_calls.bind_model(self._worker, b"", 0)

    def launch_in_the_worker(self):
        self._worker_calls.send_kernels(self._worker, one_at_a_time=False)

    def encode(self, step):
        self._number += 1
        return self._encoder.encode(step, self._number, 1)[0]

    def submit(self, request):
        self._scheduler_calls.submit(request, self._scheduler)

    def complete(self):
        self._worker_calls.complete(self._worker, self._number, b"", b"")

    def run(self, step):
        self.submit(self.encode(step))
        assert not self.cache.stats.refusals, f"step {self._number} was refused"
        if step.tokens:
            self.complete()

    def close(self):
        self.cache.close(NotFound("the benchmark is over"))


class _Peer:
    def __init__(self, send):
        self.send, self.send_last, self.close = send, _nothing, _nothing
        self.channel = SimpleNamespace(send_with_fds=_nothing)
