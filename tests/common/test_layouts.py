"""Views and segments, checked byte by byte."""

import random
from pathlib import Path

import numpy as np
import pytest

from kvkeeper.config.dtypes import item_size
from kvkeeper.config.geometry import kernel_split
from kvkeeper.config.layouts import LAYOUTS
from kvkeeper.config.resolve import resolve
from kvkeeper.config.segments import block_segments, state_segments
from kvkeeper.v1 import config_pb2 as pb
from kvkeeper.v1.errors import InvalidArgument, ResourceExhausted
from tests.replay.layouts import replay_layouts

CONV, TRANSPOSED = pb.STATE_KIND_CONV, pb.STATE_KIND_CONV_TRANSPOSED


def attention(layers, block_size=4, **spec):
    spec = {"num_kv_heads": 2, "head_size": 3, "dtype": "float16"} | spec
    return pb.Group(layers=layers, block_size=block_size, attention=spec)


def recurrent(layers, kind=CONV, channels=5):
    window = [3, channels] if kind == CONV else [channels, 3]
    states = [
        pb.State(shape=window, dtype="bfloat16", kind=kind),
        pb.State(shape=[2, channels], dtype="float32", kind=pb.STATE_KIND_TEMPORAL),
    ]
    return pb.Group(layers=layers, recurrent={"states": states})


def cache(*groups, num_blocks=3, **fields):
    return pb.CacheConfig(num_blocks=num_blocks, max_model_len=64, groups=groups, **fields)


def addresses(view):
    """The address of every byte, as [block, *other axes, byte]."""
    item = item_size(view.dtype)
    grid = np.indices([*view.shape, item])
    found = view.offset + np.tensordot([*(s * item for s in view.strides), 1], grid, axes=1)
    return np.moveaxis(found, view.block_axis, 0)


def segment_addresses(segment, block):
    """As [row, lane, byte]."""
    row, lane, byte = np.indices([segment.rows, segment.lanes, segment.cell_bytes])
    start = segment.offset + block * segment.block_stride
    return start + row * segment.row_stride + lane * segment.lane_stride + byte


def assert_blocks_own_their_bytes(config):
    owner = np.full(config.arena_bytes, -1)
    for block in range(config.num_blocks):
        for segment in block_segments(config):
            owned = segment_addresses(segment, block).ravel()
            assert (owner[owned] == -1).all()
            assert len(set(owned)) == len(owned)
            owner[owned] = block
    for group in config.groups:
        views = [addresses(view).reshape(config.num_blocks, -1) for view in group.views]
        held = np.concatenate(views, axis=1)
        assert (owner[held] == np.arange(config.num_blocks)[:, None]).all()
        assert np.unique(held).size == held.size


def test_a_workers_tensors_equal_those_that_vllm_made(client):
    pairs = list(replay_layouts(Path(__file__).parents[1] / "traces" / "layouts.json", client))
    assert len(pairs) == 43
    for actual, expected in pairs:
        assert actual == expected


