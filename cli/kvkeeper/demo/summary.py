"""What the demo has seen, and whether it was right."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import click

from kvkeeper.config.sizes import format_size
from kvkeeper.config.text import printable
from kvkeeper.demo.model import Job, Model
from kvkeeper.demo.options import DemoOptions
from kvkeeper.demo.scheduler import STEPS_AHEAD, Progress
from kvkeeper.v1.cache_pb2 import Cache


@dataclass
class Kill:
    """The process that is killed, and its recovery. Each time is 0 until that event happens."""

    role: str
    attempt: int = 0
    time: float = 0
    first_frame: float = 0
    next_token: float = 0


class Summary:
    def __init__(self, jobs: Sequence[Job], kill: Kill | None = None) -> None:
        self.jobs, self.kill = jobs, kill
        self._counts: Counter[str] = Counter()
        self._began = self._ended = 0.0

    def add(self, progress: Progress) -> None:
        self._counts.update(progress.counts)
        self._ended = now = time.time()
        self._began = self._began or now
        kill = self.kill
        if kill and kill.time and progress.tokens and progress.attempt != kill.attempt:
            kill.next_token = kill.next_token or now

    @property
    def _tokens(self) -> int:
        return sum(len(job.output) for job in self.jobs)

    def verdict(self, model: Model) -> str:
        """The last line. It raises if a token is wrong, or a cached one was computed again."""
        if errors := [job.error for job in self.jobs if job.error]:
            raise click.ClickException(
                f"{len(errors)} of {len(self.jobs)} requests got no answer: {errors[0]}"
            )
        pairs = zip(self.jobs, model.expected(self.jobs), strict=True)
        if wrong := [(job, expected) for job, expected in pairs if job.output != expected]:
            job, expected = wrong[0]
            tokens = enumerate(zip_longest(job.output, expected))
            at, got, right = next((i, a, b) for i, (a, b) in tokens if a != b)
            raise click.ClickException(
                f"{len(wrong)} of {len(self.jobs)} requests differ from {model.reference}: "
                f"token {at} of {job.id!r} is {got}, not {right}"
            )
        if wasted := self._counts["wasted"]:
            raise click.ClickException(f"{wasted} tokens were computed although they were cached")
        if self.kill and not self.kill.next_token:
            raise click.ClickException(f"the {self.kill.role} was killed too late to matter")
        return f"All {self._tokens:,} tokens equal those of {model.reference}."

    def show(self, options: DemoOptions, cache: Cache, model: Model) -> None:
        for question, answer in model.transcript(self.jobs):
            click.echo(f"\n{click.style(question, bold=True)}\n{printable(answer.strip())}")
        click.echo()
        for label, value in self._rows(options, cache):
            click.echo(f"  {click.style(label.ljust(12), 'cyan')} {printable(value)}")
        click.echo()

    def _rows(self, options: DemoOptions, cache: Cache) -> Iterator[tuple[str, str]]:
        counts, config, kill = self._counts, cache.config, self.kill
        kind = "attention and recurrent layers" if options.hybrid else "attention layers"
        yield "Model", options.model or f"built in, with {kind}"
        if options.ranks > 1:
            yield "Ranks", f"{options.ranks}, tensor parallel, each with a server and a worker"
        blocks = f"{config.num_blocks} blocks of {config.groups[0].block_size} tokens"
        yield "Cache", f"{blocks}, {format_size(config.arena_bytes)} on {cache.status.device}"
        prompts = sum(len(job.prompt) for job in self.jobs)
        yield "Requests", f"{len(self.jobs)}, with {prompts:,} tokens in and {self._tokens:,} out"
        seconds = self._ended - self._began
        yield "Steps", f"{counts['steps']:,} in {seconds:.2f} s, sent up to {STEPS_AHEAD} ahead"
        yield "Prefix hits", f"{counts['prefix_hits']:,} tokens"
        yield "Preemptions", f"{counts['preemptions']:,}"
        if options.drafts:
            yield "Drafts", f"{counts['accepted']:,} of {counts['drafts']:,} accepted"
        if kill and kill.next_token:
            rank = f" of rank {options.ranks - 1}" if options.ranks > 1 else ""
            yield "Killed", f"the {kill.role}{rank}, with SIGKILL in mid-generation"
            if kill.first_frame:
                yield (
                    "Standby",
                    f"first frame after {1000 * (kill.first_frame - kill.time):,.0f} ms",
                )
            yield "Recovery", f"next token after {1000 * (kill.next_token - kill.time):,.0f} ms"
            yield "Kept", f"{counts['kept']:,} tokens of the running requests"
            yield "Recomputed", f"{counts['recomputed']:,} tokens, {counts['wasted']:,} needlessly"
