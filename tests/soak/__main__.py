from functools import partial

import click

from tests.soak.run import soak


@click.command()
@click.option("--steps", default=1_000_000, show_default=True)
@click.option("--faults", default=1_000, show_default=True)
@click.option("--rounds", default=24, show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(**options):
    """Runs the toy model through kills, stops and cuts, and checks every read."""
    soak(**options, report=partial(print, flush=True))


main()
