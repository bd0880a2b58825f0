"""Everything that a cache keeps: its memory, rows, frames and index, built from one config."""

from kvkeeper.kernels.backends import frame_layout
from kvkeeper.server.devices import Device
from kvkeeper.server.session.block_tables import BlockTables
from kvkeeper.server.session.block_usage import Surveyor
from kvkeeper.server.session.frames import FrameBuilder
from kvkeeper.server.session.memory import CacheMemory
from kvkeeper.server.session.scanner import Scanner
from kvkeeper.server.store.index import PrefixIndex
from kvkeeper.v1.config_pb2 import CacheConfig


class Store:
    """All kernels are compiled by the time that it exists."""

    def __init__(self, config: CacheConfig, device: Device, use_triton: bool) -> None:
        layout = frame_layout(config)
        self.scanner = Scanner()
        self.block_tables = block_tables = BlockTables(config, self.scanner)
        self.index = PrefixIndex(block_tables.tables, self.scanner)
        self.surveyor = Surveyor(block_tables.tables, self.index.newest)
        self.memory = memory = CacheMemory(config, layout, device, use_triton)
        try:
            self.launcher = memory.new_launcher(block_tables.tables, block_tables.fill_ops)
            self.frames = FrameBuilder(
                config, layout, block_tables, memory.host_frames, self.launcher
            )
        except BaseException:
            memory.close()
            raise

    def close(self) -> None:
        """Lets go of every view of the memory, though threads may still hold the store."""
        self.launcher.close()
        del self.launcher, self.frames
        self.memory.close()
