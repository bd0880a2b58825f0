"""What is measured: seeded requests through vLLM's real scheduler."""

import itertools
import random
from typing import NamedTuple

from vllm import SamplingParams
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from benchmarks.versus.worker import accepted_count

DRAFTS = 3
BATCH_TOKENS = 8192
STEPS = 100
"""Timed steps per pass."""


class Workload(NamedTuple):
    name: str
    model: str
    requests: int
    prompts: tuple[int, int] = (32, 1000)
    outputs: tuple[int, int] | None = None
    """Without it, no request ends. With it, a new one takes the place of each that does."""
    passes: int = 3


WORKLOADS = [
    *(Workload(model, model, n) for model in ("dense", "hybrid") for n in (1, 32, 256, 1024)),
    Workload("prefill", "dense", 64, prompts=(1024, 3072), outputs=(6, 12)),
    Workload("churn", "dense", 256, prompts=(16, 128), outputs=(4, 12)),
    Workload("drafts", "drafts", 256),
    Workload("long", "long", 64, prompts=(126_000, 130_000), passes=1),
]


def new_request(engine, id_, prompt, max_tokens):
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, temperature=0)
    return Request(id_, prompt, params, None, block_hasher=engine.hasher)


def outputs_of(engine, workload, seed):
    """Yields (scheduler output, whether to time it). A seed gives the same ones every time.

    The scheduler's work happens between the yields, on made-up samples.
    """
    scheduler, draw, ids = engine.new_scheduler(), random.Random(seed), itertools.count()
    in_use, timed = 0, 0
    while timed < STEPS:
        for _ in range(workload.requests - len(scheduler.requests)):
            first = [draw.randrange(500) for _ in range(8)]  # No two share a prefix.
            prompt = first + [1] * (draw.randint(*workload.prompts) - len(first))
            length = draw.randint(*workload.outputs) if workload.outputs else 1 << 20
            length = min(length, engine.max_model_len - len(prompt))
            scheduler.add_request(new_request(engine, f"chatcmpl-{next(ids):032x}", prompt, length))
        output = scheduler.schedule()
        running = [scheduler.requests[id_] for id_ in output.num_scheduled_tokens]
        decoding = sum(request.num_output_tokens > 0 for request in running)
        in_use += bool(workload.outputs) or decoding == workload.requests
        timed += in_use > 20
        yield output, in_use > 20

        samples = []
        for request in running:
            drafts = len(output.scheduled_spec_decode_tokens.get(request.request_id, ()))
            first = request.num_computed_tokens - output.num_scheduled_tokens[request.request_id]
            count = accepted_count(first, drafts) if drafts else 1
            samples.append([] if request.is_prefill_chunk else [2] * count)
        scheduled = list(output.num_scheduled_tokens)
        scheduler.update_from_output(output, ModelRunnerOutput(scheduled, samples))
        if workload.model == "drafts":
            scheduler.update_draft_token_ids(
                DraftTokenIds(scheduled, [[2] * DRAFTS for _ in running])
            )
    scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
    yield scheduler.schedule(), False
