"""From vLLM's scheduler output to a step."""

from __future__ import annotations

from itertools import compress
from typing import TYPE_CHECKING

from kvkeeper.client import Step

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput


def step_from(output: SchedulerOutput, lookahead: int = 0) -> Step:
    """The step for one output. Convert every output, in order, the empty ones too.

    Running requests get no position: with asynchronous drafts vLLM has only an upper bound, and
    the server has the exact one. `lookahead` is what a drafter writes past each request's tokens.
    The step shares lists and dicts with the output.
    """
    running = output.scheduled_cached_reqs
    grown = running.new_block_ids  # None for a request without new blocks.
    blocks = dict(zip(compress(running.req_ids, grown), filter(None, grown), strict=True))

    tokens, drafts = output.num_scheduled_tokens, output.scheduled_spec_decode_tokens
    if drafts:
        drafts = dict(zip(drafts, map(len, drafts.values()), strict=True))

    admit = {}
    for request in output.scheduled_new_reqs:  # Resumed requests are among them.
        id_ = request.req_id
        admit[id_], blocks[id_] = request.num_computed_tokens, request.block_ids
        if id_ in drafts and not request.num_computed_tokens:
            # A one-token prompt, padded with placeholders that a prefill could not take back.
            tokens = tokens | {id_: tokens[id_] - drafts.pop(id_)}

    release = output.finished_req_ids
    if output.preempted_req_ids:
        release = release | output.preempted_req_ids

    checkpoints = output.mamba_prefill_checkpoints
    return Step(
        tokens,
        admit,
        blocks,
        release,
        drafts,
        lookahead=lookahead,
        writes=[block for group in checkpoints.values() for _, block in group.values()]
        if checkpoints
        else (),
        zero=output.new_block_ids_to_zero or (),
        copies=output.kv_cache_block_copies or (),
    )
