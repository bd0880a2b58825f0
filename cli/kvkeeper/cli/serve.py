"""kvkeeper serve"""

import contextlib
import ctypes
import gc
import json
import logging
import os
import resource
import signal
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

import click

from kvkeeper.cli.plan import model_options, plan_model
from kvkeeper.server.observability.logs import FORMATS, progress, set_up_logging
from kvkeeper.server.settings import Settings

logger = logging.getLogger(__name__)

_DEFAULTS = Settings()
_M_ARENA_MAX = -8  # From malloc.h.


def _address(text: str) -> str:
    return "" if text == "none" else text


def _setting(flag: str, kind: Any, metavar: str | None, text: str) -> Callable[[Any], Any]:
    default = getattr(_DEFAULTS, flag.removeprefix("--").replace("-", "_"))
    return click.option(
        flag, type=kind, metavar=metavar, default=default, show_default=bool(default), help=text
    )


@click.command(context_settings={"auto_envvar_prefix": "KVKEEPER"})
@_setting("--listen", _address, "HOST:PORT", "For gRPC, or none. Port 0 picks a free one.")
@_setting("--metrics-listen", _address, "HOST:PORT", "For Prometheus's /metrics, or none.")
@_setting("--health-listen", _address, "HOST:PORT", "A plain port with only health, for probes.")
@_setting("--socket-dir", Path, "FOLDER", "For the Unix sockets; all that a worker needs.")
@_setting("--socket-group", str, "GROUP", "Lets this group's members in, by name or number.")
@_setting("--tls-cert", Path, "FILE", "The certificate chain for --listen, in PEM.")
@_setting("--tls-key", Path, "FILE", "Its key.")
@_setting("--tls-client-ca", Path, "FILE", "Asks clients for a certificate from this authority.")
@_setting("--token-file", Path, "FILE", "Asks clients for this token. Or set KVKEEPER_TOKEN.")
@_setting("--device", str, "NAME", "auto, cpu, cuda, cuda:N or a GPU's UUID.")
@_setting("--max-memory", str, "SIZE", "For all caches together: 40GiB, or 0.9 of what is free.")
@_setting("--worker-timeout", click.FloatRange(0.001), "SECONDS", "The most for a worker's step.")
@_setting("--kernels", click.Choice(["auto", "triton"]), None, "triton: on the CPU too, to test.")
@click.option("--discovery/--no-discovery", default=True, help="Serve gRPC health and reflection.")
@click.option("--log-level", type=click.Choice(["info", "warning", "error"], False), default="info")
@click.option("--log-format", type=click.Choice(list(FORMATS)), default="text")
@click.option("--model", metavar="MODEL", help="Start with a cache for it, by the options below.")
@click.option("--cache", metavar="NAME", default="default", show_default=True, help="Its name.")
@model_options
def serve(
    log_level: str,
    log_format: str,
    model: str | None,
    cache: str,
    planning: Mapping[str, Any],
    **settings: Any,
) -> None:
    """Run the server until SIGTERM or Ctrl-C.

    Each option is also a variable: --socket-dir is KVKEEPER_SOCKET_DIR.
    """
    if planning and not model:
        raise click.UsageError(
            f"--{next(iter(planning)).replace('_', '-')} describes a model's cache: add --model"
        )
    set_up_logging(log_level, log_format)
    _on_stop_signal(_abandon_start)
    _set_up_process()

    from kvkeeper.server.server import Server

    with Server(Settings(**settings)) as server:
        if model:
            with progress(f"creating cache {cache!r} for {model!r}"):
                planned = plan_model(model, planning, server.registry.free_bytes)
                server.registry.create(cache, planned.config)
        stops = _pipe_of_stop_signals()
        server.start()
        # A step must not wait 5 ms for a thread that is busy in Python, nor for a full collection.
        sys.setswitchinterval(100e-6)
        gc.freeze()
        logger.info("sockets are in %r", str(server.settings.socket_dir))
        ready = f"kvkeeper is ready on {server.address}"
        for what, where in ("metrics", server.metrics_url), ("health", server.health_address):
            ready += f", {what} on {where}" if where else ""
        click.echo(json.dumps({"message": ready}) if log_format == "json" else ready)
        logger.info("stopping on %s", signal.Signals(os.read(stops, 1)[0]).name)
    gc.unfreeze()  # Or Triton would list its frozen objects as leaks when the process exits.


def _set_up_process() -> None:
    # Else each connection's thread strands freed memory in another of malloc's arenas, 8 per core.
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    # The usual soft limit of 1,024 is only there for programs that call select().
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # The hard limit is past what the kernel now allows.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    os.environ.setdefault("TRITON_CACHE_MANAGER", "kvkeeper.kernels.triton.cache:CheckedFiles")


def _pipe_of_stop_signals() -> int:
    """A signal may reach any thread, and only this wakes the main one whichever it was."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    _on_stop_signal(lambda *_: None)
    return reader


def _on_stop_signal(handler: Callable[[int, FrameType | None], None]) -> None:
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, handler)


def _abandon_start(number: int, _: FrameType | None) -> None:
    """No socket exists yet, and the compiler could swallow an exception."""
    try:
        logger.info("stopping on %s", signal.Signals(number).name)
    finally:
        os._exit(0)
