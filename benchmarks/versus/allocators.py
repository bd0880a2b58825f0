"""Our block allocator beside vLLM's KVCacheManager, on the same requests."""

import random

from benchmarks.timing import Spread, now
from benchmarks.versus.workloads import new_request
from kvkeeper.client import StepResult
from kvkeeper.client.allocator import Allocator
from kvkeeper.config.resolve import resolve

REQUESTS, DECODE_STEPS = 256, 64


class _Theirs:
    def __init__(self, engine):
        self._engine, self._manager = engine, engine.new_scheduler().kv_cache_manager

    def admit(self, id_, prompt):
        request = new_request(self._engine, id_, prompt, 1000)
        request.block_hashes.clear()
        began = now()
        request.update_block_hashes()
        self._manager.new_step_starts()
        blocks, hit = self._manager.get_computed_blocks(request)[:2]
        self._manager.allocate_slots(request, len(prompt) - hit, hit, blocks)
        self._manager.get_block_ids(id_)
        seconds = now() - began
        request.num_computed_tokens = len(prompt)
        return request, hit, seconds

    def decode(self, requests):
        began = now()
        for request in requests:
            request.append_output_token_ids(2)
            self._manager.allocate_slots(request, 1).get_block_ids(allow_none=True)
            request.num_computed_tokens += 1
        return now() - began

    def free(self, request):
        began = now()
        self._manager.free(request)
        return now() - began


class _Ours:
    def __init__(self, engine):
        self._allocator = Allocator(resolve(engine.cache_config))

    def _finish_step(self):
        self._allocator.step()
        self._allocator.complete(StepResult(0, {}, b""))

    def admit(self, id_, prompt):
        allocator, began = self._allocator, now()
        request = allocator.open(id_, allocator.prefix(prompt))
        hit = request.computed
        allocator.schedule(request, len(prompt) - hit)
        self._finish_step()
        return request, hit, now() - began

    def decode(self, requests):
        began = now()
        for request in requests:
            request.prefix.tokens.append(2)
            self._allocator.schedule(request, 1)
        self._finish_step()
        return now() - began

    def free(self, request):
        began = now()
        self._allocator.release(request)
        return now() - began


def _exercise(side, seed):
    draw = random.Random(seed)
    prompts = [draw.choices(range(500), k=draw.randint(500, 1500)) for _ in range(REQUESTS // 2)]
    cold = [side.admit(f"cold-{i}", list(prompt)) for i, prompt in enumerate(prompts)]
    warm = [side.admit(f"warm-{i}", list(prompt)) for i, prompt in enumerate(prompts)]
    requests = [request for request, _, _ in cold + warm]
    return [hit for _, hit, _ in cold + warm], {
        "admit": [seconds for _, _, seconds in cold],
        "admit-hit": [seconds for _, _, seconds in warm],
        "decode": [side.decode(requests) for _ in range(DECODE_STEPS)],
        "free": [side.free(request) for request in requests],
    }


def measure(engine, seed):
    """Yields (operation, requests, our times, theirs). Hashing counts on both sides."""
    (our_hits, ours), (hits, theirs) = (_exercise(side(engine), seed) for side in (_Ours, _Theirs))
    if our_hits != hits:
        raise AssertionError("the two sides found different prefix hits")
    for name in ours:
        yield (
            name,
            REQUESTS if name == "decode" else 1,
            Spread.of(ours[name]),
            Spread.of(theirs[name]),
        )
