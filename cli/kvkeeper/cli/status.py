"""kvkeeper status"""

from __future__ import annotations

import json
import time
from typing import TYPE_CHECKING

import click

from kvkeeper.cli.remote import with_client

if TYPE_CHECKING:
    from kvkeeper.client import Client

_REFRESH_SECONDS = 1


@click.command()
@click.option("--watch", is_flag=True, help="Refresh every second, until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON: one line for each refresh.")
@with_client
def status(client: Client, watch: bool, as_json: bool) -> None:
    """Show a server's caches, and how their blocks are used."""
    try:
        (_print_json if as_json else _print_tables)(client, watch)
    except KeyboardInterrupt:
        if not watch:
            raise


def _print_json(client: Client, watch: bool) -> None:
    from kvkeeper.cli.status_view import as_dict

    while True:
        click.echo(json.dumps(as_dict(client.list_caches())))
        if not watch:
            return
        time.sleep(_REFRESH_SECONDS)


def _print_tables(client: Client, watch: bool) -> None:
    from rich.console import Console, RenderableType
    from rich.live import Live

    from kvkeeper.cli.status_view import as_tables
    from kvkeeper.config.text import printable
    from kvkeeper.v1.errors import DeadlineExceeded, Unavailable

    console = Console(markup=False, highlight=False, emoji=False)
    if not watch:
        console.print(as_tables(client.address, client.list_caches(), console.width))
        return
    with Live(console=console, auto_refresh=False) as live:
        while True:
            view: RenderableType
            try:
                view = as_tables(client.address, client.list_caches(), console.width)
            except (Unavailable, DeadlineExceeded) as error:  # Watching outlasts a restart.
                view = printable(str(error))
            live.update(view, refresh=True)
            time.sleep(_REFRESH_SECONDS)
