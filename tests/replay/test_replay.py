"""The recorded traces, through real servers and a worker process."""

import copy
import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.replay.__main__ import check
from tests.replay.compare import Difference, compare_scenario
from tests.replay.recurrence import check_recurrence
from tests.replay.scenario import replay_scenario
from tests.replay.stage import ROOT, Stage, WorkerFailed
from tests.replay.trace import read_lines

pytest_plugins = ["tests.replay.fixtures"]

TRACES = {p.name.split(".")[0]: p for p in sorted(Path(ROOT, "tests/traces").glob("*.jsonl.gz"))}


@pytest.fixture(scope="module")
def stage(client):
    """Four caches of one server are the ranks here. The command starts a server for each."""
    with Stage(clients=[client] * 4) as started:
        yield started


@pytest.fixture(scope="module")
def triton_stage(triton_client):
    with Stage(clients=[triton_client] * 4) as started:
        yield started


def replay(*arguments):
    command = sys.executable, "-m", "tests.replay", *arguments
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("name", TRACES)
def test_a_whole_trace_equals_its_recording(stage, name):
    header, lines = read_lines(TRACES[name])
    assert check(stage, header, lines).startswith(f"{len(lines)} ")


@pytest.mark.parametrize("name", TRACES)
def test_the_start_of_a_trace_equals_its_recording_under_triton(triton_stage, name):
    steps = {"f": 2, "h": 12}.get(name[0], 4)
    assert check(triton_stage, *read_lines(TRACES[name], steps)).startswith(f"{steps} ")


def test_the_command_prints_a_trace_that_has_no_expectations(tmp_path):
    header, lines = read_lines(TRACES["h_hybrid_spec"], 60)
    bare = [{key: line[key] for key in ("scheduler_output", "accepted")} for line in lines]
    path = tmp_path / "bare.jsonl.gz"
    path.write_bytes(gzip.compress("\n".join(map(json.dumps, [header, *bare])).encode()))
    printed = list(map(json.loads, replay(path).stdout.splitlines()))
    compare_scenario(header, lines, printed)
    assert any(copy["src_row"] for step in printed for copy in step["post_copies"])


def test_the_command_fails_at_a_difference_and_says_where(tmp_path):
    header, lines = read_lines(TRACES["f_cp_interleave4"], 3)
    header["cp"]["pcp_world_size"] = 1  # Two servers are enough to show it.
    request = {"req_id": "a", "block_ids": [[1]], "num_computed_tokens": 3}
    lines[0]["scheduler_output"] |= {
        "scheduled_new_reqs": [request],
        "num_scheduled_tokens": {"a": 2},
    }
    expected = {"first_position": 3, "seq_len": 5, "block_table": [[1]]}
    expected["slot_mapping_by_rank"] = [[[19, -1]], [[-1, 17]]]
    lines[0] |= {"accepted": {"a": 1}, "expect": {"requests": {"a": expected}}}
    path = tmp_path / "wrong.jsonl"
    path.write_text("\n".join(map(json.dumps, [header, lines[0]])))
    done = replay(path, "--check")
    assert done.returncode == 1
    assert "step 1: expect.requests.a.slot_mapping_by_rank[1][0][1] is 16" in done.stderr


def test_the_comparison_notices_any_one_wrong_number(stage):
    header, lines = read_lines(TRACES["h_hybrid_spec"], 60)
    results = list(replay_scenario(stage, header, lines))
    index = next(i for i, step in enumerate(results) if step["pre_copies"] and step["post_copies"])
    lines, results = lines[: index + 1], results[: index + 1]
    id_ = results[-1]["post_copies"][0]["req"]
    paths = [
        (phase, 0, key) for phase in ("pre_copies", "post_copies") for key in ("src_block", "rows")
    ]
    paths += [("requests", id_, key) for key in ("state_index", "num_accepted_after_post")]
    paths += [("requests", id_, key, 0, -1) for key in ("block_table", "state_blocks")]
    for *path, last in paths:
        wrong = holder = copy.deepcopy(results[-1])
        for key in path:
            holder = holder[key]
        holder[last] += 1
        with pytest.raises(Difference, match=f"step {index + 1}"):
            compare_scenario(header, lines, [*results[:-1], wrong])


def test_the_toy_recurrence_notices_a_prefix_hit_on_a_wrong_state(stage):
    header, lines = read_lines(TRACES["j_mamba_only"])
    admitted = (r for line in lines for r in line["scheduler_output"]["scheduled_new_reqs"])
    hit = next(request for request in admitted if request["num_computed_tokens"])
    hit["block_ids"][0][hit["num_computed_tokens"] // 16 - 1] = header["num_blocks"] - 1
    with pytest.raises(WorkerFailed, match="WrongRead"):
        check_recurrence(stage, header, lines)
