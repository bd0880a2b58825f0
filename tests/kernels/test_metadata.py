"""What a frame holds, in the form that its consumers take."""

import copy
import gc
import weakref

import pytest
import torch

from kvkeeper.client import Embedding, Step
from kvkeeper.v1.errors import InvalidArgument
from tests.support.harness import attention, config, new_request, recurrent


def batch(shape, blocks_each=(2,), **fields):
    """Admits and runs requests given as {id: (computed, new tokens)}, on blocks 1, 2, 3 and on."""
    ids = iter(range(1, 64))
    return Step(
        {id_: new for id_, (_, new) in shape.items()},
        admit={id_: computed for id_, (computed, _) in shape.items()},
        blocks={id_: [[next(ids) for _ in range(n)] for n in blocks_each] for id_ in shape},
        **fields,
    )


def test_slots_are_aligned_int64_and_indices_are_int32(rig):
    groups = attention(["one"]), attention(["two"]), recurrent()
    cache = rig(config(*groups, max_batch_tokens=7, micro_batching={"parts": 2}))
    with cache.step(new_request("a", 4, [1], [2], [3])) as frame:
        for part in (frame, *frame.parts):
            for layer in (part["one"], part["two"]):
                assert layer.slot_mapping.dtype == torch.int64
                assert layer.slot_mapping.data_ptr() % 128 == 0
                assert layer.block_table.dtype == torch.int32
            assert part["mixer"].state_indices.dtype == torch.int32
            assert part["mixer"].has_initial_state.dtype == torch.bool
            assert part.positions.device == cache.worker.device
            assert part.query_start_loc_host.device.type == "cpu"


def test_flash_attention_gets_its_varlen_arguments(rig):
    sliding = rig(config(attention(window=40), max_model_len=48))
    with sliding.step(batch({"a": (3, 20), "b": (30, 1)})) as frame:
        metadata = frame["attn"]
        tensors = metadata.cu_seqlens_q, metadata.seqused_k, metadata.block_table
        assert [t.tolist() for t in tensors] == [[0, 1, 21], [31, 23], [[3, 4, 0], [1, 2, 0]]]
        assert all(t.dtype == torch.int32 and t.is_contiguous() for t in tensors)
        maxima = metadata.max_seqlen_q, metadata.max_seqlen_k
        assert (maxima, set(map(type, maxima))) == ((20, 31), {int})
        assert metadata.window_size == (39, 0)


def test_flashinfer_can_plan_from_host_tensors(rig):
    paged = rig(config(attention(backend="flashinfer")))
    with paged.step(batch({"a": (15, 1), "b": (16, 1)}, padded_requests=3)) as frame:
        qo_indptr, indptr, indices, last_page_len = frame["attn"].decode_plan
        assert (indptr.tolist(), last_page_len.tolist()) == ([0, 1, 3, 3], [16, 1, 0])
        assert (qo_indptr.tolist(), indices.tolist()) == ([0, 1, 2, 2], [1, 3, 4])
        assert {t.device.type for t in (qo_indptr, indptr, last_page_len)} == {"cpu"}
        assert indices.device == paged.worker.device


def test_one_workspace_serves_all_flashinfer_groups(rig):
    groups = (attention([name], backend="flashinfer") for name in ("one", "two"))
    paged = rig(config(*groups))
    dummy = paged.worker.dummy_frame(1, 1)
    with paged.step(new_request("a", 1, [1], [2])) as frame:
        assert frame["one"].workspace is frame["two"].workspace is dummy["one"].workspace


def test_mamba2_gets_decodes_first_and_chunks_at_absolute_multiples(rig):
    group = recurrent(block_size=32, backend="mamba2", drafts=1, chunk_size=8)
    step = batch({"a": (5, 12), "b": (9, 2), "c": (0, 2)}, drafts={"b": 1})
    with rig(config(group, max_drafts=1)).step(step, accepted=[1, 1, 1]) as frame:
        metadata = frame["mixer"]
        assert metadata.decode_state_indices.tolist() == [[3, 4]]
        assert metadata.prefill_state_indices.tolist() == [1, 5]
        assert metadata.has_initial_states.tolist() == [True, False]
        assert metadata.cu_chunk_seqlens.tolist() == [0, 3, 11, 12, 14]
        assert metadata.seq_idx.tolist() == [0, 0, 0, 1]
        assert metadata.last_chunk_indices.tolist() == [2, 3]


def test_gated_delta_net_gets_speculative_rows_apart_and_chunks_within_the_query(rig):
    group = recurrent(block_size=256, backend="gdn", drafts=1)
    step = batch({"a": (60, 70), "b": (9, 2), "c": (0, 64), "d": (4, 1)}, drafts={"b": 1})
    with rig(config(group, max_drafts=1)).step(step, accepted=[1] * 4) as frame:
        metadata = frame["mixer"]
        assert metadata.spec_query_start_loc.tolist() == [0, 2, 3]
        assert metadata.spec_state_indices.tolist() == [[3, 4], [7, 8]]
        assert metadata.non_spec_query_start_loc.tolist() == [0, 70, 134]
        assert metadata.non_spec_state_indices.tolist() == [1, 5]
        assert metadata.chunk_indices.tolist() == [[0, 0], [0, 1], [1, 0]]
        assert metadata.chunk_offsets.tolist() == [0, 2, 3]


