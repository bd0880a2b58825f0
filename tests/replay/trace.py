"""A scenario file's scheduler outputs, as kvkeeper's steps."""

import gzip
import json
from pathlib import Path

from kvkeeper.client import Step
from tests.replay.header import config_from_header


def read_lines(path, limit=None):
    """The header, and up to `limit` further lines."""
    with (gzip.open if Path(path).suffix == ".gz" else open)(path, "rt") as file:
        header, *lines = map(json.loads, file)
    return header, lines[:limit]


def step_of(line):
    """Only an admission states a position: the server must work out all others."""
    output = line["scheduler_output"]
    new, cached = output["scheduled_new_reqs"], output["scheduled_cached_reqs"]
    admit = {request["req_id"]: request["num_computed_tokens"] for request in new}
    blocks = {request["req_id"]: request["block_ids"] for request in new}
    columns = cached["req_ids"], cached["new_block_ids"], cached["num_computed_tokens"]
    for id_, more, computed in zip(*columns, strict=True):
        if id_ in cached["resumed_req_ids"]:
            admit[id_] = computed
        if more:
            blocks[id_] = more
    return Step(
        output["num_scheduled_tokens"],
        admit=admit,
        blocks=blocks,
        release=[*output["finished_req_ids"], *(output["preempted_req_ids"] or ())],
        drafts=output["scheduled_spec_decode_tokens"],
    )


def with_rows(lines):
    """Yields (line, step, each live request's blocks per group as the scheduler has sent them)."""
    rows = {}
    for line in lines:
        step = step_of(line)
        rows = {id_: row for id_, row in rows.items() if id_ not in step.release}
        for id_, more in step.blocks.items():
            old = [[]] * len(more) if id_ in step.admit else rows[id_]
            rows[id_] = [a + b for a, b in zip(old, more, strict=True)]
        yield line, step, rows


def has_states(header):
    return any(group["kind"] == "mamba" for group in header["groups"])


def rank_configs(header, lines):
    ranks = header["cp"]["dcp_world_size"] * header["cp"]["pcp_world_size"]
    configs = [config_from_header(header, rank) for rank in range(ranks)]
    # A request that is preempted without notice keeps its row, beside max_num_reqs running ones.
    most_live = max((len(rows) for _, _, rows in with_rows(lines)), default=0)
    for config in configs:
        config.max_requests = max(config.max_requests, most_live)
    return configs
