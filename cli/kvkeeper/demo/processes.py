"""The demo's processes. Whatever happens, none of them is left behind, nor a folder or a cache."""

import contextlib
import secrets
import select
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from subprocess import PIPE, Popen

import click

from kvkeeper.client import Client, KvkeeperError
from kvkeeper.demo.options import DemoOptions
from kvkeeper.demo.server_process import ServerProcess
from kvkeeper.v1.errors import Unavailable

_SLOW_START_SECONDS = 5
_SLOW_START = "Still starting. A first start compiles the kernels, which takes about 20 s."
_LOG_LINES = 10


class Processes:
    """Every process that this starts is stopped when `stack` closes."""

    def __init__(
        self, stack: contextlib.ExitStack, options: DemoOptions, addresses: Sequence[str]
    ) -> None:
        """Starts a server for each rank, unless there are `addresses`."""
        self._stack, self._options = stack, options
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvkeeper-")))
        self._log = stack.enter_context((self._folder / "log").open("ab"))
        self._cache = f"demo-{secrets.token_hex(4)}"
        self._servers: dict[int, ServerProcess] = {}
        self._workers: list[tuple[int, Popen[bytes]]] = []
        self._addresses = addresses or [self._start_server(rank) for rank in range(options.ranks)]
        self._clients = [stack.enter_context(Client(address)) for address in self._addresses]
        for rank, client in enumerate(self._clients):
            self.cache = client.create_cache(self._cache, options.cache_config(rank))
            stack.callback(self._delete_cache, client)

    def _delete_cache(self, client: Client) -> None:
        with contextlib.suppress(KvkeeperError):  # Then it has gone with its server.
            client.delete_cache(self._cache)

    def _start_server(self, rank: int) -> str:
        folder = self._folder / str(rank)
        notice = threading.Timer(_SLOW_START_SECONDS, click.echo, [_SLOW_START], {"err": True})
        try:
            notice.start()
            server = ServerProcess(folder=folder, log=self._log)
        except Unavailable as error:
            raise self._failure(str(error)) from None
        finally:
            notice.cancel()
        self._servers[rank] = self._stack.enter_context(server)
        return str(folder)

    def _start_role(self, role: str, *flags: str) -> Popen[bytes]:
        command = [sys.executable, "-m", "kvkeeper.cli", "demo", f"--role={role}", *flags]
        command += [*self._options.flags, f"--cache={self._cache}"]
        command += [f"--address={address}" for address in self._addresses]
        child = self._stack.enter_context(Popen(command, stdin=PIPE, stdout=PIPE, stderr=self._log))
        self._stack.callback(child.kill)
        return child

    def start_scheduler(self) -> Popen[bytes]:
        return self._start_role("scheduler", "--piped")

    def start_worker(self, rank: int) -> None:
        """Of a rank's two workers, the second to attach stands by."""
        worker = self._start_role("worker", f"--rank={rank}", f"--rendezvous={self._folder}")
        self._workers.append((rank, worker))

    def wait_for_workers(self) -> None:
        while True:
            self.check_health()
            attached = sum(c.get_cache(self._cache).status.workers for c in self._clients)
            if attached == len(self._workers):
                return
            time.sleep(0.05)

    def kill_worker(self, rank: int) -> None:
        """Kills the rank's active worker, which is the one that has printed its first frame."""
        outputs = {w.stdout: w for of, w in self._workers if of == rank and w.stdout}
        active = outputs[select.select(outputs, [], [])[0][0]]
        active.kill()
        self._workers.remove((rank, active))

    def first_frame_time(self, rank: int) -> float:
        """When the rank's remaining worker got its first frame."""
        output = next(worker.stdout for of, worker in self._workers if of == rank)
        assert output
        return datetime.fromisoformat(output.readline().split()[-1].decode()).timestamp()

    def replace_server(self, rank: int) -> None:
        self._servers[rank].process.kill()
        self._servers[rank].process.wait()
        self._start_server(rank)

    def check_health(self) -> None:
        for rank, server in self._servers.items():
            if (status := server.process.poll()) is not None:
                raise self._failure(f"the server of rank {rank} stopped with status {status}")
        for rank, worker in self._workers:
            if (status := worker.poll()) is not None:
                raise self._failure(f"a worker of rank {rank} stopped with status {status}")

    def check_exit(self, scheduler: Popen[bytes]) -> None:
        if status := scheduler.wait():
            raise self._failure(f"the scheduler stopped with status {status}")

    def _failure(self, what: str) -> click.ClickException:
        lines = Path(self._log.name).read_text(errors="replace").splitlines()[-_LOG_LINES:]
        return click.ClickException("\n  ".join([f"{what}. The demo's log ends:", *lines]))
