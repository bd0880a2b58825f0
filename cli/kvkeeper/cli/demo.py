"""kvkeeper demo"""

import importlib.util
import logging
import os
import signal
import sys
from pathlib import Path

import click


@click.command()
@click.option("--hybrid", is_flag=True, help="Give the built-in model recurrent layers too.")
@click.option("--drafts", type=click.IntRange(0, 8), default=0, help="Draft tokens per decode.")
@click.option(
    "--ranks",
    type=click.IntRange(1, 2),
    default=1,
    help="Tensor-parallel ranks, each with a server and a worker.",
)
@click.option(
    "--kill",
    type=click.Choice(["worker", "scheduler", "server"]),
    help="SIGKILL this process in mid-generation, and recover.",
)
@click.option("--model", default="", metavar="NAME", help="A Hugging Face model, or its folder.")
@click.option(
    "--tokens", type=click.IntRange(1, 64), default=24, help="With --model: most tokens per answer."
)
@click.option(
    "--address",
    "addresses",
    multiple=True,
    metavar="ADDRESS",
    help="A running server's HOST:PORT or socket folder, once per rank.  "
    "[default: a private server; with --role, KVKEEPER_ADDRESS]",
)
@click.option(
    "--role",
    type=click.Choice(["scheduler", "worker"]),
    help="Run only this process. Give both the same model options.",
)
@click.option("--cache", default="demo", show_default=True, help="The cache that the roles share.")
@click.option("--forever", is_flag=True, help="With --role scheduler: repeat until stopped.")
# How the whole demo starts its own roles.
@click.option("--piped", is_flag=True, hidden=True)
@click.option("--rank", default=0, hidden=True)
@click.option("--rendezvous", type=Path, hidden=True)
def demo(
    hybrid: bool,
    drafts: int,
    ranks: int,
    kill: str | None,
    model: str,
    tokens: int,
    addresses: tuple[str, ...],
    role: str | None,
    cache: str,
    forever: bool,
    piped: bool,
    rank: int,
    rendezvous: Path | None,
) -> None:
    """Generate text through a server, a scheduler and a worker, and check every token."""
    for is_wrong, problem in (
        (model and (hybrid or drafts or ranks > 1), "--model takes no --hybrid, --drafts, --ranks"),
        (role and kill, "--kill needs the whole demo, so it takes no --role"),
        (role and ranks > 1 and not (piped or rendezvous), "--ranks takes no --role"),
        (forever and role != "scheduler", "--forever needs --role scheduler"),
        (addresses and len(addresses) != ranks, "give --address once per rank"),
        (addresses and kill == "server", "--kill server needs a private server: drop --address"),
    ):
        if is_wrong:
            raise click.UsageError(problem)
    if model and not importlib.util.find_spec("transformers"):
        raise click.ClickException("--model needs transformers: pip install 'kvkeeper[hf]'")
    _exit_on_signals(is_service=bool(role))

    from kvkeeper.demo.options import DemoOptions

    options = DemoOptions(hybrid, drafts, ranks, model, tokens)
    if role is None:
        from kvkeeper.demo.driver import run_demo

        run_demo(options, addresses, kill)
        return
    logging.basicConfig(format="%(message)s")
    if role == "worker":
        from kvkeeper.demo.worker import run_worker

        run_worker(options, addresses[rank] if addresses else None, cache, rank, rendezvous)
    elif piped:
        from kvkeeper.demo.pipe import answer_pipe

        answer_pipe(options, addresses, cache)
    else:
        from kvkeeper.demo.driver import run_rounds

        run_rounds(options, addresses or [None], cache, forever)


def _exit_on_signals(is_service: bool) -> None:
    """The first signal unwinds the stack, and later ones do not interrupt the clean-up."""
    signals = signal.SIGINT, signal.SIGTERM, signal.SIGHUP

    def stop(number: int, _: object) -> None:
        for each in signals:
            signal.signal(each, signal.SIG_IGN)
        sys.exit(os.EX_OK if is_service else 128 + number)

    for each in signals:
        signal.signal(each, stop)
