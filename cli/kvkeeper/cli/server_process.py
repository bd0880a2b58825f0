"""A private `kvkeeper serve` in a child process, for the demo, tests and benchmarks."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Self

from kvkeeper.v1.errors import Unavailable

_SERVE = sys.executable, "-m", "kvkeeper.cli", "serve"


class ServerProcess:
    """Ready once constructed. It listens on `address`, on loopback, and in `folder`."""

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
        self.process = subprocess.Popen(
            [*command, "--listen", "127.0.0.1:0", "--socket-dir", str(self.folder), *flags],
            env=os.environ | dict(env or {}),
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )
        assert self.process.stdout
        with self.process.stdout as output:
            line = output.readline()
        if not line:
            self.close()
            raise Unavailable(f"the server stopped with status {self.process.returncode}")
        self.address = line.split()[-1]

    def close(self) -> None:
        self.process.terminate()
        self.process.wait()
        if self._owns_folder:
            shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
