"""Defaults, refusals and sizes."""

import contextlib
import random
import subprocess
import sys

import pytest
from google.protobuf import text_format

from kvkeeper.config import geometry
from kvkeeper.config.resolve import resolve
from kvkeeper.config.segments import block_segments
from kvkeeper.config.sizes import format_size, parse_size
from kvkeeper.v1 import config_pb2 as pb
from kvkeeper.v1.errors import InvalidArgument, ResourceExhausted

HYBRID = """
num_blocks: 8 max_model_len: 100 max_drafts: 2
groups { layers: "a" attention { num_kv_heads: 2 head_size: 8 dtype: "bfloat16" } }
groups { layers: "m" recurrent {
  states { shape: [5, 6] dtype: "bfloat16" kind: STATE_KIND_CONV }
  states { shape: [2, 3] dtype: "float32" kind: STATE_KIND_TEMPORAL }
} }
"""


def hybrid(changes=None):
    """The config above, with the fields at some paths, such as "groups.0.block_size", changed."""
    config = text_format.Parse(HYBRID, pb.CacheConfig())
    for path, value in (changes or {}).items():
        *steps, name = path.split(".")
        message = config
        for step in steps:
            message = message[int(step)] if step.isdigit() else getattr(message, step)
        message.ClearField(name)
        message.MergeFrom(type(message)(**{name: value}))
    return config


def test_every_default_is_filled_in_on_a_copy():
    given = hybrid({"graph_sizes": [8, 2, 8]})
    config = resolve(given)
    attention, recurrent = config.groups
    assert given == hybrid({"graph_sizes": [8, 2, 8]})
    assert (config.max_requests, config.max_batch_tokens) == (256, 8192)
    assert (config.layout, config.graph_sizes) == ("flash_attn_nhd", [2, 8])
    assert config.context_parallel == pb.ContextParallel(
        decode_ranks=1, prefill_ranks=1, interleave=1
    )
    assert config.micro_batching.parts == 1
    assert (attention.backend, attention.attention.kernel_block_size) == ("flash_attn", 16)
    assert (recurrent.backend, recurrent.recurrent.mode) == ("state", pb.STATE_MODE_ALIGNED)
    assert (attention.page_bytes, recurrent.page_bytes, config.arena_bytes) == (1024, 1024, 8192)
    assert recurrent.recurrent.chunk_size == 64
    assert resolve(hybrid({"groups.1.backend": "mamba2"})).groups[1].recurrent.chunk_size == 256
    assert resolve(config) == config


def test_an_encoder_has_no_memory():
    config = resolve(pb.CacheConfig(max_model_len=512))
    assert (config.num_blocks, config.arena_bytes, block_segments(config)) == (1, 0, [])


def test_context_parallelism_widens_attention_blocks_only():
    config = resolve(hybrid({"context_parallel": {"decode_ranks": 2, "prefill_ranks": 2}}))
    assert [geometry.tokens_per_block(config, group) for group in config.groups] == [64, 16]
    assert [geometry.row_width(config, group) for group in config.groups] == [2, 7 + 2]
    config.groups[1].recurrent.mode = pb.STATE_MODE_PER_REQUEST
    assert geometry.row_width(config, config.groups[1]) == 1 + 2


@pytest.mark.parametrize(
    ("path", "value", "named"),
    [
        ("max_model_len", 0, "max_model_len"),
        ("num_blocks", 1, "num_blocks"),
        ("graph_sizes", [0], "graph_sizes"),
        ("graph_sizes", [8193], "graph_sizes"),
        ("layout", "nhd", "layout"),
        ("layout", "vllm_lhbnc", "no recurrent group"),
        ("context_parallel.rank", 1, "context_parallel.rank"),
        ("context_parallel.interleave", 3, "context_parallel.interleave"),
        ("max_drafts", 5, "groups[1].recurrent.states[0].shape"),
        ("groups.0.layers", [], "groups[0].layers"),
        ("groups.1.layers", ["a"], "groups[1].layers"),
        ("groups.0.borrowers", {"b": "m"}, "groups[0].borrowers"),
        ("groups.0.borrowers", {"a": "a"}, "groups[0].borrowers"),
        ("groups.0.attention", None, "groups[0] needs a kind"),
        ("groups.0.page_bytes", 1000, "groups[0].page_bytes"),
        ("groups.1.page_bytes", 512, "groups[0].page_bytes"),
        ("groups.0.page_bytes", 1026, "groups[1].page_bytes"),
        ("groups.0.attention.dtype", "bf16", "groups[0].attention.dtype"),
        ("groups.0.attention.head_size", 0, "groups[0].attention.head_size"),
        ("groups.0.attention.latent", True, "groups[0].attention.num_kv_heads"),
        ("groups.0.attention.kernel_block_size", 5, "groups[0].attention.kernel_block_size"),
        ("groups.1.recurrent.mode", 9, "groups[1].recurrent.mode"),
        ("groups.1.recurrent.states", [], "groups[1].recurrent.states"),
        ("groups.1.recurrent.states.1.kind", 0, "states[1].kind"),
        ("groups.1.recurrent.states.1.shape", [2, 0], "states[1].shape"),
        ("groups.1.recurrent.states.0.shape", [5, 6, 1], "states[0].shape"),
    ],
)
def test_a_bad_field_is_named(path, value, named):
    with pytest.raises(InvalidArgument) as refusal:
        resolve(hybrid({path: value}))
    assert named in str(refusal.value)


