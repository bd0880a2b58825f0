"""The Python in the README and the docs runs as it is printed."""

import contextlib
import json
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kvkeeper.client
from kvkeeper.client import EpochEnded, Step
from kvkeeper.client.allocator import Allocator
from kvkeeper.config.resolve import resolve
from kvkeeper.demo.server_process import ServerProcess
from kvkeeper.v1.config_pb2 import View
from kvkeeper.v1.errors import Aborted, NotFound
from tests.support.harness import attention, config, eventually, new_request

ROOT = Path(__file__).parents[2]


def examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def run(page, **names):
    """Runs a page's examples in order, and returns the names that they leave."""
    for example in examples(f"docs/{page}.md"):
        exec(example, names)
    return names


def test_every_page_with_python_is_run():
    pages = {path.stem for path in ROOT.glob("docs/*.md") if examples(path)}
    assert pages == {"allocator", "engine", "failures", "planning", "vllm"}  # See tests/vllm.


def test_links_lead_to_files():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_readme_engine_answers(monkeypatch):
    pytest.importorskip("transformers")
    (serve,) = (line for line in examples("README.md", "sh") if line.startswith("kvkeeper serve"))
    scheduler, worker = ([sys.executable, "-c", code] for code in examples("README.md"))
    with ServerProcess(*shlex.split(serve)[2:]) as server:
        monkeypatch.setenv("KVKEEPER_ADDRESS", server.address)
        with subprocess.Popen(worker) as working, kvkeeper.client.Client() as client:
            try:
                text = subprocess.check_output(scheduler, text=True)
            finally:
                client.delete_cache("default")
    assert text.startswith(" Paris")
    assert working.returncode == 0


def test_writing_an_engine(server, client, monkeypatch):
    monkeypatch.setenv("KVKEEPER_ADDRESS", server.address)
    names = run("engine")
    assert [(r.id, r.num_computed_tokens) for r in names["scheduler"].requests()] == [("a", 24)]
    for cache in ("tutorial", "rank-0", "rank-1"):
        client.delete_cache(cache)


def test_planning(monkeypatch):
    monkeypatch.chdir(ROOT)
    names = run("planning", View=View, **vars(kvkeeper.client))
    assert names["planned"].bytes_per_token == 80 * 2 * 128
    assert resolve(names["config"]).groups[0].views == [names["view"]]


def test_the_allocator(client, capsys):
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
            names = run("allocator", scheduler=scheduler, Allocator=Allocator, **inputs)
        finally:
            client.delete_cache("sevens")
    assert capsys.readouterr().out == "first [7] True\n"
    assert names["allocation"].computed == 40


def test_a_dismissed_worker_attaches_again(client):
    def forward(frame):
        if frame.attachment == b"stall":
            eventually(lambda: client.get_cache("llama").status.header.epoch == 2)
        return frame.attachment

    client.create_cache("llama", config(attention()))
    names = {"contextlib": contextlib, "Aborted": Aborted, "client": client, "run": forward}
    with ThreadPoolExecutor() as pool, client.scheduler("llama") as scheduler:
        loop = pool.submit(lambda: exec(examples("docs/failures.md")[0], names))
        try:
            scheduler.run(new_request("a", 1, [1]))
            scheduler.submit(Step({"a": 1}, attachment=b"stall")).done(0.2)
            assert isinstance(scheduler.end_epoch("a test"), EpochEnded)
            assert scheduler.run(new_request("a", 1, [1], attachment=b"x")).attachment == b"x"
        finally:
            client.delete_cache("llama")
    assert isinstance(loop.exception(), NotFound)
