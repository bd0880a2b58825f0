"""Attention computed from the cache's tensors and frames equals dense attention."""

import subprocess
import sys
import uuid
from importlib.util import find_spec

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

from kvkeeper.client import Ranks, Step
from kvkeeper.config.layouts import LAYOUTS
from tests.replay.stage import ROOT
from tests.support import attention as reading
from tests.support.attention import HEADS, KV_HEADS, LAYER, STEPS, Model
from tests.support.harness import attention, config

EXACT, HALF_PRECISION, WRONG = 1e-4, 1e-2, 0.1
READERS = {"flash_attn": reading.read_as_flash_attention, "flashinfer": reading.read_as_flashinfer}


def cache(backend="", window=0, block_size=32, spec=(), **fields):
    spec = {"num_kv_heads": KV_HEADS, "head_size": 16, "kernel_block_size": 16} | dict(spec)
    limits = {
        "max_requests": 4,
        "max_batch_tokens": 48,
        "max_model_len": 96,
        "graph_sizes": [4, 48],
    }
    return config(attention([LAYER], block_size, backend, window=window, **spec), **limits | fields)


def worst_error(rig, read):
    model, errors = Model(rig.worker), []
    for step in STEPS:
        with rig.step(step) as frame:
            outputs = [
                read(model, model.write(part, step), part[LAYER])[: part.num_tokens]
                for part in frame.parts
            ]
            errors.append(model.error(torch.cat(outputs), frame, step))
    return torch.stack(errors).max()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("backend", "window"), [("flash_attn", 0), ("flashinfer", 20)])
def test_a_kernels_convention_gives_dense_attention_in_every_layout(rig, backend, window, layout):
    assert worst_error(rig(cache(backend, window, layout=layout)), READERS[backend]) < EXACT


@pytest.mark.parametrize("parts", [2, 3])
@pytest.mark.parametrize(("backend", "window"), [("flash_attn", 20), ("flashinfer", 0)])
def test_micro_batches_give_the_whole_batchs_attention(rig, backend, window, parts):
    split, sizes = rig(cache(backend, window, micro_batching={"parts": parts})), []

    def read(model, queries, metadata):
        sizes.append(metadata.num_tokens)
        return READERS[backend](model, queries, metadata)

    assert worst_error(split, read) < EXACT
    assert sizes[:parts] == {2: [24, 21], 3: [16, 16, 13]}[parts]


@pytest.fixture(scope="module")
def read_with_flex():
    """Compiled: eager FlexAttention ignores the lists of pages. All calls have one shape."""
    # Probing the CPU and precompiling headers would each take longer than the one kernel.
    options = {"cpp.vec_isa_ok": True, "cpp_cache_precompile_headers": False, "compile_threads": 1}
    compiled = torch.compile(flex_attention, dynamic=False, options=options)

    def read(model, queries, metadata):
        pools = (pool.flatten(0, 1) for pool in (model.keys, model.values))
        qkv = (tensor.transpose(0, 1)[None] for tensor in (queries, *pools))
        options = {"block_mask": metadata.block_mask, "kernel_options": metadata.kernel_options}
        return compiled(*qkv, enable_gqa=True, **options)[0].transpose(0, 1)

    return read


FLEX = cache("flex", window=36, graph_sizes=[48])


def test_flex_attention_gives_dense_attention(rig, read_with_flex):
    assert worst_error(rig(FLEX), read_with_flex) < EXACT


@pytest.mark.parametrize("table", ["kv_indices", "block_table"])
def test_flex_attention_goes_wrong_with_a_corrupted_table(rig, read_with_flex, table):
    def read(model, queries, metadata):
        holder = metadata.block_mask if table == "kv_indices" else metadata
        entries = getattr(holder, table)
        entries[(0,) * entries.dim()] = 100
        return read_with_flex(model, queries, metadata)

    assert not worst_error(rig(FLEX), read) < WRONG


