"""A block allocator with prefix caching and LRU eviction, for engines that have none."""

from kvkeeper.client.allocator.allocation import Allocation
from kvkeeper.client.allocator.allocator import Allocator
from kvkeeper.client.allocator.prefix import Prefix

__all__ = ["Allocation", "Allocator", "Prefix"]
