"""Clients for schedulers and workers. Only a worker imports torch."""

from kvkeeper.client.client import Client
from kvkeeper.client.index import Index
from kvkeeper.client.scheduler.blocking import Pending, Scheduler
from kvkeeper.client.scheduler.ranks import Ranks
from kvkeeper.client.step import (
    Embedding,
    EpochEnded,
    IndexEntry,
    LiveRequest,
    Step,
    StepResult,
)
from kvkeeper.v1.config_pb2 import Attention, CacheConfig, Group, Recurrent, State
from kvkeeper.v1.errors import KvkeeperError

__all__ = [
    "Attention",
    "CacheConfig",
    "Client",
    "Embedding",
    "EpochEnded",
    "Group",
    "Index",
    "IndexEntry",
    "KvkeeperError",
    "LiveRequest",
    "Pending",
    "Ranks",
    "Recurrent",
    "Scheduler",
    "State",
    "Step",
    "StepResult",
]
