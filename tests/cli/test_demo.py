"""`kvkeeper demo`, run as a user runs it."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import uuid
from pathlib import Path

import click
import pytest
import torch

from kvkeeper.client.allocator import Allocator
from kvkeeper.demo import scheduler
from kvkeeper.demo.driver import run_rounds
from kvkeeper.demo.options import DemoOptions
from kvkeeper.demo.peers import Peers
from kvkeeper.demo.summary import Summary
from kvkeeper.demo.tiny import Cached, Tiny, Uncached
from kvkeeper.demo.worker import serve
from kvkeeper.v1.errors import Aborted
from tests.support.harness import eventually

ALL_EQUAL = "All 1,164 tokens equal those of the model run without a cache."


class Demo(subprocess.Popen):
    """The command in a process group and a temporary folder of its own."""

    def __init__(self, *flags, **env):
        self.folder = tempfile.TemporaryDirectory()  # pytest's are too long for a socket's path.
        super().__init__(
            [sys.executable, "-m", "kvkeeper.cli", "demo", *map(str, flags)],
            env=os.environ | {"TMPDIR": self.folder.name, "OMP_NUM_THREADS": "1"} | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def finish(self, status=0):
        """Returns what it printed, having checked that it left nothing behind."""
        output = "".join(self.communicate())
        assert self.returncode == status, output
        assert "Traceback" not in output
        assert not list(Path(self.folder.name).glob("kvkeeper*"))
        with pytest.raises(ProcessLookupError):
            os.killpg(self.pid, 0)
        return output

    def __exit__(self, *error):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        super().__exit__(*error)
        self.folder.cleanup()


def run(*flags, status=0):
    with Demo(*flags) as demo:
        return demo.finish(status)


def figures(output, label):
    line = re.search(rf"^  {label}  (.*)", output, re.MULTILINE)[1]
    return [int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", line)]


def assert_recovered_warm(output):
    assert ALL_EQUAL in output
    assert figures(output, "Recovery")
    assert figures(output, "Kept")[0] > 0
    assert figures(output, "Recomputed")[1] == 0


def test_a_standby_replaces_a_killed_worker(server):
    output = run("--address", server.folder, "--hybrid", "--drafts=3", "--kill=worker")
    assert_recovered_warm(output)
    assert figures(output, "Standby")
    accepted, drafts = figures(output, "Drafts")
    assert 0.2 < accepted / drafts < 0.8


def test_the_tokens_are_right_after_one_ranks_server_is_killed():
    output = run("--ranks=2", "--kill=server")
    assert ALL_EQUAL in output
    assert figures(output, "Recomputed")[0] > 0
    assert figures(output, "Prefix hits")[0] > 0
    assert figures(output, "Preemptions")[0] > 0


def test_a_new_scheduler_goes_on_warm_and_the_cache_is_deleted_afterwards(server, client):
    assert_recovered_warm(run("--address", server.address, "--hybrid", "--kill=scheduler"))
    assert not [c for c in client.list_caches().caches if c.name.startswith("demo")]


def test_real_weights_give_the_tokens_of_generate(server):
    pytest.importorskip("transformers")
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    output = run("--address", server.folder, "--model", model, "--tokens=8")
    assert "The capital of France is Paris." in output
    assert "equal those of transformers' generate" in output
    assert figures(output, "Prefix hits")[0] > 0


def test_ctrl_c_leaves_nothing_behind():
    with Demo() as demo:
        eventually(lambda: list(Path(demo.folder.name).glob("*/0/*.sock")), seconds=120)
        demo.send_signal(signal.SIGINT)  # To it alone: it must stop its children itself.
        demo.finish(status=128 + signal.SIGINT)


@pytest.mark.parametrize("flags", [["--forever"], ["--kill=server", "--address=./nowhere"]])
def test_options_that_do_not_go_together_are_refused(flags):
    assert f"Error: {flags[0].replace('=', ' ')} needs" in run(*flags, status=2)


@pytest.fixture
def cache(client):
    name = uuid.uuid4().hex
    yield name
    client.delete_cache(name)


@contextlib.contextmanager
def worker_thread(client, cache, options, before_frame=lambda worker, frame: None, model=None):
    """The demo's worker loop, with a chance to meddle. It is replaced if it fails."""
    client.create_cache(cache, options.cache_config(0))
    stop = threading.Event()

    def frames(worker):
        while not stop.is_set():
            with contextlib.suppress(TimeoutError):
                frame = worker.next_frame(timeout=0.02)
                before_frame(worker, frame)
                yield frame

    def work():
        while not stop.is_set():
            with contextlib.suppress(Aborted), client.worker(cache) as worker:
                forward = (model or options.load()).bind(worker, lambda whole: whole)
                serve(frames(worker), forward, Peers(0, 1, None))

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_the_roles_run_alone_outlive_each_other_and_stop_on_sigterm(server, client, cache):
    def start(role, *flags):
        return Demo("--role", role, "--cache", cache, *flags, KVKEEPER_ADDRESS=str(server.folder))

    with start("scheduler", "--forever") as first:
        assert "waiting for a worker" in first.stderr.readline()
        with start("worker") as worker:
            assert worker.stdout.readline().startswith("First frame")
            worker.terminate()
            worker.finish()
        with worker_thread(client, cache, DemoOptions()):
            assert [first.stdout.readline().strip() for _ in range(2)] == [ALL_EQUAL] * 2
            first.terminate()
            first.finish()
            run_rounds(DemoOptions(), [server.address], cache, forever=False)


