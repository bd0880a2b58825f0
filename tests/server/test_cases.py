"""Faults that KV-cache managers have had, each with the right value."""

import pytest
import torch

from kvkeeper.client import Step
from kvkeeper.v1.errors import InvalidArgument
from tests.support.harness import attention, config, new_request, recurrent


def test_a_position_past_the_row_never_reaches_the_next_row(rig):
    dense = rig(config(attention(), max_model_len=32))
    dense.run(Step({"a": 16, "b": 1}, admit={"a": 0, "b": 0}, blocks={"a": [[5]], "b": [[9]]}))
    with pytest.raises(InvalidArgument, match=r"'a'.*too few blocks"):
        dense.run(Step({"a": 1}))
    full = rig(config(attention(), max_model_len=16))
    full.run(Step({"a": 16, "b": 1}, admit={"a": 0, "b": 0}, blocks={"a": [[5]], "b": [[9]]}))
    with pytest.raises(InvalidArgument, match=r"'a'.*max_model_len"):
        full.run(Step({"a": 1}))


@pytest.mark.parametrize("successor", ["a", "b"])
def test_a_reused_row_has_no_stale_tail(rig, successor):
    dense = rig(config(attention(), max_requests=1, max_model_len=48))
    dense.run(new_request("a", 40, [7, 8, 9]))
    with dense.step(new_request(successor, 3, [4], release=["a"])) as frame:
        assert frame["attn"].block_table.tolist() == [[4, 0, 0]]


def test_a_manager_block_is_split_into_kernel_blocks(rig):
    split = rig(config(attention(block_size=256, kernel_block_size=128)))
    with split.step(new_request("a", 1, [3], computed=130)) as frame:
        assert frame["attn"].block_table.tolist() == [[6, 7]]
        assert frame["attn"].slot_mapping.tolist() == [898]


def test_a_padded_token_has_no_slot_to_write(rig):
    padded = rig(config(attention(block_size=4), graph_sizes=[2]))
    with padded.step(new_request("a", 1, [1], computed=1)) as frame:
        assert frame["attn"].slot_mapping.tolist() == [5, -1]
    assert not padded.worker.arena.any()


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_padding_is_fresh_after_a_larger_batch(rig, cuda_graphs):
    groups = attention(), recurrent(block_size=8, drafts=1)
    hybrid = rig(config(*groups, max_drafts=1, graph_sizes=[4, 16]), cuda_graphs=cuda_graphs)
    ids = [f"r{i}" for i in range(8)]
    blocks = {id_: ([1 + i], [10 + i, 20 + i]) for i, id_ in enumerate(ids)}
    twos, ones = dict.fromkeys(ids, 2), dict.fromkeys(ids, 1)
    hybrid.run(Step(twos, admit=ones, blocks=blocks, drafts=ones), accepted=[2] * 8)
    hybrid.run(Step(twos, drafts=ones), accepted=[2] * 8)
    with hybrid.step(Step(dict.fromkeys(ids[:3], 1))) as frame:
        assert frame.query_start_loc.tolist() == [0, 1, 2, 3, 3]
        assert frame.seq_lens.tolist() == [6, 6, 6, 0]
        assert frame["attn"].slot_mapping.tolist() == [21, 37, 53, -1]
        assert frame["attn"].block_table[:, 0].tolist() == [1, 2, 3, 0]
        assert frame["mixer"].state_indices[3].tolist() == [0, 0]
        assert frame["mixer"].num_accepted_tokens.tolist() == [2, 2, 2, 1]


def test_a_state_block_is_zeroed_before_attention_of_another_dtype_gets_it(rig):
    hybrid = rig(config(attention(dtype="bfloat16"), recurrent()))
    with hybrid.step(new_request("a", 2, [1], [2])):
        for state in hybrid.worker.states["mixer"]:
            state[2].view(torch.int32)[:] = 0x3F80FFFF  # About 1, and a NaN as bfloat16.
    block = hybrid.worker.kv["attn"][:, 2]
    assert block.isnan().any()
    with hybrid.step(new_request("b", 2, [2], [3], release=["a"])):
        assert not block.any()


def test_blocks_left_of_a_window_read_as_the_null_block(rig):
    sliding = rig(config(attention(window=40), max_model_len=112))
    sliding.run(new_request("a", 100, [1, 2, 3, 4, 5, 6, 7]))
    with sliding.step(Step({"a": 1})) as frame:
        assert frame["attn"].block_table.tolist() == [[0, 0, 0, 4, 5, 6, 7]]