def random_group(rng, index, heads):
    layers = [f"{index}.{layer}" for layer in range(rng.randint(1, 3))]
    if not heads and rng.random() < 0.3:
        return recurrent(layers, rng.choice([CONV, TRANSPOSED]), rng.randint(1, 30))
    latent = not heads and rng.random() < 0.2
    return attention(
        layers,
        block_size=rng.choice([2, 4, 6]),
        kernel_block_size=rng.choice([0, 1, 2]),
        num_kv_heads=1 if latent else heads or rng.randint(1, 3),
        dtype=rng.choice(["float8_e4m3fn", "bfloat16", "float32"]),
        latent=latent,
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_block_id_owns_the_same_bytes_in_every_group(layout):
    rng = random.Random(layout)
    heads = 2 if layout == "vllm_lhbnc" else 0
    for _ in range(12):
        groups = [random_group(rng, index, heads) for index in range(rng.randint(1, 3))]
        config = resolve(cache(*groups, layout=layout))
        assert resolve(config) == config
        assert_blocks_own_their_bytes(config)


@pytest.mark.parametrize("order", ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"])
def test_vllm_orders_are_permutations_of_one_dense_tensor(order):
    group = attention(list("abcde"), head_size=8)
    config = resolve(cache(group, layout=f"vllm_{order.lower()}"))
    lengths = {"L": 5, "B": 3, "H": 2, "N": 4, "C": 2 * 8}
    dense = 2 * np.arange(config.arena_bytes // 2).reshape([lengths[axis] for axis in order])
    layers = np.einsum(f"{order}->LBHNC", dense)
    for view, layer in zip(config.groups[0].views, layers, strict=True):
        assert np.array_equal(addresses(view)[..., 0], layer)


def test_states_and_padded_kernel_blocks_start_on_16_bytes():
    groups = attention(["a", "b"], 6, kernel_block_size=2), recurrent(["m", "n"], channels=21)
    for group in resolve(cache(*groups)).groups:
        for view in group.views:
            starts = addresses(view).reshape(view.shape[view.block_axis], -1)[:, 0]
            assert not (starts % 16).any()


def test_a_dense_models_block_is_one_segment():
    config = resolve(cache(attention([str(i) for i in range(80)]), num_blocks=16))
    [segment] = block_segments(config)
    assert (segment.cell_bytes, segment.lanes) == (4 * 2 * 3 * 2, 2 * 80)


@pytest.mark.parametrize("kind", [CONV, TRANSPOSED])
def test_state_segments_follow_the_rows_of_their_views(kind):
    config = resolve(cache(attention(["a"]), recurrent(["m", "n"], kind)))
    segments, views = state_segments(config, 1), config.groups[1].views
    assert [segment.is_window for segment in segments] == [True, False] * 2
    assert segments[0].lanes == (1 if kind == CONV else 5)
    for segment, view in zip(segments, views, strict=True):
        expected = addresses(view)[2]
        if segment.is_window and kind == TRANSPOSED:
            expected = expected.swapaxes(0, 1)
        assert segment.rows == (3 if segment.is_window else 1)
        assert np.array_equal(segment_addresses(segment, 2).ravel(), expected.ravel())


def stated(group, index, **changes):
    """A hybrid whose views are stated, with one of them changed."""
    config = resolve(cache(attention(["a", "b"]), recurrent(["m"])))
    config.arena_bytes *= 4
    view = config.groups[group].views[index]
    for name in changes:
        view.ClearField(name)
    view.MergeFrom(pb.View(**changes))
    return config


@pytest.mark.parametrize(
    ("group", "index", "changes", "cause"),
    [
        (0, 1, {"offset": 4000}, "past arena_bytes"),
        (0, 1, {"offset": 513}, "offset"),
        (0, 1, {"offset": 0}, "overlaps"),
        (0, 1, {"strides": [24, 48, 0, 3, 1]}, "overlaps itself"),
        (0, 1, {"strides": [24, 0, 6, 3, 1]}, "two block ids"),
        (0, 0, {"strides": [72, 24, 6, 3, 1]}, "two block ids"),  # All keys first, over states.
        (0, 0, {"shape": [2, 4, 4, 2, 3]}, "4 blocks"),
        (0, 0, {"shape": [2, 3, 4, 1, 3]}, "bytes per kernel block"),
        (0, 0, {"strides": [1]}, "strides"),
        (0, 0, {"block_axis": 5}, "block_axis"),
        (0, 0, {"dtype": "bfloat16"}, "dtype"),
        (1, 0, {"shape": [3, 5, 3]}, "its state is"),
        (1, 1, {"offset": 60}, "two block ids"),
        (1, 1, {"strides": [24, 6, 1]}, "unbroken"),
    ],
)
def test_a_bad_stated_view_is_named(group, index, changes, cause):
    with pytest.raises(InvalidArgument, match=cause) as refusal:
        resolve(stated(group, index, **changes))
    assert f"groups[{group}].views[{index}]" in str(refusal.value)


def test_views_are_stated_in_all_groups_or_none():
    config = stated(0, 0)
    del config.groups[1].views[:]
    with pytest.raises(InvalidArgument, match=r"groups\[1\].views has 0"):
        resolve(config)


def test_a_view_of_countless_pieces_is_refused_before_they_are_listed():
    group = attention(["a"], 1, num_kv_heads=1, head_size=2**30, dtype="uint8")
    group.views.add(dtype="uint8", shape=[3, 2**31], strides=[2**32, 2])
    with pytest.raises(ResourceExhausted, match="MAX_BLOCK_PIECES"):
        resolve(cache(group, arena_bytes=2**34))


def test_whatever_stated_views_are_accepted_keep_blocks_apart():
    rng, accepted = random.Random(0), 0
    for _ in range(1200):
        groups = [
            attention([name], 2, kernel_block_size=rng.choice([1, 2]), num_kv_heads=1, head_size=1)
            for name in "ab"
        ]
        for group in groups:
            split = kernel_split(group)
            group.views.add(
                dtype="float16",
                shape=[3 * split, 2, 2 // split],
                strides=[rng.choice([2, 4, 8]) // split, *rng.choices([0, 1, 2, 3, 12, 24], k=2)],
                offset=rng.choice([0, 0, 2, 8, 48, 96]),
            )
        try:
            config = resolve(cache(*groups, arena_bytes=192))
        except InvalidArgument:
            continue
        accepted += 1
        assert_blocks_own_their_bytes(config)
    assert accepted > 40