@pytest.mark.parametrize(
    ("changes", "limit"),
    [
        ({"num_blocks": 2**26 + 1}, "MAX_BLOCKS"),
        ({"max_requests": 2**20}, "MAX_REQUESTS"),
        ({"groups": [{}] * 65}, "MAX_GROUPS"),
        ({"groups.0.layers": ["x"] * 5000}, "MAX_LAYERS"),
        ({"groups.0.layers": ["é" * 129]}, "MAX_NAME_BYTES"),
        ({"groups.0.page_bytes": 2**63}, "MAX_ARENA_BYTES"),
        ({"groups.1.recurrent.states.1.shape": [2**31] * 7}, "MAX_ARENA_BYTES"),
        ({"context_parallel.decode_ranks": 2**31}, "MAX_CONTEXT_RANKS"),
        (
            {"num_blocks": 2**26, "groups.0.block_size": 32}
            | {"groups.0.attention.kernel_block_size": 1},
            "MAX_KERNEL_BLOCKS",
        ),
    ],
)
def test_a_passed_limit_is_named(changes, limit):
    with pytest.raises(ResourceExhausted, match=f"{limit} ="):
        resolve(hybrid(changes))


def scramble(message, rng):
    """Give one field, at any depth, an awkward value."""
    field = rng.choice(list(message.DESCRIPTOR.fields))
    held = getattr(message, field.name)
    if field.name == "borrowers":
        held[rng.choice("amx")] = rng.choice("amx")
    elif field.message_type and hasattr(held, "add"):
        scramble(rng.choice(held) if held and rng.random() < 0.9 else held.add(), rng)
    elif field.message_type:
        scramble(held, rng)
    else:
        numbers = [0, 1, 2, 3, 16, 48, 1024, 2**16, 2**31 - 1, 2**32 - 1, 2**64 - 1]
        words = ["", "a", "uint8", "float32", "vllm_bhlnc", "flashinfer_hnd"]
        value = rng.choice(words if field.type == field.TYPE_STRING else numbers)
        with contextlib.suppress(ValueError, OverflowError):  # Too large for the field.
            if not hasattr(held, "append"):
                setattr(message, field.name, value)
            elif held and rng.random() < 0.8:
                held[rng.randrange(len(held))] = value
            else:
                held.append(value)


def test_scrambled_configs_are_refused_or_resolve_for_good():
    rng, accepted = random.Random(0), 0
    starts = [hybrid(), resolve(hybrid())]
    for _ in range(1500):
        config = pb.CacheConfig()
        config.CopyFrom(rng.choice(starts))
        for _ in range(rng.randint(1, 3)):
            scramble(rng.choice([config, *config.groups, *config.groups[0].views]), rng)
        try:
            resolved = resolve(config)
        except (InvalidArgument, ResourceExhausted):
            continue
        accepted += 1
        assert resolve(resolved) == resolved
        for part in block_segments(resolved):
            last = (resolved.num_blocks - 1) * part.block_stride
            last += part.offset + (part.lanes - 1) * part.lane_stride
            assert last + part.cell_bytes <= resolved.arena_bytes
    assert 150 < accepted < 1350


@pytest.mark.parametrize(
    ("texts", "size"),
    [
        (["40GiB", "40 gib", " 40Gi ", "40960MiB", "40\u00a0GiB", 40 << 30], 40 << 30),
        (["40GB", "40 GB", "40g", "40.0 GB", "0.04TB", "40000000000", "40000000000 B"], 4 * 10**10),
        (["0.9", ".9", "90%", "90 %", 0.9], 900),
        (["1", "1.0", "100%"], 1000),
    ],
)
def test_sizes_are_read_as_people_type_them(texts, size):
    assert {parse_size(text, free_bytes=1000) for text in texts} == {size}


@pytest.mark.parametrize("text", ["", "GiB", "-1GiB", "1,5GB", "40 gigs", "1.5", "110%", "nan"])
def test_an_unclear_size_is_refused(text):
    with pytest.raises(InvalidArgument, match=repr(text)):
        parse_size(text, free_bytes=1000)


def test_only_a_share_needs_the_free_memory():
    assert parse_size("1KiB", free_bytes=lambda: 1 // 0) == 1024
    with pytest.raises(InvalidArgument, match="free_bytes"):
        parse_size("0.5")


def test_sizes_are_written_in_binary_units():
    sizes = [0, 1023, 1024, 100 << 20, 1536 << 20]
    assert list(map(format_size, sizes)) == ["0 B", "1023 B", "1 KiB", "100 MiB", "1.5 GiB"]


def test_configs_and_plans_import_without_torch_numba_or_transformers():
    code = "import sys, kvkeeper.client.planner, kvkeeper.cli.plan; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "kvkeeper.config.resolve" in loaded
    assert not loaded & {"torch", "numba", "transformers"}
