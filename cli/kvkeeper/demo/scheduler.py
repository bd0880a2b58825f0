"""The demo's scheduler: batches the jobs, runs ahead, and goes on after any failure."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvkeeper.client import Client, Ranks
from kvkeeper.client.batcher import drive
from kvkeeper.demo.audit import AuditedBatcher
from kvkeeper.demo.model import Job
from kvkeeper.demo.options import Attachment, DemoOptions
from kvkeeper.demo.retry import attempts
from kvkeeper.v1.errors import FailedPrecondition, Unavailable

STEPS_AHEAD = 2


class Progress(NamedTuple):
    """What one step has added."""

    attempt: int
    tokens: dict[str, list[int]]
    errors: dict[str, str]
    counts: dict[str, int]

    def extend(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            job.output += self.tokens.get(job.id, [])
            job.error = self.errors.get(job.id, job.error)


def generate(
    options: DemoOptions, addresses: Sequence[str | None], cache: str, jobs: Sequence[Job]
) -> Iterator[Progress]:
    """Finishes the jobs' outputs, from wherever they stand."""
    reached: dict[str, int] = {}
    for attempt in attempts():
        with attempt, _connect(options, addresses, cache) as ranks:
            batcher = AuditedBatcher(ranks, reached)
            try:
                yield from _run(batcher, ranks, jobs)
                return
            finally:
                reached = batcher.reached()


def _run(batcher: AuditedBatcher, ranks: Ranks, jobs: Sequence[Job]) -> Iterator[Progress]:
    for job in jobs:
        if not job.is_finished:
            left = job.max_new_tokens - len(job.output)
            batcher.add(job.id, job.prompt + job.output, left, stop=job.stop)
    steps = drive(
        batcher,
        ranks,
        lambda work: Attachment(batcher.attempt, work).encode(),
        json.loads,
        ahead=STEPS_AHEAD,
    )
    for outputs in steps:
        tokens = {request.id: new for request, new in outputs}
        errors = {request.id: str(request.error) for request, _ in outputs if request.error}
        progress = Progress(batcher.attempt, tokens, errors, batcher.new_counts())
        progress.extend(jobs)
        yield progress


@contextlib.contextmanager
def _connect(options: DemoOptions, addresses: Sequence[str | None], cache: str) -> Iterator[Ranks]:
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(Client(address)) for address in addresses]

        def create_caches() -> list[int]:
            caches = (c.create_cache(cache, options.cache_config(i)) for i, c in enumerate(clients))
            return [created.status.header.incarnation for created in caches]

        incarnations = create_caches()
        try:
            yield Ranks([stack.enter_context(client.scheduler(cache)) for client in clients])
        except FailedPrecondition as error:
            if create_caches() == incarnations:
                raise  # Another scheduler has taken over.
            raise Unavailable(str(error)) from None
