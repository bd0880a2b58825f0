"""The options by which a command reaches a running server, and the short commands that do."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from kvkeeper.config.text import printable
from kvkeeper.ipc.addresses import DEFAULT_ADDRESS

if TYPE_CHECKING:
    from kvkeeper.client import Client

_ANSWER_SECONDS = 10.0

# Each is a keyword of Client, which also reads its variable.
_OPTIONS = {
    "address": ("ADDRESS", f"HOST:PORT or a socket folder.  [default: {DEFAULT_ADDRESS}]"),
    "tls_ca": ("FILE", "The authority behind the server's certificate."),
    "client_cert": ("FILE", "This client's certificate."),
    "client_key": ("FILE", "Its key."),
    "token_file": ("FILE", "Holds the server's token."),
}


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the connection's options to a command, whose first argument is then a Client."""

    @functools.wraps(command)
    def connected(**params: Any) -> None:
        from kvkeeper.client import Client

        with Client(**{name: params.pop(name) for name in (*_OPTIONS, "timeout")}) as client:
            command(client, **params)

    click.option(
        "--timeout",
        type=click.FloatRange(0.001),
        default=_ANSWER_SECONDS,
        show_default=True,
        metavar="SECONDS",
        help="How long to wait for an answer.",
    )(connected)
    for name, (metavar, text) in reversed(_OPTIONS.items()):
        flag, variable = f"--{name.replace('_', '-')}", f"KVKEEPER_{name.upper()}"
        click.option(flag, metavar=metavar, help=text, envvar=variable, show_envvar=True)(connected)
    return connected


@click.command()
@click.argument("cache")
@click.option("--force", is_flag=True, help="Even if a scheduler or a worker is using it.")
@with_client
def delete(client: Client, cache: str, force: bool) -> None:
    """Delete a cache and all that it holds."""
    status = client.get_cache(cache).status
    if (status.has_scheduler or status.workers) and not force:
        raise click.ClickException(f"an engine is using cache {cache!r}: stop it, or add --force")
    client.delete_cache(cache)
    click.echo(f"deleted cache {cache!r}")


@click.command("drop-index")
@click.argument("cache")
@with_client
def drop_index(client: Client, cache: str) -> None:
    """Forget a cache's prefixes, so that none is hit again.

    The cache keeps its memory, and running requests go on.
    """
    client.drop_index(cache)
    click.echo(f"dropped the index of cache {cache!r}")


@click.command()
@with_client
def health(client: Client) -> None:
    """Exit with 0 if the server is serving, else with 1."""
    client.check_health()
    click.echo(printable(f"kvkeeper is serving on {client.address}"))
