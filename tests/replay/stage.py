"""The real processes that a trace is played on: a server per rank, and a worker."""

import contextlib
import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

from kvkeeper.client import Client, Ranks
from kvkeeper.demo.server_process import ServerProcess

ROOT = Path(__file__).parents[2]


class WorkerFailed(AssertionError):
    pass


def start_server(kernels="auto", device="auto"):
    """Interpreted Triton runs its programs in shuffled order."""
    flags = "--kernels", kernels, "--device", device, "--log-level", "warning"
    if kernels != "triton":
        return ServerProcess(*flags)
    command = sys.executable, "-m", "tests.support.shuffled", "serve"
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return ServerProcess(*flags, command=command, env={"PYTHONPATH": path})


class Stage(contextlib.ExitStack):
    def __init__(self, kernels="auto", device="auto", clients=()):
        """`clients` are the first ranks'. Further servers start when a trace needs them."""
        super().__init__()
        self._options, self._clients = (kernels, device), list(clients)
        command, pipe = [sys.executable, "-m", "tests.replay.worker"], subprocess.PIPE
        self._worker = self.enter_context(
            subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT)
        )

    def ask(self, method, *arguments):
        """Calls a method of the worker process's `Reader`."""
        print(json.dumps([method, *arguments]), file=self._worker.stdin, flush=True)
        answer = json.loads(self._worker.stdout.readline() or '{"error": "the worker has died"}')
        if "error" in answer:
            raise WorkerFailed(answer["error"])
        return answer["result"]

    def run(self, scheduler, step, method, *arguments):
        """Sends a step, whose frame the worker handles with `method`. Returns both outcomes."""
        pending = scheduler.submit(step)
        while (read := self.ask(method, *arguments)) is None:
            if pending.done():
                pending.result()  # It has no frame, so it was refused.
        return read, pending.result()

    @contextlib.contextmanager
    def cache(self, configs):
        """Yields the scheduler of a new cache, given each rank's config. Its steps go over gRPC."""
        while len(self._clients) < len(configs):
            server = self.enter_context(start_server(*self._options))
            self._clients.append(self.enter_context(Client(server.address)))
        caches = [(client, uuid.uuid4().hex) for client in self._clients[: len(configs)]]
        with contextlib.ExitStack() as stack:
            for (client, name), config in zip(caches, configs, strict=True):
                client.create_cache(name, config)
                stack.callback(client.delete_cache, name)
            self.ask("attach", [(client.address, name) for client, name in caches])
            stack.callback(self.ask, "detach")
            schedulers = [client.scheduler(name, local=False) for client, name in caches]
            yield stack.enter_context(Ranks(schedulers) if len(caches) > 1 else schedulers[0])
