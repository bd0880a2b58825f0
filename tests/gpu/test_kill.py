"""A worker or the server dies while its kernel writes to the cache."""

import threading
import time
import uuid

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

from benchmarks.gpu.report import sized
from kvkeeper.client import Client, EpochEnded, Step
from kvkeeper.demo.server_process import ServerProcess
from kvkeeper.v1.errors import Unavailable
from tests.gpu.support import ON_GPU
from tests.support.harness import attention, config, eventually, new_request
from tests.support.subprocesses import Subprocess, WorkerRole

pytestmark = ON_GPU


@triton.jit
def _count(counter):
    done = 0
    while done < 2**31 - 1:
        tl.atomic_add(counter, 1)
        done += 1


def counter_of(worker):
    return worker.arena[-16:].view(torch.int32)


class Counting(WorkerRole):
    def count(self):
        """For minutes. The thread is for the interpreter, whose launches do not return."""
        kernel = sized(_count, InterpretedFunction(_count.fn))[(1,)]
        threading.Thread(target=kernel, args=[counter_of(self._worker)], daemon=True).start()


@pytest.mark.parametrize("attempt", range(sized(3, 1)))
def test_a_killed_workers_kernel_writes_nothing_once_its_successor_starts(client, attempt):
    name, step = uuid.uuid4().hex, new_request("a", 4, [1])
    client.create_cache(name, config(attention()))
    with (
        client.scheduler(name) as scheduler,
        Subprocess(Counting, client.address, name) as doomed,
        client.worker(name) as successor,
    ):
        counter, pending = counter_of(successor), scheduler.submit(step)
        counter.new_zeros(4).zero_()  # Loads the kernel that must not be late below.
        doomed.take()
        doomed.count()
        eventually(lambda: counter[0].item(), 60)
        seen = counter[0].item()
        eventually(lambda: counter[0].item() > seen)

        doomed.process.kill()  # Without waiting for its end, which is the server's to do.
        with pytest.raises(EpochEnded):
            pending.result(60)
        pending = scheduler.submit(step)
        frame = successor.next_frame(timeout=60)
        counter.zero_()
        frame.done()
        pending.result(60)
        doomed.process.join()
        time.sleep(0.2)
        assert counter[0].item() == 0
    client.delete_cache(name)


def test_a_worker_keeps_its_memory_when_the_server_is_killed_at_work():
    blocks = sized(8192, 8)
    large = config(attention(num_kv_heads=64, head_size=128), num_blocks=blocks)
    with ServerProcess() as server, Client(server.address) as client:
        client.create_cache("large", large)
        with client.scheduler("large") as scheduler, client.worker("large") as worker:
            keys = worker.kv["attn"]
            keys[:, 1] = 7
            assert keys[:, 1].unique().tolist() == [7]
            # Without tokens, a step's moves are the server's to launch.
            zeroing = [scheduler.submit(Step(zero=range(2, blocks))) for _ in range(16)]
            zeroing[0].result(60)
            server.process.kill()
            with pytest.raises(Unavailable):
                worker.next_frame(60)
            server.process.wait()
            keys[:, 2:] = 7
            time.sleep(0.2)
            assert [value.item() for value in keys[:, 1:].aminmax()] == [7, 7]
