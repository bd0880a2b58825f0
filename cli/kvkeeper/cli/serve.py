"""kvkeeper serve"""

import gc
import logging
import signal
import sys
import threading
from pathlib import Path
from typing import Any

import click

from kvkeeper.server.settings import Settings

_DEFAULTS = Settings()


@click.command()
@click.option("--listen", default=_DEFAULTS.listen)
@click.option("--socket-dir", type=Path, default=_DEFAULTS.socket_dir)
@click.option("--device", default=_DEFAULTS.device)
@click.option("--kernels", type=click.Choice(["auto", "triton"]), default=_DEFAULTS.kernels)
@click.option("--max-memory", type=int)
@click.option("--worker-timeout", type=float, default=_DEFAULTS.worker_timeout)
def serve(**options: Any) -> None:
    """Run the server until SIGTERM or Ctrl-C."""
    from kvkeeper.server.server import Server

    logging.basicConfig(level=logging.INFO)
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    # A step must not wait 5 ms for a thread that is busy in Python, nor for a full collection.
    sys.setswitchinterval(100e-6)
    with Server(Settings(**options)) as server:
        gc.freeze()
        click.echo(f"kvkeeper is ready on {server.address}")
        stop.wait()
