"""The kvkeeper command. Each subcommand imports what is heavy only when it runs."""

from typing import Any

import click

from kvkeeper.cli.demo import demo
from kvkeeper.cli.plan import plan
from kvkeeper.cli.remote import delete, drop_index, health
from kvkeeper.cli.serve import serve
from kvkeeper.cli.status import status
from kvkeeper.config.text import printable
from kvkeeper.config.version import VERSION


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.exceptions.Exit:
            raise
        except Exception as error:
            from kvkeeper.v1.errors import KvkeeperError  # It imports gRPC, which --help can skip.

            if isinstance(error, KvkeeperError):
                raise click.ClickException(printable(str(error))) from None
            raise


@click.group(
    "kvkeeper", cls=_Commands, commands=[serve, status, delete, drop_index, health, plan, demo]
)
@click.version_option(VERSION)
def main() -> None:
    """A KV-cache manager for LLM serving that outlives engines."""
