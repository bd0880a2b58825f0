"""Tests that hold for today's docs and for the released ones alike."""

import contextlib
import json
import pkgutil
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvkeeper.client
from kvkeeper.client import Client, EpochEnded, Step
from kvkeeper.client.allocator import Allocator
from kvkeeper.config.resolve import resolve
from kvkeeper.demo.server_process import ServerProcess
from kvkeeper.v1.config_pb2 import View
from kvkeeper.v1.errors import Aborted, NotFound
from tests.docs.pages import ROOT, examples, run_examples
from tests.support.harness import attention, config, eventually, new_request


def run_readme_engine(pages, monkeypatch, runs):
    """Starts the README's server and worker, and returns what each run of its scheduler prints."""
    pytest.importorskip("transformers")
    readme = pages["README.md"]
    (serve,) = (line for line in examples(readme, "sh") if line.startswith("kvkeeper serve"))
    scheduler, worker = ([sys.executable, "-c", code] for code in examples(readme))
    with ServerProcess(*shlex.split(serve)[2:]) as server:
        monkeypatch.setenv("KVKEEPER_ADDRESS", server.address)
        with subprocess.Popen(worker) as working, Client() as client:
            try:
                outputs = [subprocess.check_output(scheduler, text=True) for _ in range(runs)]
            finally:
                client.delete_cache("default")
    assert working.returncode == 0
    return outputs


class Programs:
    """A subclass supplies the fixture `pages`. tests/vllm runs the example of docs/vllm.md."""

    OWN_PAGES = frozenset()
    """The pages whose Python the subclass runs."""

    def test_every_page_with_python_is_run(self, pages):
        tested = ("allocator", "engine", "failures", "planning", "vllm")
        with_python = {path for path, page in pages.items() if examples(page)}
        with_python -= self.OWN_PAGES
        assert with_python == {"README.md", *(f"docs/{name}.md" for name in tested)}

    def test_every_import_path_leads_somewhere(self, pages):
        text = "\n".join(pages.values())
        paths = set(re.findall(r"`(kvkeeper(?:\.\w+)+)[`(]", text))
        for module, names in re.findall(r"^from (kvkeeper\S+) import (.+)", text, re.M):
            paths |= {f"{module}.{name}" for name in names.split(", ")}
        assert {"kvkeeper.v1.errors", "kvkeeper.client.Client"} <= paths
        for path in paths:
            pkgutil.resolve_name(path)

    def test_writing_an_engine(self, pages, server, client, monkeypatch):
        monkeypatch.setenv("KVKEEPER_ADDRESS", server.address)
        names = run_examples(pages["docs/engine.md"])
        assert [(r.id, r.num_computed_tokens) for r in names["scheduler"].requests()] == [("a", 24)]
        for cache in ("tutorial", "rank-0", "rank-1"):
            client.delete_cache(cache)

    def test_planning(self, pages, client, monkeypatch):
        monkeypatch.chdir(ROOT)
        given = {**vars(kvkeeper.client), "View": View, "client": client}
        names = run_examples(pages["docs/planning.md"], **given)
        with contextlib.suppress(NotFound):  # The released page makes no cache.
            client.delete_cache("kept")
        assert names["planned"].bytes_per_token == 80 * 2 * 128
        assert resolve(names["config"]).groups[0].views == [names["view"]]

    def test_the_allocator(self, pages, client, capsys):
        def sample_sevens():
            with client.worker("sevens") as worker:
                for frame in worker:
                    frame.done(attachment=json.dumps([[7]] * frame.num_requests).encode())

        client.create_cache("sevens", config(attention()))
        with ThreadPoolExecutor() as pool, client.scheduler("sevens") as scheduler:
            pool.submit(sample_sevens)
            prompt = list(range(40))
            inputs = {"prompt_tokens": prompt, "tokens": prompt.copy(), "eos": 7, "samples": [7]}
            try:
                names = run_examples(
                    pages["docs/allocator.md"], scheduler=scheduler, Allocator=Allocator, **inputs
                )
            finally:
                client.delete_cache("sevens")
        assert capsys.readouterr().out == "first [7] True\n"
        assert names["allocation"].computed == 40

    def test_a_disconnected_worker_attaches_again(self, pages, client):
        def forward(frame):
            if frame.attachment == b"stall":
                eventually(lambda: client.get_cache("llama").status.header.epoch == 2)
            return frame.attachment

        client.create_cache("llama", config(attention()))
        names = {"contextlib": contextlib, "Aborted": Aborted, "client": client, "run": forward}
        with ThreadPoolExecutor() as pool, client.scheduler("llama") as scheduler:
            loop = pool.submit(lambda: exec(examples(pages["docs/failures.md"])[0], names))
            try:
                scheduler.run(new_request("a", 1, [1]))
                scheduler.submit(Step({"a": 1}, attachment=b"stall")).done(0.2)
                assert isinstance(scheduler.end_epoch("a test"), EpochEnded)
                assert scheduler.run(new_request("a", 1, [1], attachment=b"x")).attachment == b"x"
            finally:
                client.delete_cache("llama")
        assert isinstance(loop.exception(), NotFound)
