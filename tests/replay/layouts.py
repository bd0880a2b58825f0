"""Replays layouts.json: the tensors that a worker gets, against those that vLLM made."""

import json
from pathlib import Path

from kvkeeper.client import Client
from kvkeeper.demo.server_process import ServerProcess
from tests.replay.header import config_from_header
from tests.support.harness import Rig


def replay_layouts(path, client=None):
    """For each case, our tensors in the shape of `layers`, and the recorded ones if there are any.

    Without a client, this starts a server of its own.
    """
    if client is None:
        with ServerProcess() as server, Client(server.address) as own:
            yield from replay_layouts(path, own)
        return
    for case in json.loads(Path(path).read_bytes())["cases"]:
        with Rig(client, config_from_header(case)) as rig:
            layers = _layers(rig.worker)
        yield layers, case.get("layers")


def _layers(worker):
    groups = worker.config.groups
    buffer_bytes = worker.config.arena_bytes // max(len(group.layers) for group in groups)
    layers = {}
    for group in groups:
        for index, name in enumerate(group.layers):
            tensors = [worker.kv[name]] if group.HasField("attention") else worker.states[name]
            buffer = worker.arena.data_ptr() + index * buffer_bytes
            layers[name] = [_describe(tensor, buffer) for tensor in tensors]
    return layers


def _describe(tensor, buffer):
    return {
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "shape": list(tensor.shape),
        "strides": list(tensor.stride()),
        "storage_offset": (tensor.data_ptr() - buffer) // tensor.element_size(),
    }
