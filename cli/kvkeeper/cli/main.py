"""The kvkeeper command. Each subcommand imports what is heavy only when it runs."""

from typing import Any

import click

from kvkeeper.cli.plan import plan
from kvkeeper.cli.serve import serve
from kvkeeper.config.version import VERSION
from kvkeeper.v1.errors import KvkeeperError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KvkeeperError as error:
            raise click.ClickException(str(error)) from None


@click.group("kvkeeper", cls=_Commands, commands=[serve, plan])
@click.version_option(VERSION)
def main() -> None:
    """A KV-cache manager for LLM serving that outlives engines."""
