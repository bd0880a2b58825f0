"""vLLM on kvkeeper: see docs/vllm.md. Importing this imports neither vLLM nor torch."""

from kvkeeper.integrations.vllm.config import cache_config_from
from kvkeeper.integrations.vllm.steps import step_from

__all__ = ["cache_config_from", "step_from"]
