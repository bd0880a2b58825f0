"""Replays layouts.json: the tensors that a cache gives, against those that vLLM made."""

import json
from pathlib import Path

from kvkeeper.config.dtypes import item_size
from kvkeeper.config.resolve import resolve
from tests.replay.header import config_from_header


def replay_layouts(path):
    """For each case, our views in the shape of `layers`, and the recorded ones if there are any."""
    for case in json.loads(Path(path).read_bytes())["cases"]:
        yield _layers(resolve(config_from_header(case))), case.get("layers")


def _layers(config):
    buffer_bytes = config.arena_bytes // max(len(group.layers) for group in config.groups)
    layers = {}
    for group in config.groups:
        each = len(group.views) // len(group.layers)
        for index, name in enumerate(group.layers):
            layers[name] = [
                {
                    "dtype": view.dtype,
                    "shape": list(view.shape),
                    "strides": list(view.strides),
                    "storage_offset": (view.offset - index * buffer_bytes) // item_size(view.dtype),
                }
                for view in group.views[index * each : (index + 1) * each]
            ]
    return layers