def test_a_worker_that_lacks_the_last_samples_fails_the_step_and_no_token_is_wrong(client, cache):
    options = DemoOptions(drafts=1)
    jobs = options.load().jobs()[:2]
    client.create_cache(cache, options.cache_config(0))
    steps = scheduler.generate(options, [client.address], cache, jobs)
    attempts = []
    while not all(job.is_finished for job in jobs):
        with worker_thread(client, cache, options):
            attempts += [progress.attempt for _, progress in zip(range(8), steps, strict=False)]
            eventually(lambda: not client.get_cache(cache).status.queued_steps)
    steps.close()
    assert len(set(attempts)) > 1
    assert [job.output for job in jobs] == options.load().expected(jobs)


def swap_a_block(worker, frame):
    if frame.number == 20:
        kv, table = worker.kv["attention.1"], frame["attention.1"].block_table
        kv[:, table[0, 0]] = kv[:, table[0, 1]]


def nudge_a_state(worker, frame):
    if frame.number == 20:
        worker.states["mixer.1"][1][frame["mixer.1"].running_indices[0]] *= 1.01


@pytest.mark.parametrize("fault", [swap_a_block, nudge_a_state])
def test_one_wrong_block_or_state_fails_the_demo(client, cache, fault):
    with worker_thread(client, cache, DemoOptions(hybrid=True), fault):
        flags = "--role=scheduler", "--hybrid", "--address", client.address, "--cache", cache
        assert "differ from the model run without a cache" in run(*flags, status=1)


def test_a_request_that_crashes_the_worker_fails_and_the_others_finish(client, cache):
    def crash(worker, frame):
        if b'"request-1"' in frame.attachment:
            raise Aborted("a crash")

    model = DemoOptions().load()
    summary = Summary(model.jobs()[:3])
    with worker_thread(client, cache, DemoOptions(), crash):
        for progress in scheduler.generate(DemoOptions(), [client.address], cache, summary.jobs):
            summary.add(progress)
    others = summary.jobs[::2]
    assert [job.output for job in others] == model.expected(others)
    assert summary.jobs[1].is_finished
    with pytest.raises(click.ClickException, match=r"1 of 3 .* 'request-1' has failed"):
        summary.verdict(model)


def test_other_weights_get_none_of_the_blocks(client, cache):
    def hits(model):
        jobs = model.jobs()[:1]
        with worker_thread(client, cache, DemoOptions(), model=model):
            steps = list(scheduler.generate(DemoOptions(), [client.address], cache, jobs))
        assert [jobs[0].output] == model.expected(jobs)
        return sum(progress.counts["prefix_hits"] for progress in steps)

    other = Tiny(hybrid=False)
    other._weights["embedding"] *= 2
    assert [bool(hits(Tiny(hybrid=False))) for _ in range(2)] == [False, True]
    hits(other)


def test_recomputing_a_cached_block_fails_the_demo(client, cache, monkeypatch):
    def crash(worker, frame):
        if frame.number == 20:
            raise Aborted("a crash")

    recover = Allocator.recover
    monkeypatch.setattr(Allocator, "recover", lambda self, *_: recover(self, {}, []))
    with (
        worker_thread(client, cache, DemoOptions(), crash),
        pytest.raises(click.ClickException, match="computed although they were cached"),
    ):
        run_rounds(DemoOptions(), [client.address], cache, forever=False)


@pytest.mark.parametrize("hybrid", [False, True])
def test_the_model_depends_on_every_token_of_its_context(hybrid):
    model = Tiny(hybrid)
    tokens, positions = torch.arange(128) * 7 % 251, torch.arange(128)

    def choices(tokens):
        return model.logits(tokens, positions, Uncached())[-32:].argmax(-1)

    usual = choices(tokens)
    for position in range(0, 96, 5):
        assert (choices(tokens + (positions == position)) != usual).sum() >= 8


@pytest.mark.parametrize("hybrid", [False, True])
def test_rounding_is_far_too_small_to_change_a_token(client, cache, monkeypatch, hybrid):
    logits, by_context = Tiny.logits, {Cached: [], Uncached: []}

    def recorded(self, tokens, positions, context, *rest):
        result = logits(self, tokens, positions, context, *rest)
        by_context[type(context)].append(result.cpu())
        return result

    monkeypatch.setattr(Tiny, "logits", recorded)
    with worker_thread(client, cache, DemoOptions(hybrid)):
        run_rounds(DemoOptions(hybrid), [client.address], cache, forever=False)
    cached, uncached = (torch.cat(by_context[kind]) for kind in (Cached, Uncached))
    best, second = uncached.topk(2).values.T
    # Every row of cached logits has a twin among the uncached ones.
    error = (cached - uncached[torch.cdist(cached, uncached).argmin(1)]).abs().max()
    # A logit also jumps where it wraps round.
    margin = min((best - second).min(), (uncached - uncached.round()).abs().min())
    assert margin > 100 * error
