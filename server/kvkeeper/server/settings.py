"""What an operator can set. Light to import, so that the command line can show its defaults."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from kvkeeper.ipc.addresses import DEFAULT_ADDRESS, default_socket_folder


@dataclass(frozen=True)
class Settings:
    listen: str = DEFAULT_ADDRESS
    """HOST:PORT for gRPC, beside the socket folder. Port 0 picks a free one; empty means none."""
    socket_dir: Path = field(default_factory=default_socket_folder)
    device: str = "auto"
    kernels: Literal["auto", "triton"] = "auto"
    """On the CPU, "triton" runs the GPU's kernels in its interpreter, to test them."""
    max_memory: int | None = None
    """For all caches together."""
    worker_timeout: float = 120.0
    """Seconds that a worker may take for one step."""
