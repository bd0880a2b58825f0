"""Models from transformers give the same tokens on a real cache as in `generate`."""

import json
import threading

import pytest
import torch

from kvkeeper.cli.demo.peers import Peers
from kvkeeper.cli.demo.recipe import Order
from kvkeeper.cli.demo.worker import serve
from kvkeeper.client.batcher import Batcher, drive
from kvkeeper.v1.errors import FailedPrecondition
from tests.harness import new_request

transformers = pytest.importorskip("transformers")

from kvkeeper.integrations.transformers import FrameModel, cache_config  # noqa: E402

COMMON = {"vocab_size": 256, "hidden_size": 32, "num_hidden_layers": 2}
ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 32}
MODELS = {
    "granitemoehybrid": ATTENTION
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 2, "num_experts_per_tok": 1}
    | {"shared_intermediate_size": 32, "mamba_n_heads": 4, "mamba_d_state": 8}
    | {"mamba_chunk_size": 8},
    "qwen3_next": ATTENTION
    | {"full_attention_interval": 2, "head_dim": 8, "num_experts": 2, "num_experts_per_tok": 1}
    | {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"linear_key_head_dim": 6, "linear_value_head_dim": 10},
    "mamba2": {"num_heads": 4, "head_dim": 16, "state_size": 8, "n_groups": 2, "chunk_size": 8},
    "qwen2": ATTENTION | {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1},
}
HYBRIDS = ["granitemoehybrid", "qwen3_next", "mamba2"]
NEW_TOKENS = 10
PREFIX = [7 * i % 61 for i in range(32)]
PROMPTS = [[*PREFIX, 1, 2, 3], [5], [*range(40, 59)]]


def tiny(kind, **values):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    values = COMMON | MODELS.get(kind, {}) | values | {"tie_word_embeddings": False}
    config = transformers.AutoConfig.for_model(kind, **values)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    model.generation_config = transformers.GenerationConfig()
    # With the usual initial weights, a state fades at once and barely reaches the logits.
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.fill_(-4)
        elif name.endswith("dt_bias"):
            weight.zero_()
        elif weight.ndim > 1:
            weight.normal_(std=0.3)
    return model


def planned(model, **options):
    limits = {"max_model_len": 64, "max_requests": 4, "max_batch_tokens": 24}
    return cache_config(model, num_blocks=96, block_size=8, **limits | options)


def generated(model, prompt):
    output = model.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS)
    return output[0, len(prompt) :].tolist()


class Engine:
    """The demo's worker loop in a thread, and a batcher."""

    def __init__(self, rig, model):
        self.scheduler, self.worker = rig.scheduler, rig.worker
        self.forward = FrameModel(model, rig.worker)

    def run(self, prompts):
        """The outputs, and the tokens that came from the prefix cache."""
        scheduler = self.scheduler
        batcher = Batcher(scheduler.config, scheduler.index(), drafter=lambda _, most: [0] * most)
        requests = [batcher.add(str(i), prompt, NEW_TOKENS) for i, prompt in enumerate(prompts)]
        steps = drive(batcher, scheduler, lambda work: Order(0, work).encode(), json.loads, ahead=1)
        driver = threading.Thread(target=list, args=[steps], daemon=True)
        driver.start()
        serve(self._frames(driver), self.forward, Peers(0, 1, None))
        return [request.output for request in requests], batcher.counts.prefix_hit_tokens

    def _frames(self, driver):
        while driver.is_alive():
            try:
                yield self.worker.next_frame(timeout=0.01)
            except TimeoutError:
                continue


@pytest.mark.parametrize(("kind", "drafts"), [*((kind, 0) for kind in MODELS), ("qwen3_next", 2)])
def test_tokens_equal_generates_cold_and_after_a_prefix_hit(rig, kind, drafts):
    model = tiny(kind)
    engine = Engine(rig(planned(model, max_drafts=drafts)), model)
    assert engine.run(PROMPTS) == ([generated(model, prompt) for prompt in PROMPTS], 0)
    other = [*PREFIX, 9, 8]
    assert engine.run([other]) == ([generated(model, other)], len(PREFIX))


@pytest.mark.parametrize("kind", HYBRIDS)
@pytest.mark.parametrize("state", [0, 1], ids=["conv", "temporal"])
def test_the_tokens_after_a_hit_depend_on_the_cached_state(rig, kind, state):
    model = tiny(kind)
    engine = Engine(rig(planned(model)), model)
    cold, _ = engine.run(PROMPTS[:1])
    for entry in engine.scheduler.index():
        for layer in engine.worker.config.groups[entry.group].layers:
            if layer in engine.worker.states:
                engine.worker.states[layer][state][entry.block] = 0
    warm, hit = engine.run(PROMPTS[:1])
    assert hit == len(PREFIX)
    assert warm != cold


def test_a_dummy_frame_writes_nothing(rig):
    model = tiny("qwen3_next")
    worker = rig(planned(model)).worker
    logits = FrameModel(model, worker)(torch.ones(6, dtype=torch.int64), worker.dummy_frame(2, 6))
    assert logits.shape == (6, 256)
    assert not worker.arena.any()


def test_padding_changes_no_logit(rig):
    model = tiny("qwen3_next")
    cache = rig(planned(model, graph_sizes=[8]))
    tokens = torch.tensor([3, 1, 4, 1, 5, 0, 0, 0])
    with cache.step(new_request("a", 5, [1], [2])) as frame:
        assert frame.padded_tokens == 8
        logits = FrameModel(model, cache.worker)(tokens, frame)
    torch.testing.assert_close(logits[:5], model(tokens[None, :5]).logits[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "values", "options", "message"),
    [
        ("mamba", {}, {}, "several tokens"),
        ("gemma2", ATTENTION, {}, "soft-capped"),
        ("qwen2", {}, {"layout": "flashinfer_nhd"}, "flash_attn layout"),
        ("qwen2", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}, "rotary"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(rig, kind, values, options, message):
    model = tiny(kind, **values)
    worker = rig(planned(model, **options)).worker
    with pytest.raises(FailedPrecondition, match=message):
        FrameModel(model, worker)(torch.tensor([1]), worker.dummy_frame(1, 1))


@pytest.mark.parametrize(("layers", "message"), [(3, "has no layers.2"), (1, "without the cache")])
def test_another_models_cache_is_refused(rig, layers, message):
    worker = rig(planned(tiny("mamba2"))).worker
    model = tiny("mamba2", num_hidden_layers=layers)
    with pytest.raises(FailedPrecondition, match=message):
        FrameModel(model, worker)(torch.tensor([1]), worker.dummy_frame(1, 1))
