"""The worker client: a cache's tensors, and a frame for each step."""

import contextlib
import os
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn, Self

import torch

from kvkeeper.client.transport.endpoint import Endpoint
from kvkeeper.client.worker.channel import WorkerChannel
from kvkeeper.client.worker.frame import Frame, FrameMemory
from kvkeeper.client.worker.mapping import Mapping
from kvkeeper.ipc.frame_layout import FrameLayout
from kvkeeper.ipc.signals import check_digest, check_dummy_shape
from kvkeeper.kernels.backends import frame_layout
from kvkeeper.kernels.triton.executor import new_executor
from kvkeeper.v1.cache_pb2 import AttachWorkerRequest
from kvkeeper.v1.config_pb2 import CacheConfig
from kvkeeper.v1.errors import FailedPrecondition, InvalidArgument, NotFound
from kvkeeper.v1.local_pb2 import Kernels

LAUNCHERS, DEFAULT_LAUNCHER = ("server", "worker"), "server"
_MOST_POLL_SECONDS = 3600


class Worker:
    """A model's view of one cache. Get it from `Client.worker`.

    Use it from one thread, though a second may call the frames' `done`.

    While another worker is attached, this one stands by: it gets frames when that one has gone,
    and until then must not write to the cache's memory.
    """

    _mapping: Mapping | None = None

    def __init__(
        self,
        endpoint: Endpoint,
        cache: str,
        fingerprint: str,
        cuda_graphs: bool,
        poll: float,
        launcher: str | None,
        deadline: bool,
    ) -> None:
        launcher = launcher or os.environ.get("KVKEEPER_LAUNCHER") or DEFAULT_LAUNCHER
        if launcher not in LAUNCHERS:
            raise InvalidArgument(f"launcher must be 'server' or 'worker', not {launcher!r}")
        if not 0 <= poll <= _MOST_POLL_SECONDS:
            raise InvalidArgument(f"poll must be 0 to {_MOST_POLL_SECONDS} seconds, not {poll}")
        request = AttachWorkerRequest(cache=cache, model_fingerprint=fingerprint)
        with endpoint.errors():
            attached = endpoint.caches.AttachWorker(request)
        self.config: CacheConfig = attached.config
        layout = frame_layout(self.config)
        self._channel = WorkerChannel(endpoint.connect_local(attached.socket), poll)
        weakref.finalize(self, self._channel.abandon).atexit = False
        try:
            welcome, fds = self._channel.redeem(attached.ticket, deadline)
            self._mapping = Mapping(self.config, layout, welcome, fds)
            self._expose(self._mapping, layout, cuda_graphs)
            if launcher == "worker":
                self._take_over_launches(self._mapping)
        except BaseException:
            self.close()
            raise

    def _expose(self, mapping: Mapping, layout: FrameLayout, cuda_graphs: bool) -> None:
        self.arena = mapping.arena
        """All of the cache's keys, values and states, as bytes."""
        self.device = device = mapping.arena.device
        self.kv = mapping.kv
        """Each attention layer's tensor."""
        self.states = mapping.states
        """Each recurrent layer's tensors."""
        if mapping.arena.is_cuda:
            self._channel.synchronize = lambda: torch.cuda.current_stream(device).synchronize()
        # CUDA graphs need fixed addresses, so with them every frame is copied to this one buffer.
        self._fixed = torch.zeros_like(mapping.frames[0]) if cuda_graphs else None
        shared: dict[str, Any] = {}
        self._sources = mapping.frames
        self._frames = [
            Frame(
                self.config,
                FrameMemory(layout, frame if self._fixed is None else self._fixed, host),
                shared,
                self._channel.report,
            )
            for frame, host in zip(mapping.frames, mapping.host_frames, strict=True)
        ]

    def _take_over_launches(self, mapping: Mapping) -> None:
        """Makes this worker run the frame and move kernels in its own stream, if it can."""
        if not (kernels := self._channel.ask_for_kernels(one_at_a_time=self._fixed is not None)):
            return
        hosts, device = [frame.numpy() for frame in mapping.host_frames], self.device
        executor = new_executor(Kernels.FromString(kernels), mapping.arena, mapping.frames, hosts)

        def launch(launches: bytes, buffer_index: int) -> None:
            stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
            executor.run(launches, buffer_index, stream)

        self._channel.launch = launch

    def bind_model(self, digest: str) -> None:
        """Says which weights and settings this worker computes with. Call it between frames.

        If another model has written the cache's blocks, they are discarded when this worker becomes
        the active one. A worker that asks for a frame without this call has the empty digest.
        """
        if not isinstance(digest, str):
            raise InvalidArgument(f"a model's digest must be a str, not {type(digest).__name__}")
        check_digest(encoded := digest.encode())
        self._channel.bind(encoded)

    def __iter__(self) -> Iterator[Frame]:
        """Yields frames until the cache is deleted. Call `done` on each."""
        with contextlib.suppress(NotFound):
            while True:
                yield self.next_frame()
                if self._channel.undone:
                    self._demand_done()

    def _demand_done(self) -> NoReturn:
        self._channel.guard.check()
        raise FailedPrecondition(f"call done() on frame {self._channel.undone[0]} first")

    def next_frame(self, timeout: float | None = None) -> Frame:
        """Waits for the next step's frame.

        Without `cuda_graphs`, the frame before need not be done yet. Report frames in order.
        """
        if self._fixed is not None and self._channel.undone:
            self._demand_done()
        buffer_index, number, attachment = self._channel.next_frame(timeout)
        return self._take(buffer_index, number, attachment)

    def _take(self, buffer_index: int, number: int, attachment: bytes) -> Frame:
        frame = self._frames[buffer_index]
        frame._begin(number, attachment)
        if self._fixed is not None:
            self._fixed.copy_(self._sources[buffer_index])
        return frame

    def dummy_frame(self, num_requests: int, num_tokens: int, seq_len: int = 0) -> Frame:
        """A frame for warm-up and graph capture, valid until the next one. It needs no `done`.

        Its slots are -1, and its tables and state indices point at the null block.
        """
        self._channel.guard.check()
        check_dummy_shape(self.config, num_requests, num_tokens, seq_len)
        if self._fixed is not None and self._channel.undone:
            self._demand_done()
        if self.arena.is_cuda:  # Kernels may still be reading the last one.
            torch.cuda.synchronize(self.device)
        return self._take(self._channel.dummy_frame(num_requests, num_tokens, seq_len), 0, b"")

    def close(self) -> None:
        """Lets the next worker start, so write to none of the tensors afterwards.

        Dropping a worker closes it too, but the next one then waits for its last tensor to go.
        """
        if self._channel.guard.is_inherited:
            return
        mapping, self._mapping = self._mapping, None
        try:
            if mapping:
                mapping.surrender()
        finally:
            self._channel.close()
            self.arena, self.kv, self.states = torch.empty(0, dtype=torch.uint8), {}, {}
            self._frames, self._sources, self._fixed = [], [], None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
