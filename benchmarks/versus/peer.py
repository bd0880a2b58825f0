"""vLLM's side: its message queue into another process, and `execute_model` there."""

import contextlib
import multiprocessing
import time

from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

from benchmarks.timing import now


class _MetadataIsReady(Exception):
    pass


def _serve(runner, pipe):
    queue = MessageQueue.create_from_handle(pipe.recv(), 0)
    queue.wait_until_ready()
    prepare, ready = runner.model_state.prepare_attn, 0.0

    def prepare_and_stop(*arguments, **options):
        nonlocal ready
        prepare(*arguments, **options)
        ready = now()
        raise _MetadataIsReady

    runner.model_state.prepare_attn = prepare_and_stop
    while True:
        _, _, (output,), _, _ = queue.dequeue(indefinite=True)
        received = now()
        with contextlib.suppress(_MetadataIsReady):
            runner.execute_model(output)
        pipe.send((received, ready))


class Peer:
    """Forks, so make it before any use of gRPC."""

    def __init__(self, engine):
        self._pipe, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        worker = context.Process(target=_serve, args=(engine.runner, theirs), daemon=True)
        worker.start()
        self.worker_pid = worker.pid
        theirs.close()
        self._queue = MessageQueue(1, 1)
        self._pipe.send(self._queue.export_handle())
        self._queue.wait_until_ready()

    def measure(self, outputs):
        """Seconds per step from the scheduler's call, and within the worker."""
        with_hop, without_hop = [], []
        for output, is_timed in outputs:
            began = now()
            self._queue.enqueue((0, "execute_model", (output,), {}, 0))
            received, ready = self._pipe.recv()
            if is_timed:
                with_hop.append(ready - began)
                without_hop.append(ready - received)
        time.sleep(1.2)  # Its reader spins for a second, on a core that we would need.
        return with_hop, without_hop
