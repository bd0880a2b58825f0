"""A small continuous batcher over the block allocator."""

from kvkeeper.client.batcher.batcher import Batch, Batcher, Counts, Drafter
from kvkeeper.client.batcher.loop import drive
from kvkeeper.client.batcher.request import LAST_SAMPLE, Output, Request, Work

__all__ = [
    "LAST_SAMPLE",
    "Batch",
    "Batcher",
    "Counts",
    "Drafter",
    "Output",
    "Request",
    "Work",
    "drive",
]
