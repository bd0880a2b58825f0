"""Models from transformers give the same tokens on a real cache as in `generate`."""

import json
import threading
import time

import pytest
import torch

from kvkeeper.client.batcher import Batcher, drive
from kvkeeper.client.step import Embedding
from kvkeeper.demo.options import Attachment
from kvkeeper.demo.peers import Peers
from kvkeeper.demo.worker import serve
from kvkeeper.v1.errors import FailedPrecondition
from tests.support.harness import attention, config, new_request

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
    settings = transformers.AutoConfig.for_model(kind, **values)
    model = transformers.AutoModelForCausalLM.from_config(settings).eval().requires_grad_(False)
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
        batcher = Batcher(
            scheduler.config,
            scheduler.index(),
            drafter=lambda _, most: [0] * most,
            reads_ahead=False,
        )
        requests = [batcher.add(str(i), prompt, NEW_TOKENS) for i, prompt in enumerate(prompts)]
        steps = drive(
            batcher, scheduler, lambda work: Attachment(0, work).encode(), json.loads, ahead=1
        )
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


def stated(**spec):
    """A cache for two attention layers, as it is stated for a model that the planner lacks."""
    spec = {"num_kv_heads": 2, "head_size": 8} | spec
    return config(attention(["layers.0", "layers.1"], 8, **spec), max_model_len=64)


@pytest.mark.parametrize("kept", [0, 20])
def test_a_window_is_applied_on_a_cache_that_keeps_more(rig, kept):
    model = tiny("cohere2", **ATTENTION, sliding_window=12, eos_token_id=None)
    outputs, _ = Engine(rig(stated(window=kept)), model).run(PROMPTS[:1])
    assert outputs == [generated(model, PROMPTS[0])]


@pytest.mark.parametrize(("kv_dtype", "tolerance"), [("fp64", 1e-4), ("bf16", 0.05), ("fp8", 0.5)])
def test_keys_and_values_are_rounded_to_the_caches_dtype(rig, kv_dtype, tolerance):
    model = tiny("llama", **ATTENTION)
    cache, tokens = rig(planned(model, kv_dtype=kv_dtype)), torch.tensor([3, 1, 4, 1, 5])
    forward = FrameModel(model, cache.worker)
    with cache.step(new_request("a", 5, [1])) as frame:
        logits = forward(tokens, frame)
    expected = model(tokens[None]).logits[0]
    assert (logits - expected).norm() < tolerance * expected.norm()


def test_keys_too_large_for_the_caches_dtype_saturate(rig):
    model = tiny("llama", **ATTENTION)
    model.model.layers[0].self_attn.k_proj.weight *= 1e5
    cache = rig(planned(model, kv_dtype="fp16"))
    forward = FrameModel(model, cache.worker)
    with cache.step(new_request("a", 3, [1])) as frame:
        assert forward(torch.tensor([3, 1, 4]), frame).isfinite().all()


@pytest.mark.parametrize(
    ("kind", "values", "options", "message"),
    [
        ("mamba", {}, {}, "several tokens"),
        ("gemma2", ATTENTION, {}, "soft-capped"),
        ("qwen2", {}, {"layout": "flashinfer_nhd"}, "flash_attn layout"),
        ("qwen2", {}, {"decode_context_parallel": 2}, "context parallelism"),
        ("qwen2", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}, "rotary"),
        ("mamba2", {}, {"state_mode": "external"}, "external"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(rig, kind, values, options, message):
    model = tiny(kind, **values)
    with pytest.raises(FailedPrecondition, match=message):
        FrameModel(model, rig(planned(model, **options)).worker)


LLAMA4 = {"head_dim": 8, "num_local_experts": 2, "intermediate_size_mlp": 8}


@pytest.mark.parametrize(
    ("kind", "values", "spec", "message"),
    [
        ("llama", {"is_causal": False}, {}, "is_causal"),
        ("llama", {}, {"window": 8}, "sees all tokens, but the cache keeps a window of 8"),
        ("llama", {}, {"head_size": 4}, "2 heads of 4"),
        ("llama", {}, {"dtype": "int8"}, "int8"),
        ("llama", {"sliding_window": 8}, {}, "sliding_window of 8 that its mask lacks"),
        ("llama4_text", LLAMA4, {}, "attn_temperature_tuning"),
        ("llama4_text", LLAMA4 | {"attn_temperature_tuning": False}, {}, "chunked_overlay"),
        ("diffllama", {}, {}, "runs layers.0 twice"),
        ("bloom", {}, {}, "masks in an unknown way"),
    ],
)
def test_a_stated_cache_hides_nothing_that_the_model_asks_for(rig, kind, values, spec, message):
    with pytest.raises(FailedPrecondition, match=message):
        FrameModel(tiny(kind, **ATTENTION, **values), rig(stated(**spec)).worker)


def given(**options):
    return lambda module, arguments, keywords: (arguments, keywords | options)


@pytest.mark.parametrize(
    ("part", "hook", "message"),
    [
        ("model.layers.0.linear_attn", given(reset_every=2), "layers.0 is given reset_every"),
        ("model.layers.1.self_attn", given(position_bias=torch.ones(4)), "given position_bias"),
        ("model.layers.1.self_attn", given(sliding_window=3), "sliding_window of 3"),
        ("model.layers.1.self_attn", given(attention_mask=torch.ones(4, 4)), "built by itself"),
        ("model", given(position_ids=None), "reaches layers.1 depends on a token's place"),
        ("lm_head", lambda _, x, __: ((x[0].cumsum(1),), {}), "reaches the logits depends"),
        (
            "lm_head",
            lambda head, *_: setattr(head, "ran_at", time.time_ns()),
            "change as it runs",
        ),
    ],
)
def test_what_no_known_model_does_is_refused_too(rig, part, hook, message):
    model = tiny("qwen3_next")
    model.get_submodule(part).register_forward_pre_hook(hook, with_kwargs=True)
    with pytest.raises(FailedPrecondition, match=message):
        FrameModel(model, rig(planned(model)).worker)


def test_dropout_is_refused_even_if_it_is_switched_on_later(rig):
    model = tiny("llama", **ATTENTION, attention_dropout=0.1)
    worker = rig(planned(model)).worker
    forward = FrameModel(model, worker)
    model.train()
    with pytest.raises(FailedPrecondition, match=r"dropout: call model\.eval"):
        forward(torch.tensor([1]), worker.dummy_frame(1, 1))


def test_a_step_with_embeddings_is_refused(rig):
    model = tiny("llama", **ATTENTION)
    cache = rig(planned(model))
    forward = FrameModel(model, cache.worker)
    with (
        cache.step(new_request("a", 2, [1], embeddings=[Embedding("a", 0, 1)])) as frame,
        pytest.raises(FailedPrecondition, match="multimodal embeddings"),
    ):
        forward(torch.tensor([1, 2]), frame)


def test_states_of_another_shape_are_refused(rig):
    worker = rig(planned(tiny("mamba2", conv_kernel=3))).worker
    with pytest.raises(FailedPrecondition, match=r"states of layers\.0 are planned for another"):
        FrameModel(tiny("mamba2"), worker)


@pytest.mark.parametrize(("layers", "message"), [(3, "has no layers.2"), (1, "without the cache")])
def test_another_models_cache_is_refused(rig, layers, message):
    worker = rig(planned(tiny("mamba2"))).worker
    model = tiny("mamba2", num_hidden_layers=layers)
    with pytest.raises(FailedPrecondition, match=message):
        FrameModel(model, worker)
