"""python -m tests.replay FILE: plays a file like those in tests/traces through real processes."""

import json
import os
from itertools import islice
from pathlib import Path

import click

from kvkeeper.client import Client, KvkeeperError
from tests.replay.compare import compare_scenario, compare_splits, require_equal
from tests.replay.recurrence import check_recurrence
from tests.replay.scenario import replay_scenario
from tests.replay.splits import replay_splits
from tests.replay.stage import Stage, start_server
from tests.replay.trace import has_states, read_lines


def results_of(stage, header, lines):
    if "groups" in header:
        return replay_scenario(stage, header, lines)
    return replay_splits(stage, lines)


def check(stage, header, lines):
    """Raises at the first difference. Returns what it has checked, in words."""
    results = results_of(stage, header, lines)
    if "groups" not in header:
        compare_splits(lines, results)
        return f"{len(lines)} cases equal the recording"
    compare_scenario(header, lines, list(results))
    summary = f"{len(lines)} steps equal the recording"
    if has_states(header):
        blocks = check_recurrence(stage, header, lines)
        summary += f"; the toy model read every state right, and {blocks} completed blocks"
    return summary


def _replay(file, checking, steps, options):
    header, lines = read_lines(file, steps)
    if checking and not any("expect" in line for line in lines):
        raise click.UsageError(f"{file} has no `expect` to check against")
    with Stage(**options) as stage:
        if checking:
            click.echo(check(stage, header, lines))
            return
        for result in results_of(stage, header, lines):
            click.echo(json.dumps(result))


def _replay_layouts(file, checking, steps, options):
    from tests.replay.layouts import replay_layouts

    with start_server(**options) as server, Client(server.address) as client:
        pairs = list(replay_layouts(file, client))
    for number, (found, expected) in enumerate(islice(pairs, steps), 1):
        if checking:
            require_equal(_meant(found), _meant(expected or {}), f"case {number}: layers")
        else:
            click.echo(json.dumps(found))
    if checking:
        click.echo(f"{len(pairs[:steps])} cases equal the recording")


def _meant(layers):
    """Without the strides of axes of length 1."""
    return {
        name: [
            view
            | {
                "strides": [
                    s * (n > 1) for s, n in zip(view["strides"], view["shape"], strict=True)
                ]
            }
            for view in views
        ]
        for name, views in layers.items()
    }


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--check", "checking", is_flag=True, help="Compare with the file; do not print.")
@click.option("--steps", type=click.IntRange(1), help="Stop after this many steps or cases.")
@click.option(
    "--kernels",
    type=click.Choice(["auto", "triton"]),
    default=lambda: "triton" if os.environ.get("TRITON_INTERPRET") == "1" else "auto",
    help="On the CPU, triton is interpreted.",
)
@click.option("--device", default="auto", help="As for kvkeeper serve.")
def main(file, checking, steps, **options):
    """Prints one JSON line for each step or case of FILE."""
    try:
        (_replay_layouts if file.suffix == ".json" else _replay)(file, checking, steps, options)
    except (AssertionError, KvkeeperError) as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