def test_a_model_without_attention_has_no_tables_or_slots(rig):
    states = rig(config(recurrent()))
    with states.step(new_request("a", 3, [1])) as frame:
        assert not hasattr(frame["mixer"], "block_table")
        assert not hasattr(frame["mixer"], "slot_mapping")
    assert not states.worker.kv


def test_a_cache_without_groups_has_the_full_batch_metadata_and_ignores_copies(rig):
    encoder = rig(config(num_blocks=0))
    embeddings = [Embedding("a", 0, 3), Embedding("b", 7, 1)]
    step = batch({"a": (2, 4), "b": (7, 1)}, (), embeddings=embeddings, copies=[(1, 2)], zero=[3])
    with encoder.step(step) as frame:
        assert (frame.num_prefills, frame.num_prefill_tokens, frame.num_decode_tokens) == (1, 4, 1)
        assert frame.seq_start_loc.tolist() == [0, 8, 14]
        assert (frame.decodes.max_seq_len, frame.prefills.max_seq_len) == (8, 6)
        assert frame.prefills.query_start_loc.tolist() == [0, 4]
        assert frame.token_order.tolist() == [4, 0, 1, 2, 3]
        assert frame.embedding_targets.tolist() == [1, 0]
        assert frame.embedding_sources.tolist() == [2, 3]
    assert not len(encoder.worker.arena)


def test_a_caller_may_set_the_batch_order_and_rows_stay(rig):
    dense = rig(config(attention()))
    with dense.step(batch({"a": (0, 4), "b": (7, 1)}, keep_order=True)) as frame:
        assert (frame.seq_lens.tolist(), frame.num_decodes) == ([4, 8], 0)
        rows = frame.rows.tolist()
    with dense.step(Step({"b": 1, "a": 1}, keep_order=True)) as frame:
        assert (frame.seq_lens.tolist(), frame.rows.tolist()) == ([9, 5], rows[::-1])


def test_a_borrowing_layer_gets_its_lenders_metadata(rig):
    group = attention()
    group.borrowers["late"] = "attn"
    with rig(config(group)).step(new_request("a", 1, [1])) as frame:
        assert frame["late"] is frame["attn"]


def test_with_cuda_graphs_every_frame_and_part_has_the_dummys_addresses(rig):
    def addresses(frame):
        tensors = ((p.seq_lens, p["attn"].block_table, p.positions) for p in (frame, *frame.parts))
        return [tensor.data_ptr() for each in tensors for tensor in each]

    fixed = rig(config(attention(), micro_batching={"parts": 2}), cuda_graphs=True)
    dummy = fixed.worker.dummy_frame(2, 4)
    captured, slots = addresses(dummy), dummy.parts[1]["attn"].slot_mapping
    assert slots.tolist() == [-1, -1]
    pending = [fixed.scheduler.submit(new_request(str(b), 4, [b])) for b in (1, 2, 3)]
    for block in (1, 2, 3):
        frame = fixed.worker.next_frame(timeout=10)
        assert addresses(frame) == captured
        assert slots.tolist() == [16 * block + 2, 16 * block + 3]
        frame.done()
    pending[-1].result()


def test_accepted_counts_may_be_a_padded_tensor(rig):
    dense = rig(config(attention(), max_drafts=2, graph_sizes=[8]))
    step = batch({"a": (0, 4), "b": (7, 3)}, drafts={"a": 1, "b": 2})
    counts = torch.tensor([3, 1, 0, 0, 0, 0, 0, 0], device=dense.worker.device)
    assert dense.run(step, counts).accepted == {"a": 1, "b": 3}


def test_late_padding_must_hold_the_batch_and_fit_the_cache(rig):
    with rig(config(attention())).step(new_request("a", 4, [1])) as frame:
        assert frame.padded(2, 5)["attn"].slot_mapping.tolist() == [16, 17, 18, 19, -1]
        for sizes in (1, 3), (9, 4), (1, 257):
            with pytest.raises(InvalidArgument, match="must be from"):
                frame.padded(*sizes)


def test_a_reused_frame_follows_each_batch_whether_its_shape_changes_or_not(rig):
    cache, seen, frames = rig(config(attention(), micro_batching={"parts": 2})), [], set()
    cache.run(batch({"a": (0, 3), "b": (0, 5)}))
    for tokens in {"a": 1, "b": 1}, {"a": 1, "b": 1}, {"a": 2}, {"a": 1, "b": 1}:
        with cache.step(Step(tokens, split_points=[1])) as frame:
            frames.add(id(frame))
            layer, last = frame["attn"], frame.parts[-1]
            seen.append((layer.max_seq_len, len(layer.block_table), frame.positions.tolist()))
            assert last.num_decodes == len(tokens) - 1
            assert frame.padded(4, 6)["attn"].slot_mapping.tolist()[2:] == [-1] * 4
            assert len(layer.slot_mapping) == len(copy.copy(frame).token_order) == 2
    assert seen == [(6, 2, [3, 5]), (7, 2, [4, 6]), (7, 1, [5, 6]), (8, 2, [7, 7])]
    assert len(frames) == 1


def test_closing_a_worker_lets_go_of_its_frames_without_a_collection(rig):
    cache = rig(config(attention()))
    with cache.step(new_request("a", 3, [1])) as frame:
        views = [weakref.ref(frame.positions), weakref.ref(frame["attn"].block_table)]
    gc.disable()
    try:
        del frame
        cache.worker.close()
        assert [view() for view in views] == [None, None]
    finally:
        gc.enable()
