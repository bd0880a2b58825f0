"""Our side's worker process. It reads what a forward pass would, and reports when it had it."""

import gc
import os
import select
import struct
import sys

from benchmarks.timing import now
from kvkeeper.client import Client
from kvkeeper.config.geometry import is_attention

REPORT = struct.Struct("dd")
"""When this frame was usable, and the time in our calls since the frame before was."""


def accepted_count(position, drafts):
    """Both the scheduler and a worker can work it out, so it needs no channel."""
    return 1 + position * 7919 % 101 % (1 + drafts)


def _read(frame, attention, recurrent):
    inputs = [frame.positions, frame.query_start_loc, frame.seq_lens]
    inputs += frame.num_tokens, frame.max_query_len, frame.max_seq_len
    for layer in attention:
        metadata = frame[layer]
        inputs += metadata.slot_mapping, metadata.block_table
    for layer in recurrent:
        metadata = frame[layer]
        inputs += metadata.decode_state_indices, metadata.num_accepted_tokens
    return inputs


def _forward_pass():
    """Keeps the core busy until 2 ms after the scheduler has sent the next step."""
    while not select.select([0], [], [], 0)[0]:
        pass
    os.read(0, 1)
    end = now() + 0.002
    while now() < end:
        pass


def _serve(worker):
    groups = worker.config.groups
    attention = [group.layers[0] for group in groups if is_attention(group)]
    recurrent = [group.layers[0] for group in groups if not is_attention(group)]
    began = now()
    for frame in worker:
        _read(frame, attention, recurrent)
        ready, accepted = now(), None
        if frame.attachment:
            _forward_pass()
        if frame.total_drafts:
            positions, drafts = frame.num_computed_tokens_host, frame.num_drafts_host
            accepted = accepted_count(positions.long(), drafts)
        report = REPORT.pack(ready, ready - began)
        began = now()
        frame.done(accepted, report)


if __name__ == "__main__":
    with Client(sys.argv[1]) as client, client.worker("benchmark") as attached:
        gc.freeze()  # As vLLM does.
        print(flush=True)
        _serve(attached)
