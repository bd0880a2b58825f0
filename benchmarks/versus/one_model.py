"""Runs one model's workloads on both sides in turn, and writes their results as JSON."""

import json
import os
import sys
from collections import defaultdict
from pathlib import Path

import torch
from vllm.distributed import cleanup_dist_env_and_memory

from benchmarks.timing import Spread
from benchmarks.versus import allocators
from benchmarks.versus.engine import Engine
from benchmarks.versus.ours import Ours
from benchmarks.versus.peer import Peer
from benchmarks.versus.workloads import WORKLOADS, outputs_of

MEASURES = "worker", "grpc", "local"


def _result(workload, measure, requests, ours, peer):
    return {
        "workload": workload,
        "measure": measure,
        "requests": requests,
        "ours_us": round(ours.median, 1),
        "peer_us": round(peer.median, 1),
        "ours_p99_us": round(ours.p99, 1),
        "peer_p99_us": round(peer.p99, 1),
    }


def _keep_apart(*workers):
    """Else the scheduler may be woken on a worker's core, and take it for milliseconds."""
    *others, last = sorted(os.sched_getaffinity(0))
    for pid in workers:
        os.sched_setaffinity(pid, [last])
    os.sched_setaffinity(0, others or [last])


def _run(model, seed):
    torch.set_num_threads(1)
    engine = Engine(model)
    peer = Peer(engine)
    cleanup_dist_env_and_memory()  # Gloo's idle threads wake a thousand times a second.
    with Ours(engine) as ours:
        _keep_apart(peer.worker_pid, ours.worker_pid)
        for workload in (each for each in WORKLOADS if each.model == model):
            print(f"{workload.name}, {workload.requests} requests", file=sys.stderr)
            our_times, peer_times = defaultdict(list), defaultdict(list)
            for turn in range(workload.passes):
                inputs = engine, workload, 100 * seed + turn
                with_hop, without_hop = peer.measure(outputs_of(*inputs))
                for measure in MEASURES:
                    peer_times[measure] += without_hop if measure == "worker" else with_hop
                    our_times[measure] += ours.measure(measure, outputs_of(*inputs))
            for measure in MEASURES:
                spreads = Spread.of(our_times[measure]), Spread.of(peer_times[measure])
                yield _result(workload.name, measure, workload.requests, *spreads)
    if model == "dense":
        for operation, *rest in allocators.measure(engine, seed):
            yield _result(operation, "allocator", *rest)


if __name__ == "__main__":
    model, seed, path = sys.argv[1:]
    Path(path).write_text(json.dumps(list(_run(model, int(seed)))))
