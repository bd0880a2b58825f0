"""The batcher, a real server and the toy model together: every read and every token is checked.

KVKEEPER_TEST_STEPS sets the steps, in all, of the seeded runs. KVKEEPER_TEST_SEED picks others.
"""

import os
import random
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from kvkeeper.client import EpochEnded
from kvkeeper.client.allocator import Allocator
from kvkeeper.client.batcher import LAST_SAMPLE, Batcher, drive
from kvkeeper.config.geometry import is_attention, tokens_per_block
from tests.support.harness import new_request
from tests.support.toy import Toy, WrongRead
from tests.support.toy_configs import CROWDED, PER_REQUEST, attention, recurrent, toy_config
from tests.support.toy_engine import (
    VOCABULARY,
    ToyEngine,
    decode,
    encode,
    generate,
    random_drafter,
    serve,
)

STEPS = int(os.environ.get("KVKEEPER_TEST_STEPS", "6000"))
SEED = os.environ.get("KVKEEPER_TEST_SEED", "0")
SALTS = b"", b"", b"", b"other tenant"


class Run:
    """Random traffic and mishaps, with scheduler and worker taking turns in this thread."""

    def __init__(self, rig, seed):
        self.rig, self.config, self.rng = rig, rig.scheduler.config, random.Random(seed)
        self.events = Counter()
        self.engine = ToyEngine(rig.worker)
        self.batcher = self._new_batcher()
        self.pending = deque()
        self.ahead = 0
        self.stories = deque([[]], maxlen=6)
        self.truths = {}  # by request id: its tokens to the end, and its salt
        self.prefixes = {}  # by hash: the tokens that it stands for
        self.ends = {}  # by request id: its last step's seq_len
        self.state_sizes = [
            group.block_size
            for group in self.config.groups
            if not is_attention(group) and group.recurrent.mode != PER_REQUEST
        ]

    def _new_batcher(self):
        options = {"drafter": random_drafter(self.rng), "lookahead": self.rng.choice([0, 0, 2])}
        return Batcher(self.config, self.rig.scheduler.index(), self.rig.scheduler.live, **options)

    def _happens(self, chance):
        return self.rng.random() < chance

    def play(self, steps):
        while self.events["steps"] < steps:
            self.change_traffic()
            while len(self.pending) <= self.ahead and self.submit():
                pass
            if self.pending and self._happens(0.012):
                self.kill_worker()
            elif self.pending and self._happens(0.012):
                self.restart_scheduler()
            elif self._happens(0.015):
                self.check_index()
            elif self.pending:
                self.complete()
        for request in self.batcher.requests.values():
            request.paused = False
        while self.submit() or self.pending:
            self.complete()
        self.check_index()
        self.events.update(events_of(self.batcher.counts))

    def change_traffic(self):
        rng, requests = self.rng, self.batcher.requests
        if self._happens(0.05):
            self.ahead = rng.choice([0, 1, 2, 4])
        if requests and self._happens(0.03):
            self.batcher.abort(rng.choice(list(requests)))
            self.events["aborts"] += 1
        for request in requests.values():
            request.paused = self._happens(0.5 if request.paused else 0.03)
        free_ids = [name for name in "abcdefgh" if name not in requests]
        if free_ids and self._happens(0.4):
            story = rng.choice(self.stories)
            prompt = story[: rng.randint(0, 70)]
            prompt += rng.choices(range(VOCABULARY), k=rng.randint(not prompt, 20))
            count = min(rng.randint(1, 40), self.config.max_model_len + 1 - len(prompt))
            self.add(free_ids[0], prompt, count, rng.choice(SALTS))

    def add(self, request_id, prompt, count, salt):
        truth = generate(prompt, count).tolist()
        self.stories.append(truth)
        self.truths[request_id] = truth, salt
        prefix = self.batcher.allocator.prefix(truth, salt)
        for group in self.config.groups if self.caches_prefixes else ():
            size = tokens_per_block(self.config, group)
            hashes = prefix.hashes(size, 0, len(truth) // size)
            self.prefixes.update((key, (truth, (i + 1) * size)) for i, key in enumerate(hashes))
        self.batcher.add(request_id, prompt, count, salt=salt)

    @property
    def caches_prefixes(self):
        return all(group.recurrent.mode != PER_REQUEST for group in self.config.groups)

    def submit(self):
        budget = self.rng.randint(1, 8) if self._happens(0.15) else None
        batch = self.batcher.schedule(budget) or self.batcher.schedule()
        if batch:
            step = batch.step._replace(attachment=encode(self.batcher, batch.work))
            drafting = {name for earlier, _ in self.pending for name in earlier.drafts}
            self.pending.append((step, self.rig.scheduler.submit(step)))
            self.events["sitting out"] += len(self.rig.scheduler.live) > len(step.tokens)
            self.events["running ahead"] += any(w.tokens[0] == LAST_SAMPLE for w in batch.work)
            self.events["running ahead of drafts"] += not drafting.isdisjoint(step.tokens)
        return batch

    def next_frame(self, answer):
        try:
            return self.rig.worker.next_frame(timeout=20)
        except TimeoutError:
            answer.result(0)  # Says why there is none.
            raise

    def work(self, step, answer):
        if step.tokens:
            frame = self.next_frame(answer)
            names = list(step.tokens)
            for i, end in zip(frame.order_host.tolist(), frame.seq_lens_host.tolist(), strict=True):
                last, self.ends[names[i]] = self.ends.get(names[i]), end
                if names[i] not in step.admit:
                    moves = ((end - 1) // size - (last - 1) // size for size in self.state_sizes)
                    self.events["states moving back"] += min(moves, default=0) < 0
            frame.done(*self.engine.run(frame))
        self.events["steps"] += 1
        return answer.result()

    def complete(self):
        step, answer = self.pending.popleft()
        result = self.work(step, answer)
        for name, accepted in result.accepted.items():
            self.events["accepted drafts"] += accepted - 1
            self.events["rejected drafts"] += step.drafts[name] + 1 - accepted
        samples = decode(result.attachment) if step.tokens else []
        for request, _ in self.batcher.complete(result, samples):
            if request.finished:
                assert request.tokens == self.truths[request.id][0]
                self.events["finished"] += 1

    def kill_worker(self):
        step, answer = self.pending[0]
        if not step.tokens:
            return
        frame = self.next_frame(answer)
        if self._happens(0.5):
            self.engine.run(frame)
        self.rig.worker.close()
        with pytest.raises(EpochEnded) as ended:
            answer.result()
        self.pending.clear()
        self.rig.worker = self.rig.client.worker(self.rig.name)
        self.engine = ToyEngine(self.rig.worker)
        self.batcher.recover(ended.value.safe_tokens, self.rig.scheduler.index())
        self.events["worker failures"] += 1

    def restart_scheduler(self):
        """The steps in flight run, but their results are lost."""
        while self.pending:
            self.work(*self.pending.popleft())
        self.rig.scheduler.close()
        self.rig.scheduler = self.rig.client.scheduler(self.rig.name)
        old, self.batcher = self.batcher, self._new_batcher()
        for name, request in old.requests.items():
            truth, salt = self.truths[name]
            self.batcher.add(name, request.tokens, len(truth) - len(request.tokens), salt=salt)
        self.events.update(events_of(old.counts))
        self.events["scheduler restarts"] += 1

    def check_index(self):
        """Every entry is true, and a new scheduler would find all that this one does."""
        while self.pending or (self.batcher.allocator.has_step and self.flush()):
            self.complete()
        index = self.rig.scheduler.index()
        for group, block, num_tokens, key in index:
            truth, length = self.prefixes[key]
            assert length == num_tokens
            self.engine.toy.check_block(group, block, truth[:length])
        self.events["checked entries"] += len(index)
        warm = Allocator(self.config, index)
        for truth, salt in self.truths.values():
            assert hit(warm, truth, salt) >= hit(self.batcher.allocator, truth, salt)

    def flush(self):
        step = self.batcher.schedule(budget=0).step
        self.pending.append((step, self.rig.scheduler.submit(step)))
        return True


def events_of(counts):
    return {"preemptions": counts.preemptions, "prefix hits": counts.prefix_hit_tokens}


def hit(allocator, tokens, salt):
    allocation = allocator.open("probe", allocator.prefix(tokens, salt))
    allocator.release(allocation)
    return allocation.hit


@pytest.mark.timeout(300 + STEPS // 100)
@pytest.mark.parametrize("name", CROWDED)
def test_every_read_is_right_under_random_traffic(rig, name):
    run = Run(rig(CROWDED[name]), f"{name} {SEED}")
    run.play(STEPS // len(CROWDED))
    print(name, dict(run.events))
    assert not run.batcher.requests
    assert run.batcher.allocator.free_blocks == run.config.num_blocks - 1
    expected = {"finished", "accepted drafts", "rejected drafts", "preemptions", "aborts"}
    expected |= {"sitting out", "running ahead", "running ahead of drafts"}
    expected |= {"worker failures", "scheduler restarts"}
    if run.caches_prefixes:
        expected |= {"prefix hits", "checked entries"}
    if run.state_sizes:
        expected.add("states moving back")
    assert [event for event in expected if not run.events[event]] == []


@pytest.mark.parametrize("ahead", [0, 2])
def test_the_loop_rides_out_a_worker_that_dies(rig, ahead):
    rig = rig(toy_config(recurrent(), attention(), max_drafts=2, num_blocks=128))
    batcher = Batcher(rig.scheduler.config, drafter=random_drafter(random.Random(0)))
    requests = [batcher.add(str(i), [*range(9), i], 30) for i in range(3)]

    def work():
        engine = ToyEngine(rig.worker)
        for _ in range(8):
            frame = rig.worker.next_frame()
            frame.done(*engine.run(frame))
        engine.run(rig.worker.next_frame())
        rig.worker.close()
        with rig.client.worker(rig.name) as successor:
            serve(successor)

    with ThreadPoolExecutor(1) as thread:
        worker = thread.submit(work)
        try:
            list(drive(batcher, rig.scheduler, partial(encode, batcher), decode, ahead=ahead))
        finally:
            rig.client.delete_cache(rig.name)  # Ends the worker's loop.
            rig.client.create_cache(rig.name, rig.scheduler.config)
        worker.result()
    assert [r.tokens for r in requests] == [generate(r.tokens[:10], 30).tolist() for r in requests]
    # The failed steps, and less than a block for each request.
    assert 0 < batcher.counts.recomputed_tokens <= len(requests) * (1 + ahead + 3)


def test_a_cache_without_groups_runs_a_whole_prompt(rig):
    rig = rig(toy_config())
    batcher, engine = Batcher(rig.scheduler.config), ToyEngine(rig.worker)
    request = batcher.add("a", range(20), 1)
    step, work = batcher.schedule()
    pending = rig.scheduler.submit(step._replace(attachment=encode(batcher, work)))
    frame = rig.worker.next_frame(timeout=20)
    frame.done(*engine.run(frame))
    batcher.complete(pending.result(), decode(pending.result().attachment))
    assert request.tokens == generate(range(20), 1).tolist()


@pytest.mark.parametrize(("group", "state"), [(0, 0), (0, 1), (1, None)])
def test_the_toy_notices_one_wrong_bit(rig, group, state):
    rig = rig(toy_config(recurrent(), attention()))
    toy, tokens = Toy(rig.worker), [5, 6, 7, 8, 9]
    with rig.step(new_request("a", 4, [1], [2])) as frame:
        toy.forward(frame, [tokens[:4]])
    toy.check_block(group, 1 + group, tokens[:4])
    with pytest.raises(WrongRead):
        toy.check_block(group, 1 + group, [4, 6, 7, 8])

    block = rig.worker.kv["layer1"][:, 2] if group else rig.worker.states["layer0"][state][1]
    block.view(torch.int16)[(-1,) * block.ndim] ^= 1
    resumed = new_request("a", 1, [1, 3], [2, 4], computed=4)
    with rig.step(resumed) as frame, pytest.raises(WrongRead, match="position 3"):
        toy.forward(frame, [tokens])
