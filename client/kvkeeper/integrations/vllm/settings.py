"""What the user gives in vLLM's --additional-config."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kvkeeper.v1.errors import InvalidArgument

if TYPE_CHECKING:
    from vllm.config import VllmConfig

KEY = "kvkeeper"
WORKER_KEY = "kvkeeper_base_worker"
"""Carries the class that vLLM chose for its workers to their processes."""


@dataclass(frozen=True)
class Settings:
    cache: str = "vllm"
    servers: list[str] = field(default_factory=lambda: [""])
    """One address per tensor-parallel rank. An empty one means the client's default."""

    @staticmethod
    def of(config: VllmConfig) -> Settings:
        given = config.additional_config[KEY]
        if not isinstance(given, dict) or given.keys() - {"cache", "servers"}:
            raise InvalidArgument(f'{KEY} takes an object with "cache" and "servers", not {given}')
        settings, ranks = Settings(**given), config.parallel_config.tensor_parallel_size
        if not isinstance(settings.cache, str):
            raise InvalidArgument(f"{KEY}.cache must be a string")
        servers = settings.servers
        if not (isinstance(servers, list) and len(servers) == len(set(map(str, servers))) == ranks):
            raise InvalidArgument(
                f"{KEY}.servers must list one address for each of the {ranks} tensor-parallel "
                f"ranks, all different, not {servers!r}"
            )
        return settings
