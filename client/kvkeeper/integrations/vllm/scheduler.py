"""vLLM's schedulers, with a prefix cache that starts from kvkeeper's index and adds to it."""

from typing import Any

from vllm.logger import init_logger
from vllm.v1.core.kv_cache_utils import get_block_hash, get_group_id, make_block_hash_with_group_id
from vllm.v1.core.sched import async_scheduler, scheduler

from kvkeeper.client import Client, Index, IndexEntry
from kvkeeper.client.index.snapshot import shared_entries
from kvkeeper.integrations.vllm import private
from kvkeeper.integrations.vllm.bounds import Admissions
from kvkeeper.integrations.vllm.metadata import SchedulerMetadata
from kvkeeper.integrations.vllm.settings import Settings

logger = init_logger("vllm.kvkeeper")


class Scheduler(scheduler.Scheduler):  # type: ignore[misc]
    max_num_active_reqs: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._kvkeeper = Settings.of(self.vllm_config)
        self._pool = self.kv_cache_manager.block_pool
        self._hashed: list[tuple[bytes, int, int]] = []
        self._was_reset = False
        self._most_active = self.max_num_active_reqs
        block_sizes = [group.block_size for group in self.kv_cache_config.kv_cache_groups]
        self._admissions = Admissions(block_sizes, self.max_model_len, self._most_active)
        if self.cache_config.enable_prefix_caching:
            self._restore(self._shared_index())
            private.record_hashes(self._pool, self._hashed)

    def _shared_index(self) -> Index:
        indexes = []
        for address in self._kvkeeper.servers:
            with Client(address) as client:
                indexes.append(client.index(self._kvkeeper.cache))
        return Index(shared_entries(indexes))

    def _restore(self, entries: Index) -> None:
        pool, blocks = self._pool, {}
        # This is also the order of eviction: a prefix's end is of no use without its start.
        for entry in sorted(entries, key=lambda entry: -entry.num_tokens):
            block = blocks[entry.block] = pool.blocks[entry.block]
            key = make_block_hash_with_group_id(entry.hash, entry.group)
            private.insert_hash(pool, key, block, entry.num_tokens)
        pool.touch(list(blocks.values()))
        pool.free_blocks(blocks.values())
        logger.info("kvkeeper restored %d blocks of the prefix cache", len(blocks))

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        active = len(self.running) + self.num_waiting_for_streaming_input
        room = self._admissions.room(self.running)
        self.max_num_active_reqs = min(self._most_active, active + room)
        output = super().schedule(*args, **kwargs)
        # A block may have been hashed, freed and given away since the last output.
        still_has = self._pool.cached_block_hash_to_block.contain
        publish = [
            IndexEntry(get_group_id(key), block, num_tokens, get_block_hash(key))
            for key, block, num_tokens in self._hashed
            if still_has(key, block)
        ]
        output.kvkeeper = SchedulerMetadata(publish, self._was_reset)
        self._hashed.clear()
        self._was_reset = False
        return output

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        is_reset: bool = super().reset_prefix_cache(*args, **kwargs)
        if is_reset:
            for address in self._kvkeeper.servers:
                with Client(address) as client:
                    client.drop_index(self._kvkeeper.cache)
            self._was_reset = True  # Outputs in flight can still publish, so ranks drop it again.
        return is_reset


class AsyncScheduler(Scheduler, async_scheduler.AsyncScheduler):  # type: ignore[misc]
    pass