def test_flex_attention_reads_one_block_at_different_indices_of_two_requests(rig, read_with_flex):
    flex = rig(FLEX)
    model = Model(flex.worker)
    model.vectors["c"][32:64] = model.vectors["a"][:32]
    model.vectors["c"][:32] = model.vectors["b"][:32]
    for step in (
        Step({"b": 32}, admit={"b": 0}, blocks={"b": [[3]]}),
        Step({"a": 32}, admit={"a": 0}, blocks={"a": [[7]]}),
        Step({"a": 2, "c": 2}, admit={"c": 64}, blocks={"a": [[8]], "c": [[3, 7, 9]]}),
    ):
        with flex.step(step) as frame:
            output = read_with_flex(model, model.write(frame, step), frame[LAYER])
            assert model.error(output, frame, step) < EXACT


def test_two_context_parallel_ranks_merge_to_dense_attention(client, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    names, file = [uuid.uuid4().hex for _ in range(2)], tmp_path / "ranks"
    for rank, name in enumerate(names):
        ranks = {"decode_ranks": 2, "rank": rank, "interleave": 4}
        spec = {"kernel_block_size": 8}
        client.create_cache(name, cache("", 36, 16, spec, context_parallel=ranks))
    command = sys.executable, "-m", "tests.support.attention", client.address, names[1], file
    with (
        subprocess.Popen(command, cwd=ROOT) as second,
        client.worker(names[0]) as first,
        Ranks([client.scheduler(name) for name in names]) as scheduler,
    ):
        pending = [scheduler.submit(step) for step in STEPS]
        shares, merged = torch.tensor(list(reading.run_rank(first, file))).T
        pending[-1].result()
    for name in names:
        client.delete_cache(name)
    assert merged.max() < EXACT
    assert shares.min() > WRONG
    assert second.returncode == 0


def on_gpu(*packages):
    present = torch.cuda.is_available() and any(map(find_spec, packages))
    skip = pytest.mark.skipif(not present, reason=f"needs a GPU and {' or '.join(packages)}")
    return lambda test: pytest.mark.gpu(skip(test))


HALF = {"dtype": "float16", "head_size": 128}


@on_gpu("vllm")
@pytest.mark.parametrize("layout", ["flash_attn_nhd", "flash_attn_hnd"])
@pytest.mark.parametrize("window", [0, 20])
def test_the_real_flash_attention_gives_dense_attention(rig, layout, window):
    """vLLM's build: the one that takes pages of 16 tokens and `seqused_k`."""
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    def read(model, queries, metadata):
        names = "cu_seqlens_q seqused_k max_seqlen_q max_seqlen_k block_table window_size"
        arguments = {name: getattr(metadata, name) for name in names.split()}
        return flash_attn_varlen_func(queries, model.keys, model.values, causal=True, **arguments)

    assert worst_error(rig(cache("", window, spec=HALF, layout=layout)), read) < HALF_PRECISION


@on_gpu("flashinfer")
@pytest.mark.parametrize("order", ["NHD", "HND"])
@pytest.mark.parametrize("window", [0, 20])
def test_the_real_flashinfer_gives_dense_attention(rig, order, window):
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper, BatchPrefillWithPagedKVCacheWrapper

    def read(model, queries, metadata):
        pool, outputs = model.worker.kv[LAYER], []
        pool = pool if order == "NHD" else pool.transpose(2, 3)
        sizes, options = (HEADS, KV_HEADS, 128, 16), {"window_left": metadata.window_left}
        if phase := metadata.decodes:
            wrapper = BatchDecodeWithPagedKVCacheWrapper(metadata.workspace, order)
            wrapper.plan(*metadata.decode_plan[1:], *sizes, **options)
            outputs.append(wrapper.run(queries[phase.tokens], pool))
        if phase := metadata.prefills:
            wrapper = BatchPrefillWithPagedKVCacheWrapper(metadata.workspace, order)
            wrapper.plan(*metadata.prefill_plan, *sizes, causal=True, **options)
            outputs.append(wrapper.run(queries[phase.tokens], pool))
        return torch.cat(outputs)

    paged = cache("flashinfer", window, spec=HALF, layout=f"flashinfer_{order.lower()}")
    assert worst_error(rig(paged), read) < HALF_PRECISION
