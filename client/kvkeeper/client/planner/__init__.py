"""From a model and a memory budget to a cache config. Needs neither torch nor transformers."""

from kvkeeper.client.planner.budget import plan
from kvkeeper.client.planner.figures import Plan
from kvkeeper.client.planner.options import Options

__all__ = ["Options", "Plan", "plan"]
