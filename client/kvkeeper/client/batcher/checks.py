"""Refuses bad input when it is given, so that it cannot fail a step that other requests share."""

from collections.abc import Sequence

from kvkeeper.client.allocator import Allocator
from kvkeeper.client.allocator.prefix import pack_tokens
from kvkeeper.client.batcher.request import Request, Work
from kvkeeper.client.step import StepResult
from kvkeeper.config.limits import MAX_NAME_BYTES, check_limit
from kvkeeper.v1.config_pb2 import CacheConfig
from kvkeeper.v1.errors import InvalidArgument, ResourceExhausted


def check_request(request: Request, config: CacheConfig, allocator: Allocator) -> None:
    name = f"request {request.id[:MAX_NAME_BYTES]!r}"
    if not request.id:
        raise InvalidArgument("a request needs an id")
    check_limit(f"{name}: its id's size", len(request.id.encode()), "MAX_NAME_BYTES")
    longest = config.max_model_len
    if not config.groups:
        longest = min(longest, config.max_batch_tokens)
    if not 0 < request.prompt_length <= longest:
        raise InvalidArgument(
            f"{name} has a prompt of {request.prompt_length} tokens, outside 1 to {longest}"
        )
    if request.max_new_tokens < 0:
        raise InvalidArgument(f"{name} has a negative max_new_tokens")
    if request.max_new_tokens > 1 and not config.groups:
        raise InvalidArgument(f"{name} cannot decode, since this cache has no groups")
    pack_tokens(request.tokens)
    needed = allocator.peak_blocks(request.final_position, config.max_batch_tokens)
    if needed >= config.num_blocks:
        raise ResourceExhausted(
            f"{name} can need {needed} blocks at once; the cache has {config.num_blocks - 1}"
        )


def check_result(
    turns: Sequence[tuple[Request, Work]],
    result: StepResult,
    samples: Sequence[Sequence[int]],
    drafts: Sequence[Sequence[int]],
) -> None:
    if len(samples) != len(turns) or len(drafts) not in (0, len(turns)):
        raise InvalidArgument(f"samples and drafts need one list for each of {len(turns)} requests")
    used: list[int] = []
    for (request, work), sampled in zip(turns, samples, strict=True):
        if work.samples and request.max_new_tokens:
            due = result.accepted[request.id] if work.drafts else 1
            if len(sampled) != due:
                raise InvalidArgument(
                    f"request {request.id!r} has {len(sampled)} samples, not {due}"
                )
            used += sampled
    pack_tokens(used)
