"""Small configs, and a scheduler with a worker on one cache of a real server."""

import contextlib
import time
import uuid

import pytest

from kvkeeper.client import Attention, CacheConfig, Group, Recurrent, State, Step
from kvkeeper.v1.config_pb2 import STATE_KIND_CONV, STATE_KIND_TEMPORAL

both_ways = pytest.mark.parametrize("local", [True, False], ids=["local", "grpc"])


def attention(layers=("attn",), block_size=16, backend="", **spec):
    spec = {"num_kv_heads": 1, "head_size": 4, "dtype": "float32"} | spec
    return Group(layers=layers, block_size=block_size, backend=backend, attention=Attention(**spec))


def recurrent(layers=("mixer",), block_size=4, backend="", drafts=0, **spec):
    states = [
        State(shape=[3 + drafts, 4], dtype="float32", kind=STATE_KIND_CONV),
        State(shape=[8], dtype="float32", kind=STATE_KIND_TEMPORAL),
    ]
    spec = Recurrent(states=states, **spec)
    return Group(layers=layers, block_size=block_size, backend=backend, recurrent=spec)


def config(*groups, **fields):
    limits = {"num_blocks": 64, "max_requests": 8, "max_batch_tokens": 256, "max_model_len": 256}
    return CacheConfig(groups=groups, **(limits | fields))


def new_request(id_, tokens, *blocks, computed=0, **fields):
    """A step that admits one request with one list of blocks per group, and runs it."""
    return Step({id_: tokens}, admit={id_: computed}, blocks={id_: blocks}, **fields)


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def status(rig):
    return rig.client.get_cache(rig.name).status


class Rig:
    """Both clients of a new cache, in this thread."""

    def __init__(self, client, cache_config, local=True, **worker_options):
        self.client, self.name = client, uuid.uuid4().hex
        client.create_cache(self.name, cache_config)
        self.scheduler = client.scheduler(self.name, local=local)
        self.worker = client.worker(self.name, **worker_options)

    @contextlib.contextmanager
    def step(self, step, accepted=None):
        """Yields the step's frame, then finishes it and keeps `result`."""
        pending = self.scheduler.submit(step)
        deadline = time.monotonic() + 60
        while True:
            with contextlib.suppress(TimeoutError):
                frame = self.worker.next_frame(timeout=0.02)
                break
            if pending.done() or time.monotonic() > deadline:
                pending.result(0)
                raise AssertionError("the step has no frame")
        yield frame
        frame.done(accepted)
        self.result = pending.result()

    def run(self, step, accepted=None):
        if not step.tokens:
            return self.scheduler.run(step)
        with self.step(step, accepted):
            pass
        return self.result

    def close(self):
        self.scheduler.close()
        self.worker.close()
        self.client.delete_cache(self.name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
