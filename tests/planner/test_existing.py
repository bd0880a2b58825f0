"""An engine that plans its cache again, with other session settings, keeps its blocks."""

import pytest

from kvkeeper.client import IndexEntry
from kvkeeper.client.planner import existing_config, plan
from kvkeeper.v1.errors import AlreadyExists
from tests.planner.support import model
from tests.support.harness import new_request

SMALL = {"max_requests": 4, "max_batch_tokens": 64, "max_model_len": 256}
OTHER_SETTINGS = [
    {"max_requests": 1024, "max_batch_tokens": 16384, "graph_sizes": [8, 64]},
    {"max_model_len": 12},
    {"max_model_len": 512},
    {"backend": "flashinfer", "state_backend": "state", "micro_batches": 2},
    {"backend": "flex"},
]
LONGROPE = {"rope_scaling": {"type": "longrope", "original_max_position_embeddings": 128}}


def blocks_of(config):
    """Where each layer's blocks lie, and whose they are."""
    groups = [(g.layers, g.block_size, g.attention, g.page_bytes, g.views) for g in config.groups]
    return config.model_fingerprint, config.num_blocks, config.layout, config.arena_bytes, groups


@pytest.mark.parametrize("name", ["gemma-3-27b", "qwen3-next-80b", "mamba2-codestral-7b"])
def test_an_existing_cache_settles_all_that_the_settings_would_change(name):
    first = plan(model(name), "8GiB").config
    afresh = [plan(model(name), "8GiB", **other).config for other in OTHER_SETTINGS]
    assert any(blocks_of(config) != blocks_of(first) for config in afresh)
    for other in OTHER_SETTINGS:
        again = plan(model(name), "8GiB", existing=first, **other).config
        assert blocks_of(again) == blocks_of(first)
        assert again.max_model_len == other.get("max_model_len", first.max_model_len)


def test_what_is_asked_for_wins_over_the_existing_cache():
    llama = model("llama-3.1-8b")
    first = plan(llama, "1GiB").config
    asked = {"num_blocks": 9, "block_size": 8, "layout": "flash_attn_hnd"}
    assert plan(llama, existing=first, **asked) == plan(llama, **asked)
    other_model = model("qwen3-next-80b")
    assert plan(other_model, "1GiB", existing=first) == plan(other_model, "1GiB")


@pytest.mark.parametrize("fingerprint", ["", "given"])
@pytest.mark.parametrize(
    ("rope", "is_kept"),
    [
        ({"rope_scaling": None}, True),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, True),
        ({"rope_parameters": {"full_attention": {"rope_type": "linear"}}}, True),
        (LONGROPE, False),
        ({"rope_parameters": {"rope_type": "dynamic"}}, False),
        ({"rope_parameters": {"full_attention": {"rope_type": "unheard-of"}}}, False),
    ],
)
def test_the_fingerprint_covers_a_length_that_rope_depends_on(rope, is_kept, fingerprint):
    short, long = (
        plan(model("llama-3.1-8b", **rope), num_blocks=2, max_model_len=n, fingerprint=fingerprint)
        for n in (128, 256)
    )
    assert (short.config.model_fingerprint == long.config.model_fingerprint) == is_kept


def test_a_server_keeps_the_blocks_unless_rope_changes(client, rig):
    values = model("llama-3.1-8b", num_hidden_layers=1, **LONGROPE)
    assert existing_config(client, "absent") is None
    ours, entry = rig(plan(values, "4MiB", **SMALL).config), IndexEntry(0, 1, 16, bytes(32))
    ours.run(new_request("a", 16, [1], publish=[entry]))

    existing = existing_config(client, ours.name)
    larger = plan(values, "4MiB", existing=existing, **SMALL | {"max_requests": 64})
    assert client.configure_cache(ours.name, larger.config).config.max_requests == 64
    assert list(client.index(ours.name)) == [entry]
    shorter = plan(values, num_blocks=existing.num_blocks, **SMALL | {"max_model_len": 128})
    with pytest.raises(AlreadyExists, match="model_fingerprint"):
        client.configure_cache(ours.name, shorter.config)
