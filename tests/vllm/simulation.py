"""vLLM's real planner and scheduler under a seeded load, with no model behind them."""

import random
from collections import Counter, deque

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401  (lets the GPU runner's buffers live on the CPU)
from vllm import EngineArgs, SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache
from vllm.v1.core.kv_cache_utils import (
    get_request_block_hasher,
    init_none_hash,
    resolve_kv_cache_block_sizes,
)
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

BLOCK = 16
MAX_LEN = 256
END = 0


def layers_of(kinds, drafts):
    spec = AttentionSpec(block_size=BLOCK, num_kv_heads=2, head_size=4, dtype=torch.float32)
    state = MambaSpec(
        block_size=BLOCK,
        shapes=((3 + drafts, 8), (2, 4, 4)),
        dtypes=(torch.float32, torch.float32),
        page_size_padded=spec.page_size_bytes,
    )
    layer = {
        "full": FullAttentionManager.layer_config(spec),
        "window": SlidingWindowManager.layer_config(spec, sliding_window=40),
        "mamba": MambaManager.layer_config(
            state, enable_prefix_caching=True, num_speculative_blocks=drafts
        ),
    }
    return {f"layers.{index}": layer[kind] for index, kind in enumerate(kinds)}


class Simulation:
    def __init__(self, model, kinds, *, drafts=0, layout="LBHNC", num_blocks=60, seed=0, **flags):
        self.config = config = EngineArgs(
            model=model,
            skip_tokenizer_init=True,
            enforce_eager=True,
            max_model_len=MAX_LEN,
            max_num_seqs=8,
            max_num_batched_tokens=96,
            block_size=BLOCK,
            num_gpu_blocks_override=num_blocks,
            speculative_config={"method": "ngram", "num_speculative_tokens": drafts}
            if drafts
            else None,
            **flags,
        ).create_engine_config()
        config.scheduler_config.async_scheduling = True
        config.cache_config.kv_cache_layout = layout
        config.cache_config.mamba_block_size = BLOCK
        config.cache_config.num_gpu_blocks = num_blocks
        layers = [layers_of(kinds, drafts)] * config.parallel_config.world_size
        groups = get_global_kv_cache_groups(config, layers)
        self._plan, (self.kv_cache_config, *_) = plan_kv_cache(
            config, layers, [1 << 30] * len(layers), groups
        )
        self.random = random.Random(seed)
        self.seen = Counter()
        self._prompts = [[self._token() for _ in range(MAX_LEN)] for _ in range(4)]

    def start(self, scheduler_class):
        block_size, hash_block_size = resolve_kv_cache_block_sizes(self._plan, self.config)
        init_none_hash(sha256)
        self._hasher = get_request_block_hasher(hash_block_size, sha256, 0)
        self.scheduler = scheduler_class(
            self.config,
            self._plan,
            StructuredOutputManager(self.config),
            block_size=block_size,
            hash_block_size=hash_block_size,
        )
        self._in_flight = deque()
        self.tokens = {}
        """Each request's tokens as its worker knows them, which is ahead of the scheduler."""
        self.computed = {}
        """The exact counts. With drafts in flight, the scheduler has only upper bounds."""

    def _token(self):
        return self.random.randrange(1, 500)

    def add_request(self, prompt, max_tokens):
        self.seen["requests"] += 1
        params = SamplingParams(max_tokens=max_tokens, stop_token_ids=[END])
        id_ = f"request {self.seen['requests']}"
        self.scheduler.add_request(Request(id_, prompt, params, None, block_hasher=self._hasher))

    def _arrive_and_abort(self):
        scheduler, rng = self.scheduler, self.random
        if len(scheduler.waiting) < 2 and rng.random() < 0.3:
            prompt = rng.choice(self._prompts)[
                : 1 if rng.random() < 0.1 else rng.randrange(120) + 1
            ]
            prompt += [self._token() for _ in range(rng.choice((0, 3, 40)))]
            self.add_request(prompt, max_tokens=rng.randrange(1, 90))
        if scheduler.running and rng.random() < 0.01:
            victim = rng.choice(scheduler.running).request_id
            scheduler.finish_requests(victim, RequestStatus.FINISHED_ABORTED)

    def schedule(self):
        """The next output. As in vLLM's engine, the one before it has no result yet."""
        if len(self._in_flight) == 2:
            self.scheduler.update_from_output(*self._in_flight.popleft())
        self._arrive_and_abort()
        output = self.scheduler.schedule()
        for new in output.scheduled_new_reqs:
            self.tokens[new.req_id] = list(new.prefill_token_ids)
            self.computed[new.req_id] = new.num_computed_tokens
            self.seen["hits"] += new.num_computed_tokens > 0
        self.seen["preemptions"] += len(output.preempted_req_ids)
        self.seen["drafts"] += len(output.scheduled_spec_decode_tokens)
        self.seen["zeroed"] += len(output.new_block_ids_to_zero or ())
        self.seen["copies"] += len(output.kv_cache_block_copies or ())
        return output

    def sample(self, output):
        """Makes up the output's result. Returns 1 + the drafts accepted, for each request."""
        accepted, samples = {}, []
        admitted = {new.req_id for new in output.scheduled_new_reqs}
        for id_, count in output.num_scheduled_tokens.items():
            drafts = len(output.scheduled_spec_decode_tokens.get(id_, ()))
            is_padded = id_ in admitted  # Its drafts are placeholders.
            accepted[id_] = 1 if is_padded else self.random.randint(1, 1 + drafts)
            self.computed[id_] += count - drafts + accepted[id_] - 1
            new = [
                END if self.random.random() < 0.01 else self._token()
                for _ in range(self.computed[id_] + 1 - len(self.tokens[id_]))
            ]
            self.tokens[id_] += new
            samples.append(new)
        self._in_flight.append((output, ModelRunnerOutput(list(accepted), samples)))
        return accepted
