"""Runs an unmodified transformers causal LM on frames: see docs/transformers.md."""

from kvkeeper.integrations.transformers.model import FrameModel, cache_config

__all__ = ["FrameModel", "cache_config"]
