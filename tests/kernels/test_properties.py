"""Both kernel paths against the reference model, over seeded random configs and steps.

KVKEEPER_TEST_STEPS sets the steps for each config. Triton gets them in configs of 50.
"""

import os
import random
from itertools import combinations

import numpy as np
import pytest
import torch

from kvkeeper.client import Step
from kvkeeper.client.worker.worker import LAUNCHERS
from kvkeeper.v1.errors import Aborted, InvalidArgument, ResourceExhausted
from tests.support.harness import Rig
from tests.support.random_steps import BACKENDS, random_config, random_step, spoiled
from tests.support.reference import Memory, Reference, Refused
from tests.support.reference_frames import check_frame, dummy_runs, padding

pytest_plugins = ["tests.replay.fixtures"]

STEPS = int(os.environ.get("KVKEEPER_TEST_STEPS", "0"))
MIXES = [(), *combinations(BACKENDS, 1), *combinations(BACKENDS, 2), BACKENDS]
REFUSALS = InvalidArgument, ResourceExhausted


class Trial:
    def __init__(self, rig, rng):
        self.rig, self.rng, self.config = rig, rng, rig.worker.config
        self.reference, self.memory = Reference(self.config), Memory(self.config)
        self.noise = np.random.default_rng(rng.getrandbits(32))
        self.frames = self.refusals = 0

    def burst(self):
        """Sends a few steps ahead of the worker, or as many as come before a bad one."""
        rng, sent, bad = self.rng, [], None
        for _ in range(rng.choice([1, 1, 2, 5])):
            step = random_step(rng, self.reference)
            step = spoiled(rng, step, self.config) if rng.random() < 0.25 else step
            accepted = {id_: 1 + rng.randint(0, max(n, 0)) for id_, n in step.drafts.items()}
            try:
                outcome = self.reference.apply(step, accepted)
            except Refused:
                bad = self.send_bad(step)
                break
            sent.append((step, accepted, outcome, self.rig.scheduler.submit(step)))
        for each in sent:
            self.work(*each)
        for pending, error in bad or ():
            with pytest.raises(error):
                pending.result(timeout=30)
        self.check_memory()
        live = {r.id: (r.num_computed_tokens, r.blocks) for r in self.rig.scheduler.requests()}
        assert live == {id_: (r.computed, r.blocks) for id_, r in self.reference.requests.items()}

    def send_bad(self, step):
        """With a step behind it, which must not apply either."""
        self.refusals += 1
        try:
            pending = self.rig.scheduler.submit(step)
        except REFUSALS:
            return []
        behind = self.rig.scheduler.submit(Step(release=list(self.reference.requests)))
        return [(pending, REFUSALS), (behind, Aborted)]

    def work(self, step, accepted, outcome, pending):
        self.change_memory(outcome.before)
        if step.tokens:
            if self.rng.random() < 0.1:
                self.check_dummy()
            if pending.done():
                pending.result()
            frame = self.rig.worker.next_frame(timeout=30)
            check_frame(
                frame, outcome.runs, padding(self.config, outcome.runs, step), step.split_points
            )
            self.check_memory()
            self.memory.scribble(self.noise)
            self.rig.worker.arena.copy_(torch.from_numpy(self.memory.bytes))
            frame.done([accepted.get(run.id, 1) for run in outcome.runs])
            self.frames += 1
        self.change_memory(outcome.after)
        assert pending.result().accepted == accepted

    def check_dummy(self):
        config, requests = self.config, self.rng.randint(1, self.config.max_requests)
        tokens = self.rng.choice([requests, 3 * requests, self.rng.randint(requests, 25)])
        shape = requests, tokens, self.rng.randint(0, config.max_model_len)
        check_frame(self.rig.worker.dummy_frame(*shape), dummy_runs(config, *shape), shape[:2])

    def change_memory(self, calls):
        for name, *arguments in calls:
            getattr(self.memory, name)(*arguments)

    def check_memory(self):
        assert np.array_equal(self.rig.worker.arena.cpu().numpy(), self.memory.bytes)


def run_trial(client, backends, seed, steps, **worker_options):
    rng = random.Random(f"{backends} {seed}")
    options = {"local": rng.random() < 0.8, "cuda_graphs": rng.random() < 0.3}
    with Rig(client, random_config(rng, backends), **options | worker_options) as rig:
        trial = Trial(rig, rng)
        while trial.frames < steps or not trial.refusals:
            trial.burst()
            assert trial.refusals < 3 * steps + 20, "too few of the steps are sound"


@pytest.mark.parametrize("backends", MIXES, ids=lambda mix: "+".join(mix) or "no-groups")
def test_frames_and_memory_equal_the_reference(client, backends):
    run_trial(client, backends, seed=0, steps=STEPS or 20)


@pytest.mark.parametrize("seed", range(1 + STEPS // 50))
@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs"])
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_triton_kernels_equal_the_reference(triton_client, seed, launcher, graphs):
    steps = min(STEPS, 50) or 8
    run_trial(triton_client, BACKENDS, seed, steps, launcher=launcher, cuda_graphs=graphs)
