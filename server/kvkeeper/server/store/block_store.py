"""A cache's content: the arena, what each of its blocks holds, and the prefix index."""

import secrets
import threading

import numpy as np

from kvkeeper.kernels.compiler.jit import entry, jit
from kvkeeper.kernels.tables import CURRENT, FOREIGN, Int32s, Records, new_groups, new_pool
from kvkeeper.server.devices import Device
from kvkeeper.server.memory import SharedMemory
from kvkeeper.server.store.index import PrefixIndex
from kvkeeper.server.store.leases import Leases
from kvkeeper.v1.config_pb2 import CacheConfig


@jit
def _outdate(pool: Records, origin: int) -> None:
    for block in pool:
        if block.written_at:
            block.origin = max(block.origin, origin)


@jit
def _forget_writes(pool: Records, first_serial: int, blocks: Int32s) -> int:
    """Lists the blocks that were written from this serial on, and returns their count."""
    count = 0
    for number, block in enumerate(pool):
        if block.written_at >= first_serial:
            block.content, block.state_tokens = FOREIGN, 0
            blocks[count] = number
            count += 1
    return count


class BlockStore:
    """It uses none of the config's session settings, so it outlives every engine and session.

    The caller holds `lock`, which also guards the session. A session's validation records its
    steps' writes in `pool`. Everything else changes only through the methods here.
    """

    def __init__(self, config: CacheConfig, device: Device) -> None:
        self.device, self.lock = device, threading.RLock()
        self.incarnation = secrets.randbits(64) or 1
        self.generation = 1
        """Grows whenever the index is dropped."""
        self.serial = 0
        """The serial number of the last step that was validated. Refused steps use one up too."""
        self.model = b""
        """The digest of the model that has written the blocks."""
        self.is_written = False
        """Whether that model has finished a step that writes."""
        self.pool = new_pool(config)
        """What each block holds, or will hold once the validated steps are done."""
        self.index = PrefixIndex(self.pool, new_groups(config))
        self._outdate = entry(_outdate, self.pool, CURRENT)
        self._forget_writes = entry(_forget_writes, self.pool, 0, np.zeros(0, np.int32))
        self.arena = SharedMemory(device, 0, config.arena_bytes)
        self.leases = Leases(self.arena.host, self.lock)

    def next_serial(self) -> int:
        self.serial += 1
        return self.serial

    def note_write(self) -> None:
        self.is_written = True

    def change_model(self, digest: bytes) -> bool:
        """Returns whether the blocks hold anything of the model before."""
        was_written = self.is_written or bool(self.pool["newest_entry"].any())
        self.model, self.is_written = digest, False
        return was_written

    def drop_index(self, origin: int) -> None:
        """Starts a generation, and marks every written block with the reason, `origin`."""
        self.index.clear()
        self._outdate(self.pool, origin)
        self.generation += 1

    def forget_writes(self, first_serial: int) -> None:
        """The steps from this serial on have failed, so their blocks may hold anything."""
        blocks = np.empty(len(self.pool), np.int32)
        count = self._forget_writes(self.pool, first_serial, blocks)
        self.index.remove(blocks[:count])  # A step may have failed before it had removed them.

    def close(self) -> None:
        self.arena.close()
