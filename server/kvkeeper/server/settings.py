"""What an operator can set. Light to import, so that the command line can show its defaults."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from kvkeeper.ipc.addresses import DEFAULT_ADDRESS, default_socket_folder


@dataclass(frozen=True)
class Settings:
    """`kvkeeper serve --help` describes each. An empty address opens no port."""

    listen: str = DEFAULT_ADDRESS
    metrics_listen: str = "127.0.0.1:7412"
    health_listen: str = ""
    discovery: bool = True
    socket_dir: Path = field(default_factory=default_socket_folder)
    socket_group: str | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    token_file: Path | None = None
    device: str = "auto"
    kernels: Literal["auto", "triton"] = "auto"
    max_memory: int | str | None = None
    worker_timeout: float = 120.0
