"""Puts a session together: all that one engine's settings need, around a block store."""

import contextlib

from kvkeeper.kernels.tables import DROPPED
from kvkeeper.server.observability.stats import Stats
from kvkeeper.server.session.block_tables import BlockTables
from kvkeeper.server.session.block_usage import BlockUsage
from kvkeeper.server.session.dispatch import Dispatcher
from kvkeeper.server.session.epochs import Epochs
from kvkeeper.server.session.frame_buffers import FrameBuffers
from kvkeeper.server.session.frames import FrameBuilder
from kvkeeper.server.session.pipeline import Parts
from kvkeeper.server.session.responder import Responder
from kvkeeper.server.session.scheduler_calls import SchedulerCalls
from kvkeeper.server.session.scheduler_link import SchedulerLink
from kvkeeper.server.session.worker_calls import WorkerCalls
from kvkeeper.server.session.workers import WorkerSet
from kvkeeper.server.store.block_store import BlockStore
from kvkeeper.v1.cache_pb2 import CacheStatus, Header, LiveRequest
from kvkeeper.v1.config_pb2 import CacheConfig
from kvkeeper.v1.errors import KvkeeperError


class Session:
    """Any thread may call any method."""

    def __init__(
        self, name: str, config: CacheConfig, store: BlockStore, stats: Stats, use_triton: bool
    ) -> None:
        """Allocates, and compiles every kernel. It leaves the store alone until `start`."""
        self.config, self._store = config, store
        tables = BlockTables(config, store)
        self._usage = BlockUsage(tables.tables)
        with contextlib.ExitStack() as undo:
            buffers = FrameBuffers(config, store, use_triton)
            undo.callback(buffers.close)
            launcher = buffers.new_launcher(tables)
            undo.callback(launcher.close)
            frames = FrameBuilder(config, buffers, tables, launcher)
            undo.callback(frames.close)
            self._memory = undo.pop_all()
        workers, dispatcher = WorkerSet(store.leases, buffers), Dispatcher(launcher, stats)
        self.parts = Parts(store, tables, frames, dispatcher, workers, Responder(stats), stats)
        self._link = SchedulerLink()
        self._epochs = Epochs(name, self.parts, self._link)
        self.scheduler_calls = SchedulerCalls(name, self.parts, self._link, self._epochs)
        self.worker_calls = WorkerCalls(name, self.parts, self._epochs)

    def start(self, predecessor: "Session | None" = None) -> None:
        """Epochs and step numbers go on from those of the store's last session, which has ended."""
        with self._store.lock:
            self._epochs.start_after((predecessor or self)._epochs.pipeline)
            self._store.leases.notify(self._on_fenced)

    def _on_fenced(self) -> None:
        self.parts.frames.forget_all()  # That worker may have written to them until now.
        self._epochs.advance()

    def end(self, error: KvkeeperError) -> None:
        """Fails the unanswered steps, and tells the scheduler and the workers why."""
        with self._store.lock:
            self._store.leases.notify(None)
            self._epochs.end_last(error)

    def release_memory(self) -> None:
        """Call it last. Other threads may still hold the session, but not its frames."""
        self._memory.close()

    @property
    def has_ended(self) -> bool:
        return self._epochs.final_error is not None

    @property
    def header(self) -> Header:
        return self.parts.responder.header

    def drop_index(self) -> None:
        with self._store.lock:
            self._epochs.check_open()
            self._epochs.drop_index(DROPPED)
            self._epochs.advance()

    def live_requests(self) -> list[LiveRequest]:
        with self._store.lock:
            self._epochs.check_open()
            return self.parts.block_tables.live_requests()

    def status(self) -> CacheStatus:
        """It reads without the lock, so that watching a cache never stalls a step."""
        pipeline, usage = self._epochs.pipeline, self._usage.count()
        return CacheStatus(
            header=self.header,
            live_requests=len(self.parts.block_tables.requests.ids),
            blocks_in_use=usage.in_use,
            blocks_indexed=usage.indexed,
            occupancy=usage.picture,
            queued_steps=len(pipeline),
            next_step=pipeline.next_number,
            workers=len(self.parts.workers.members),
            has_scheduler=self._link.peer is not None,
            waiting_for=pipeline.waiting_for,
        )
