"""Everything that a cache keeps: its memory, rows, frames and index, built from one config."""

from kvkeeper.kernels.backends import frame_layout
from kvkeeper.server.devices import Device
from kvkeeper.server.frames import FrameBuilder
from kvkeeper.server.index import PrefixIndex
from kvkeeper.server.ledger import Ledger
from kvkeeper.server.memory import CacheMemory
from kvkeeper.server.occupancy import Surveyor
from kvkeeper.server.scanner import Scanner
from kvkeeper.v1.config_pb2 import CacheConfig


class Store:
    """All kernels are compiled by the time that it exists."""

    def __init__(self, config: CacheConfig, device: Device, use_triton: bool) -> None:
        layout = frame_layout(config)
        self.scanner = Scanner()
        self.ledger = ledger = Ledger(config, self.scanner)
        self.index = PrefixIndex(ledger.tables, self.scanner)
        self.surveyor = Surveyor(ledger.tables, self.index.newest)
        self.memory = memory = CacheMemory(config, layout, device, use_triton)
        try:
            self.launcher = memory.new_launcher(ledger.tables, ledger.spans)
            self.frames = FrameBuilder(config, layout, ledger, memory.host_frames, self.launcher)
        except BaseException:
            memory.close()
            raise

    def close(self) -> None:
        """Lets go of every view of the memory, though threads may still hold the store."""
        self.launcher.close()
        del self.launcher, self.frames
        self.memory.close()
