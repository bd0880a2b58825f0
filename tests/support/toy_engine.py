"""An engine around the toy model, whose every token can be foreseen.

    drafter = random_drafter(rng)
    batcher = Batcher(scheduler.config, drafter=drafter)
    for outputs in drive(batcher, scheduler, partial(encode, batcher), decode): ...
    serve(worker)                    # in the worker
    generate(prompt, count)          # what a request must come to

A step carries each request's known tokens, so a new worker can check every read at once.
"""

from itertools import accumulate, pairwise

import numpy as np

from kvkeeper.client.batcher import LAST_SAMPLE
from tests.support.toy import Toy, WrongRead, prefix_hashes

VOCABULARY = 1000
RIGHT_DRAFT, WRONG_DRAFT = -2, -3
"""Placeholders that the worker fills in, as one with a draft head would."""


def next_token(tokens):
    return (int(prefix_hashes(tokens)[-1]) >> 32) % VOCABULARY


def generate(prompt, count):
    """The prompt and its next `count` tokens, with no cache."""
    tokens = np.concatenate([prompt, np.zeros(count, np.int64)])
    for position in range(len(prompt), len(tokens)):
        tokens[position] = next_token(tokens[:position])
    return tokens


def random_drafter(rng, right=0.7):
    def propose(_, most):
        count = rng.choice([most, rng.randint(0, most)])
        return [RIGHT_DRAFT if rng.random() < right else WRONG_DRAFT for _ in range(count)]

    return propose


def _pack(lists):
    return np.concatenate([[len(lists)], [len(x) for x in lists], *lists]).astype("<i4").tobytes()


def _unpack(data):
    words = np.frombuffer(data, "<i4")
    ends = accumulate(words[1 : 1 + words[0]].tolist(), initial=1 + int(words[0]))
    return [words[start:stop] for start, stop in pairwise(ends)]


def encode(batcher, work, version=lambda request: 0):
    """`version` says which weights compute a request. Each leaves other values in the cache."""
    lists = []
    for each in work:
        request = batcher.requests[each.request_id]
        following = LAST_SAMPLE if each.samples else request.next_token
        lists += request.tokens, [version(request), following, *each.tokens]
    return _pack(lists)


def decode(attachment):
    return [samples.tolist() for samples in _unpack(attachment)]


class ToyEngine:
    """The worker's side. If it `reads_ahead`, what it keeps of a token depends on the next too."""

    def __init__(self, worker, reads_ahead=False):
        self.toy, self._reads_ahead = Toy(worker), reads_ahead
        self._last_samples = {}

    def run(self, frame):
        """Returns the arguments of `frame.done`."""
        lists = _unpack(frame.attachment)
        sequences, samples, accepted = [None] * frame.num_requests, [None] * frame.num_requests, []
        fields = frame.order_host, frame.rows_host, frame.num_computed_tokens_host
        for i, row, first, drafts in zip(
            *(field.tolist() for field in (*fields, frame.num_drafts_host)), strict=False
        ):
            known, (version, following, *inputs) = lists[2 * i], lists[2 * i + 1].tolist()
            if inputs[0] == LAST_SAMPLE:
                inputs[0] = self._last_samples[row]
            sequence, samples[i] = _verify(known, first, inputs, drafts)
            if self._reads_ahead:
                shifted = np.roll(sequence, -1)
                last_kept = len(sequence) - drafts + len(samples[i]) - 2
                shifted[last_kept] = samples[i][-1] if following == LAST_SAMPLE else following
                sequence = sequence + (shifted << 10)
            sequences[i] = sequence + (version << 20)
            self._last_samples[row] = samples[i][-1]
            accepted.append(len(samples[i]))
        self.toy.forward(frame, sequences)
        return accepted, _pack(samples)


def _verify(known, first, inputs, drafts):
    """The sequence that the model sees, and the samples: the accepted drafts and one more."""
    end = first + len(inputs)
    verified = end - drafts
    truth = generate(known, max(end + 1 - len(known), 0))
    if inputs[: verified - first] != truth[first:verified].tolist():
        raise WrongRead(f"the input {inputs} is not the request's from position {first}")
    sequence, rejected = truth[:end].copy(), end
    for position, draft in enumerate(inputs[verified - first :], verified):
        if draft not in (RIGHT_DRAFT, truth[position]):
            sequence[position] = VOCABULARY if draft == WRONG_DRAFT else draft
            rejected = min(rejected, position)
    return sequence, truth[verified : rejected + 1]


def serve(worker):
    engine = ToyEngine(worker)
    for frame in worker:
        frame.done(*engine.run(frame))
