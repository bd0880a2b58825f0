"""Shorthands for planning the models in tests/models."""

import json
from pathlib import Path

from kvkeeper.client.planner import plan

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
FP8_SCHEME = {"type": "float", "num_bits": 8, "dynamic": False}
MODELS = Path(__file__).parents[1] / "models"


def model(name, **changes):
    return json.loads((MODELS / f"{name}.json").read_text()) | changes


def small(name, **options):
    return plan(model(name), num_blocks=100, **options)


def layers(planned):
    return [list(group.layers) for group in planned.config.groups]
