"""The replay's worker process. It takes calls as JSON lines, and reports what its frames hold."""

import contextlib
import json
import sys
import traceback

import numpy as np
import torch

from kvkeeper.client import Client
from kvkeeper.config.geometry import is_attention
from tests.replay.marks import Marks
from tests.support.toy import Toy


class Reader:
    """Lists are in the order of the step. A method that waits for a frame in vain returns None."""

    def attach(self, caches):
        self._workers, self._toy, self._marks = [], None, None
        for address, cache in caches:
            with Client(address) as client:
                self._workers.append(client.worker(cache))

    def detach(self):
        for worker in self._workers:
            worker.close()

    def _frames(self):
        first, *others = self._workers
        with contextlib.suppress(TimeoutError):
            return [first.next_frame(timeout=0.2), *(other.next_frame() for other in others)]
        return None

    def mark(self):
        self._marks = Marks(self._workers[0])

    def read(self, accepted):
        """Each rank's requests, and the copies that came before the frame."""
        if not (frames := self._frames()):
            return None
        ranks = [_requests(frame) for frame in frames]
        copies = self._marks.copies_before(frames[0]) if self._marks else None
        for frame in frames:
            _finish(frame, accepted)
        return ranks, copies

    def copies_after(self):
        return self._marks.copies()

    def run_toy(self, accepted, sequences):
        if not (frames := self._frames()):
            return None
        self._toy = self._toy or [Toy(worker) for worker in self._workers]
        for toy, frame in zip(self._toy, frames, strict=True):
            toy.forward(frame, sequences)
            _finish(frame, accepted)
        return True

    def check_blocks(self, blocks):
        for toy in self._toy:
            for group, block, tokens in blocks:
                toy.check_block(group, block, tokens)

    def read_parts(self, padded):
        """The micro-batches. An empty list says that the batch is whole."""
        if not (frames := self._frames()):
            return None
        parts = frames[0].parts
        described = [_part(part, padded) for part in parts] if len(parts) > 1 else []
        frames[0].done()
        return described


def _finish(frame, accepted):
    frame.done([accepted[i] for i in frame.order_host.tolist()])


def _requests(frame):
    starts, positions = frame.query_start_loc.tolist(), frame.positions.tolist()
    requests = [None] * frame.num_requests
    columns = frame.order.tolist(), frame.num_computed_tokens.tolist(), frame.seq_lens.tolist()
    for i, (source, first, seq_len) in enumerate(zip(*columns, strict=False)):
        if positions[starts[i] : starts[i + 1]] != list(range(first, seq_len)):
            raise AssertionError(f"request {i}'s positions are not {first} to {seq_len - 1}")
        requests[source] = {"first_position": first, "seq_len": seq_len, "groups": []}
    for group in frame.groups:
        if is_attention(group.group):
            slots, table = group.slot_mapping.tolist(), group.block_table.cpu().numpy()
            parts = [
                {"slots": slots[start:stop], "table": np.trim_zeros(row, "b").tolist()}
                for start, stop, row in zip(starts, starts[1:], table, strict=False)
            ]
        else:
            pairs = group.state_indices.tolist(), group.num_accepted_tokens.tolist()
            parts = [{"states": row, "accepted": count} for row, count in zip(*pairs, strict=True)]
        for source, part in zip(columns[0], parts, strict=False):
            requests[source]["groups"].append(part)
    return requests


def _part(part, padded):
    def slices(requests, tokens):
        return {
            "requests": [part.first_request, part.first_request + requests],
            "tokens": [part.first_token, part.first_token + tokens],
        }

    shown = part if padded else part.padded(part.num_requests, part.num_tokens)
    for name in ("query_start_loc", "seq_lens", "num_computed_tokens"):
        if getattr(shown, name).tolist() != getattr(shown, f"{name}_host").tolist():
            raise AssertionError(f"the host copy of {name} differs")
    return {
        "slices": slices(part.num_requests, part.num_tokens),
        "slices_padded": slices(part.padded_requests, part.padded_tokens),
        "metadata": {
            "query_start_loc": shown.query_start_loc.tolist(),
            "seq_lens": shown.seq_lens.tolist(),
            "num_computed_tokens": shown.num_computed_tokens.tolist(),
            "num_reqs": shown.padded_requests,
            "num_actual_tokens": shown.padded_tokens,
            "max_query_len": shown.max_query_len,
            "max_seq_len": shown.max_seq_len,
            "block_table": shown["table"].block_table.tolist(),
            "slot_mapping": shown["slots"].slot_mapping.tolist(),
            "causal": True,
        },
    }


def main():
    torch.set_num_threads(1)
    reader = Reader()
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            answer = {"result": getattr(reader, method)(*arguments)}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
