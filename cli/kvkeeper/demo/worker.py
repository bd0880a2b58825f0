"""The demo's worker: runs the model on each frame, and attaches again after any failure."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click
import torch

from kvkeeper.client import Client
from kvkeeper.client.worker.frame import Frame
from kvkeeper.demo.options import Attachment, DemoOptions
from kvkeeper.demo.peers import Peers
from kvkeeper.demo.retry import attempts
from kvkeeper.demo.sampler import Sampler

if TYPE_CHECKING:
    from kvkeeper.demo.model import Forward


@torch.inference_mode()
def serve(frames: Iterable[Frame], forward: Forward, peers: Peers) -> None:
    sampler = Sampler()
    for frame in frames:
        attachment = Attachment.decode(frame.attachment)
        peers.connect(attachment.attempt)
        tokens, wanted = sampler.inputs(frame, attachment.work)
        accepted, samples = sampler.sample(frame, forward(tokens, frame, wanted))
        frame.done(accepted, samples)


def run_worker(
    options: DemoOptions, address: str | None, cache: str, rank: int, rendezvous: Path | None
) -> None:
    model, config = options.load(rank), options.cache_config(rank)
    with Client(address) as client:
        for attempt in attempts():
            with attempt, contextlib.closing(Peers(rank, options.ranks, rendezvous)) as peers:
                client.create_cache(cache, config)
                with client.worker(cache, model_fingerprint=config.model_fingerprint) as worker:
                    serve(_announced(worker), model.bind(worker, peers.all_reduce), peers)


def _announced(frames: Iterable[Frame]) -> Iterator[Frame]:
    """Prints when a standby's wait is over."""
    for count, frame in enumerate(frames):
        if not count:
            click.echo(f"First frame at {datetime.now(UTC).isoformat()}")
        yield frame
