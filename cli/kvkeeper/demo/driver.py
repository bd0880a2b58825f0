"""The demo's front end: hands out the jobs, kills on request, and checks what comes back."""

import contextlib
import time
from collections.abc import Iterator, Sequence

import click

from kvkeeper.demo.model import Job
from kvkeeper.demo.options import DemoOptions
from kvkeeper.demo.pipe import read_pipe
from kvkeeper.demo.processes import Processes
from kvkeeper.demo.scheduler import Progress, generate
from kvkeeper.demo.summary import Kill, Summary

_KILL_AFTER = 0.4
"""The kill comes once this share of all tokens has been generated."""
_PAUSE_SECONDS = 1.0


def run_demo(options: DemoOptions, addresses: Sequence[str], role: str | None) -> None:
    """Runs the whole demo."""
    with contextlib.ExitStack() as stack:
        click.echo("Starting the server, the scheduler and the worker", err=True)
        processes = Processes(stack, options, addresses)
        # Download a model before the workers start, so that the progress bar is visible.
        downloaded = options.load() if options.model else None
        last = options.ranks - 1
        for rank in [*range(options.ranks), *[last] * (role == "worker")]:
            processes.start_worker(rank)
        model = downloaded or options.load()
        jobs = model.jobs()
        processes.wait_for_workers()

        summary = Summary(jobs, Kill(role) if role else None)
        for progress in _generate(processes, jobs, last, summary.kill):
            summary.add(progress)
        if summary.kill and role == "worker":
            summary.kill.first_frame = processes.first_frame_time(last)
    summary.show(options, processes.cache, model)
    click.secho(summary.verdict(model), fg="green", bold=True)


def _generate(
    processes: Processes, jobs: Sequence[Job], rank: int, kill: Kill | None
) -> Iterator[Progress]:
    due = _KILL_AFTER * sum(job.max_new_tokens for job in jobs)
    scheduler = processes.start_scheduler()
    steps = read_pipe(scheduler, jobs, processes.check_health)
    for progress in steps:
        yield progress
        spent = sum(job.max_new_tokens if job.is_finished else len(job.output) for job in jobs)
        if kill and spent >= due:
            kill.attempt, kill.time = progress.attempt, time.time()
            if kill.role == "worker":
                processes.kill_worker(rank)
            elif kill.role == "server":
                processes.replace_server(rank)
            else:
                scheduler.kill()
                scheduler = processes.start_scheduler()
                steps = read_pipe(scheduler, jobs, processes.check_health)
            break
    yield from steps
    processes.check_exit(scheduler)


def run_rounds(
    options: DemoOptions, addresses: Sequence[str | None], cache: str, forever: bool
) -> None:
    """Runs the scheduler in this process and checks its tokens. The worker is started elsewhere."""
    model = options.load()
    while True:
        summary = Summary(model.jobs())
        for progress in generate(options, addresses, cache, summary.jobs):
            summary.add(progress)
        click.echo(summary.verdict(model))
        if not forever:
            return
        time.sleep(_PAUSE_SECONDS)