def test_a_first_chunk_of_one_token_is_a_prefill_without_a_state(rig):
    with rig(config(recurrent(backend="mamba2"))).step(new_request("a", 1, [1])) as frame:
        assert (frame.num_decodes, frame.num_prefills) == (0, 1)
        assert frame["mixer"].has_initial_states.tolist() == [False]


def test_a_request_resumed_without_notice_copies_no_old_state(rig):
    states = rig(config(recurrent()))
    states.run(new_request("a", 14, [0, 0, 0, 4]))
    before = states.worker.arena.random_().clone()
    with states.step(new_request("a", 6, [5, 6, 7, 8])) as frame:
        assert frame["mixer"].state_indices.tolist() == [[6]]
        assert torch.equal(states.worker.arena, before)


def test_a_surplus_block_does_not_move_the_state(rig):
    with rig(config(recurrent())).step(new_request("a", 1, [5, 6], computed=2)) as frame:
        assert frame["mixer"].state_indices.tolist() == [[5]]


def test_accepted_drafts_that_fill_a_block_shift_its_window_in_place(rig):
    states = rig(config(recurrent(drafts=2), max_drafts=2))
    conv, temporal = states.worker.states["mixer"]
    with states.step(new_request("a", 3, [1, 2, 3], computed=1, drafts={"a": 2}), [3]):
        conv[1], temporal[3] = torch.arange(5.0)[:, None], 7
    assert conv[1, :3, 0].tolist() == [2, 3, 4]
    assert temporal[1].tolist() == [7] * 8


def test_a_state_moves_back_when_rejected_drafts_had_taken_it_a_block_on(rig):
    states = rig(config(recurrent(drafts=3), max_drafts=3))
    conv, temporal = states.worker.states["mixer"]
    with states.step(new_request("a", 4, [1, 2, 3, 4, 5], computed=1, drafts={"a": 3}), [2]):
        conv[2], temporal[3] = torch.arange(6.0)[:, None], 7
    with states.step(Step({"a": 1})) as frame:
        assert frame["mixer"].state_indices.tolist() == [[1, 2, 3, 4]]
        assert frame["mixer"].num_accepted_tokens.tolist() == [1]
        assert (conv[1, :3, 0].tolist(), temporal[1, 0].item()) == ([1, 2, 3], 7)


def test_the_accepted_count_outlasts_a_step_that_the_request_sits_out(rig):
    states = rig(config(recurrent(block_size=16, drafts=2), max_drafts=2))
    states.run(new_request("a", 3, [1, 2, 3], computed=1, drafts={"a": 2}), accepted=[2])
    states.run(new_request("b", 1, [4, 5, 6]))
    with states.step(Step({"a": 1})) as frame:
        assert frame.positions.tolist() == [3]
        assert frame["mixer"].num_accepted_tokens.tolist() == [2]


def test_the_longest_query_of_four_decodes_is_1(rig):
    blocks = {id_: [[block]] for block, id_ in enumerate("abcd", 1)}
    step = Step(dict.fromkeys(blocks, 1), admit=dict.fromkeys(blocks, 3), blocks=blocks)
    with rig(config(attention())).step(step) as frame:
        assert (frame.num_tokens, frame.max_query_len, frame["attn"].max_seqlen_q) == (4, 1, 1)


def test_the_second_half_of_a_split_request_counts_the_first_as_computed(rig):
    split = rig(config(attention(), micro_batching={"parts": 2}))
    with split.step(new_request("a", 160, list(range(1, 11)))) as frame:
        halves = [(p.num_computed_tokens_host.tolist(), p.seq_lens.tolist()) for p in frame.parts]
    assert halves == [([0], [80]), ([80], [160])]


def test_split_points_are_token_indices(rig):
    split = rig(config(attention(), micro_batching={"parts": 2}))
    with split.step(new_request("a", 8, [1], split_points=[3])) as frame:
        assert [part.positions.tolist() for part in frame.parts] == [[0, 1, 2], [3, 4, 5, 6, 7]]


def test_a_mixed_batch_is_not_padded_as_one_of_equal_decodes(rig):
    dense = rig(config(attention(), graph_sizes=[16]))
    tokens, blocks = {"a": 1, "b": 1, "c": 8, "d": 6}, {i: [[ord(i) - 96]] for i in "abcd"}
    with dense.step(Step(tokens, admit=dict.fromkeys("abcd", 3), blocks=blocks)) as frame:
        assert (frame.padded_tokens, frame.padded_requests) == (16, 8)
