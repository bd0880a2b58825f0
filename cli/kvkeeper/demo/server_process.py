"""A private `kvkeeper serve` in a child process, for the demo, tests and benchmarks."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Self

from kvkeeper.ipc.users import kernel_names_tcp_owners
from kvkeeper.v1.errors import Unavailable

_SERVE = sys.executable, "-m", "kvkeeper.cli", "serve"
_FREE_PORT = "127.0.0.1:0"
# Other variables describe the user's own server: its ports, secrets and model.
_FOREIGN = re.compile(r"KVKEEPER_(?!DEVICE$|KERNELS$|DISCOVERY$|LOG_)")


def private_port() -> str:
    """A free port for this user alone. Empty where the kernel cannot tell users apart."""
    return _FREE_PORT if kernel_names_tcp_owners() else ""


class ServerProcess:
    """Ready once constructed. It listens in `folder`, and on `address` and `metrics_url`."""

    def __init__(
        self,
        *flags: str,
        folder: Path | None = None,
        env: Mapping[str, str] | None = None,
        command: Sequence[str] = _SERVE,
        log: IO[bytes] | None = None,
    ) -> None:
        self._owns_folder = folder is None
        self.folder = folder or Path(tempfile.mkdtemp(prefix="kvkeeper-"))
        ports = "--listen", private_port() or "none", "--metrics-listen", _FREE_PORT
        inherited = {name: value for name, value in os.environ.items() if not _FOREIGN.match(name)}
        self.process = subprocess.Popen(
            [*command, *ports, "--socket-dir", str(self.folder), *flags],
            env=inherited | dict(env or {}),
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )
        assert self.process.stdout
        try:
            with self.process.stdout as output:
                places = dict(re.findall(r'(\w+) on ([^\s,"]+)', output.readline()))
        except BaseException:  # Such as Ctrl-C. A server that is compiling is slow to stop.
            self.process.kill()
            self.close()
            raise
        if not places:
            self.close()
            raise Unavailable(f"the server stopped with status {self.process.returncode}")
        self.address: str = places["ready"]
        self.metrics_url: str = places.get("metrics", "")
        self.health_address: str = places.get("health", "")

    def close(self) -> None:
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)
        self.process.wait()
        if self._owns_folder:
            shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
