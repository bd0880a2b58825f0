"""From a model and a memory budget to a cache config. It imports no torch or transformers."""

from kvkeeper.client.planner.budget import plan
from kvkeeper.client.planner.existing import existing_config
from kvkeeper.client.planner.figures import Plan
from kvkeeper.client.planner.options import Options

__all__ = ["Options", "Plan", "existing_config", "plan"]
