"""Our side: a server and a worker in processes of their own, driven from vLLM's outputs."""

import contextlib
import subprocess
import sys

from benchmarks.timing import now
from benchmarks.versus.worker import REPORT
from kvkeeper.client import Client
from kvkeeper.demo.server_process import ServerProcess
from kvkeeper.integrations.vllm import step_from


class Ours(contextlib.ExitStack):
    def __init__(self, engine):
        super().__init__()
        server = self.enter_context(ServerProcess("--log-level", "warning"))
        self._client = self.enter_context(Client(server.address))
        self._client.create_cache("benchmark", engine.cache_config)
        command = [sys.executable, "-m", "benchmarks.versus.worker", server.address]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self._worker = self.enter_context(subprocess.Popen(command, **pipes))
        self.callback(self._client.delete_cache, "benchmark")
        self._worker.stdout.readline()
        self.worker_pid = self._worker.pid

    def measure(self, measure, outputs):
        """Seconds per step."""
        with self._client.scheduler("benchmark", local=measure != "grpc") as scheduler:
            run = self._one_ahead if measure == "worker" else self._in_turn
            return list(run(scheduler, outputs))

    def _in_turn(self, scheduler, outputs):
        for output, is_timed in outputs:
            began = now()
            result = scheduler.run(step_from(output))
            if is_timed:
                yield REPORT.unpack(result.attachment)[0] - began

    def _one_ahead(self, scheduler, outputs):
        running, was_timed = None, False
        for output, is_timed in outputs:
            following = scheduler.submit(step_from(output)._replace(attachment=b"wait"))
            if running:
                self._worker.stdin.write(b".")
                report = running.result().attachment
                if was_timed:
                    yield REPORT.unpack(report)[1]
            running, was_timed = following, is_timed
        running.result()
