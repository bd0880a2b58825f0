"""A server and a scheduler in two network namespaces, joined by a link that can be cut."""

import contextlib
import secrets
import subprocess
import sys
import threading

import trustme

from kvkeeper.client import Client
from kvkeeper.demo.server_process import ServerProcess
from tests.support import namespaces
from tests.support.harness import attention, config

_SERVER, _SCHEDULER = "10.74.11.1", "10.74.11.2"

# Runs one step for each line, and prints the worker's answer.
_SCHEDULER_CODE = """
import sys
from kvkeeper.client import Client, Step
print("started", flush=True)
scheduler = None
for line in sys.stdin:
    first = {} if scheduler else {"admit": {"r": 0}, "blocks": {"r": [[1]]}}
    scheduler = scheduler or Client().scheduler("c")
    assert not scheduler.is_local
    print(scheduler.run(Step({"r": 1}, **first)).attachment.decode(), flush=True)
"""


class TwoHosts(contextlib.ExitStack):
    def start(self, folder):
        authority, token = trustme.CA(), secrets.token_hex(16)
        authority.cert_pem.write_to_path(folder / "ca.pem")
        authority.issue_cert(_SERVER).private_key_and_cert_chain_pem.write_to_path(folder / "tls")
        # The scheduler must not find the local socket, as on another host.
        hide = 'mount -t tmpfs none "$0" && exec "$@"'
        server = self._server = self.enter_context(
            ServerProcess(
                *("--listen", "0.0.0.0:7411", "--metrics-listen", "none"),
                *("--tls-cert", str(folder / "tls"), "--tls-key", str(folder / "tls")),
                env={"KVKEEPER_TOKEN": token},
                command=[
                    *namespaces.UNSHARE,
                    "--net",
                    sys.executable,
                    "-m",
                    "kvkeeper.cli",
                    "serve",
                ],
            )
        )
        client = self.enter_context(Client(server.folder))
        client.create_cache("c", config(attention()))
        self.worker = self.enter_context(client.worker("c"))
        variables = (
            f"KVKEEPER_ADDRESS={_SERVER}:7411",
            f"KVKEEPER_TLS_CA={folder / 'ca.pem'}",
            f"KVKEEPER_TOKEN={token}",
        )
        command = namespaces.inside(
            server.process.pid,
            *("unshare", "--net", "--mount", "sh", "-c", hide, server.folder),
            *("env", *variables, sys.executable, "-c", _SCHEDULER_CODE),
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._scheduler = self.enter_context(subprocess.Popen(command, **pipes))
        self.callback(self._scheduler.kill)
        assert self._scheduler.stdout.readline() == "started\n"
        self._on_server(f"ip link add near type veth peer name far netns {self._scheduler.pid}")
        self._on_server(f"ip address add {_SERVER}/30 dev near && ip link set near up")
        _run(self._scheduler.pid, f"ip address add {_SCHEDULER}/30 dev far && ip link set far up")

    def _on_server(self, script):
        _run(self._server.process.pid, script)

    def step(self, cut_seconds=0):
        """The position that the scheduler hears of. A cut comes while the worker has the step."""
        print(file=self._scheduler.stdin, flush=True)
        frame = self.worker.next_frame(timeout=30)
        if cut_seconds:
            self._on_server("ip link set near down")
            threading.Timer(cut_seconds, self._on_server, ["ip link set near up"]).start()
        frame.done(attachment=str(int(frame.positions[0])).encode())
        return int(self._scheduler.stdout.readline())

    def scheduler_port(self):
        """It changes with each new connection."""
        return _run(self._scheduler.pid, "ss -Htn state established").split()[2]


def _run(pid, script):
    return subprocess.check_output(namespaces.inside(pid, "sh", "-c", script), text=True)
