"""The commands, as an operator runs them."""

import json
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from kvkeeper.cli.main import main
from kvkeeper.client import Client, IndexEntry, Step
from kvkeeper.config.version import VERSION
from kvkeeper.demo.server_process import ServerProcess
from kvkeeper.server.observability import logs
from kvkeeper.v1 import errors
from tests.support.harness import Rig, attention, config, eventually, new_request

KVKEEPER = sys.executable, "-m", "kvkeeper.cli"
NO_PORTS = "--listen", "none", "--metrics-listen", "none"
HOSTILE = "[red]a[/red]\x1b[2J\x9b\u202e\r\n2027 ERROR forged :smile: ../%s"
MODEL = str(Path(__file__).parents[1] / "models/llama-3.1-8b.json")


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@pytest.fixture
def run(server):
    return lambda *words: CliRunner(env={"KVKEEPER_ADDRESS": server.address}).invoke(main, words)


def is_text(output):
    return output.replace("\n", "").isprintable() and "\n2027 ERROR" not in output


def test_help_and_version_import_nothing_heavy():
    code = f"""
import sys
from kvkeeper.cli.main import main
for words in [["--version"], ["--help"], *([name, "--help"] for name in {list(main.commands)})]:
    main(words, standalone_mode=False)
assert not {{"grpc", "numba", "numpy", "rich", "torch"}} & sys.modules.keys()
"""
    assert VERSION in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_every_flag_of_serve_is_also_a_variable(monkeypatch):
    serve = main.commands["serve"]
    context = serve.make_context("serve", [], parent=click.Context(main))
    for option in serve.params:
        monkeypatch.setenv("KVKEEPER_" + option.opts[0][2:].replace("-", "_").upper(), "given")
        assert option.resolve_envvar_value(context) == "given"


def test_a_server_starts_with_a_models_cache_within_its_memory_and_without_discovery():
    block = "import sys; sys.modules.update(grpc_health=None, grpc_reflection=None)"
    command = sys.executable, "-c", f"{block}; import kvkeeper.cli.__main__", "serve"
    flags = "--model", MODEL, "--memory", "0.5", "--max-model-len", "64", "--max-requests", "4"
    env = {"KVKEEPER_MAX_MEMORY": "64 MiB", "KVKEEPER_DISCOVERY": "0"}
    with ServerProcess(*flags, env=env, command=command) as server, Client(server.folder) as client:
        listed = client.list_caches()
        (cache,) = listed.caches
        assert (cache.name, len(cache.config.groups[0].layers)) == ("default", 32)
        assert 28 << 20 < cache.status.memory_bytes <= 32 << 20
        assert cache.status.memory_bytes + listed.free_bytes == 64 << 20
        with pytest.raises(errors.ResourceExhausted, match="--max-memory"):
            client.create_cache("more", config(attention(), num_blocks=100_000))


def test_sigterm_tells_clients_and_leaves_json_logs_and_no_sockets(folder, tmp_path):
    with (
        (tmp_path / "log").open("wb") as log,
        ServerProcess("--log-format", "json", folder=folder, log=log) as server,
        Client(server.address) as client,
    ):
        client.create_cache(HOSTILE, config(attention()))
        scheduler = client.scheduler(HOSTILE)
        pending = scheduler.submit(new_request(HOSTILE, 3, [1]))
        eventually(lambda: client.get_cache(HOSTILE).status.queued_steps)
        server.process.terminate()
        with pytest.raises(errors.Unavailable, match="the server is stopping"):
            pending.result(10)
        assert server.process.wait(10) == 0
    assert not list(folder.iterdir())
    text = (tmp_path / "log").read_text()
    records = [json.loads(line) for line in text.splitlines()]
    assert is_text(text)
    assert re.match("keeping caches on (the CPU|cuda)", records[0]["message"])
    assert [HOSTILE] in [record["values"] for record in records]


def test_sigterm_stops_a_server_that_is_still_compiling(folder, tmp_path):
    with subprocess.Popen(
        [*KVKEEPER, "serve", *NO_PORTS, "--socket-dir", folder],
        env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        assert "keeping caches on" in process.stderr.readline()
        assert "compiling kernels" in process.stderr.readline()
        process.terminate()
        output, log = process.communicate(timeout=60)
    assert (process.returncode, output, list(folder.iterdir())) == (0, "", [])
    assert log.endswith("stopping on SIGTERM\n")


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ("LISTEN={taken}", "--listen .*: Address already in use; choose another"),
        ("METRICS_LISTEN={taken}", "--metrics-listen .*: Address already in use; choose another"),
        ("LISTEN=0.0.0.0:0", "takes --tls-cert and --tls-key"),
        ("LISTEN=7411", "is not HOST:PORT"),
        ("SOCKET_DIR={folder}/" + "long" * 30, "choose a shorter one"),
        ("SOCKET_DIR=/dev/null/sockets", "Not a directory.*choose another"),
        ("SOCKET_GROUP=no such group", "create it, or give a number"),
        ("MAX_MEMORY=lots", "write it like 40GiB"),
        ("TOKEN_FILE={folder}/missing", "cannot read the token file"),
        ("NUMBA_CACHE_DIR=/dev/null/kernels", "set NUMBA_CACHE_DIR to a writable folder"),
    ],
)
def test_a_failed_start_is_one_line_that_says_what_to_do(folder, setting, advice):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        name, value = setting.format(taken=address, folder=folder).split("=")
        variables = {"LISTEN": "none", "METRICS_LISTEN": "none", "SOCKET_DIR": str(folder)}
        variables |= {"LOG_LEVEL": "warning", "DEVICE": "cpu", name: value}
        env = {key if "NUMBA" in key else f"KVKEEPER_{key}": v for key, v in variables.items()}
        ended = subprocess.run(
            [*KVKEEPER, "serve"], env=os.environ | env, capture_output=True, text=True, timeout=60
        )
    assert ended.returncode == 1
    assert re.fullmatch(f"Error: .*{advice}.*\n", ended.stderr)


def test_status_shows_which_blocks_are_live_cached_and_free(run, rig):
    ours = rig(config(attention(), num_blocks=9))
    ours.run(new_request("a", 16, [2], publish=[IndexEntry(0, 2, 16, bytes(32))]))
    ours.run(new_request("b", 20, [4, 5], release=["a"]))
    assert f"{ours.name}: 2 of 8 blocks in use (25%), 1 indexed\n·▒·██···\n" in run("status").output
    caches = json.loads(run("status", "--json").output)["caches"]
    (cache,) = (cache for cache in caches if cache["name"] == ours.name)
    expected = {"occupancy": "01022000", "live_requests": 1, "workers": 1, "has_scheduler": True}
    assert expected.items() <= cache.items()


def test_watch_refreshes_until_ctrl_c(server, client):
    interruptible = "env", "--default-signal=INT"  # A background job ignores it.
    command = *interruptible, *KVKEEPER, "status", "--watch", "--json", "--address", server.folder
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watcher:
        assert "watched" not in watcher.stdout.readline()
        client.create_cache("watched", config(attention()))
        assert any("watched" in line for line in watcher.stdout)
        watcher.send_signal(signal.SIGINT)
        assert watcher.wait(10) == 0
    client.delete_cache("watched")


def test_delete_spares_a_cache_in_use_unless_forced(run, client):
    client.create_cache("doomed", config(attention()))
    with client.scheduler("doomed") as scheduler:
        scheduler.run(Step())
        assert "add --force" in run("delete", "doomed").output
        assert run("delete", "doomed", "--force").exit_code == 0
    missing = run("delete", "doomed")
    assert missing.exit_code == 1
    assert missing.output.startswith("Error: there is no cache 'doomed'")


def test_drop_index_forgets_the_prefixes_and_spares_the_requests(run, rig):
    ours = rig(config(attention()))
    ours.run(new_request("a", 16, [1], publish=[IndexEntry(0, 1, 16, bytes(32))]))
    assert len(ours.client.index(ours.name)) == 1
    assert run("drop-index", ours.name).output == f"dropped the index of cache {ours.name!r}\n"
    assert not ours.client.index(ours.name)
    assert [request.id for request in ours.scheduler.requests()] == ["a"]
    assert run("drop-index", "absent").output.startswith("Error: there is no cache 'absent'")


def test_health_fails_for_a_server_that_is_absent_or_silent(run, folder):
    assert run("health").exit_code == 0
    absent = run("health", "--address", str(folder))
    assert (absent.exit_code, absent.output.count("\n")) == (1, 1)
    with socket.socket(socket.AF_UNIX) as silent:
        silent.bind(str(folder / "grpc.sock"))
        silent.listen()
        assert "no answer in time" in run("health", f"--address={folder}", "--timeout=0.1").output


def test_hostile_names_and_ids_stay_text_on_a_terminal(run, client):
    client.create_cache(HOSTILE, config(attention()))
    outputs = [
        run(*words).output
        for words in (["status"], ["status", "--json"], ["delete", "x"], ["delete", HOSTILE])
    ]
    assert all(is_text(output) and "[red]a[/red]" in output for output in outputs)
    with Rig(client, config(attention())) as ours, pytest.raises(errors.InvalidArgument) as refusal:
        ours.run(new_request(HOSTILE, 100, [1]))
    assert repr(HOSTILE) in str(refusal.value)


@pytest.mark.parametrize("name", logs.FORMATS)
def test_a_log_record_is_one_printable_line(name):
    try:
        raise ValueError(HOSTILE)
    except ValueError:
        record = logging.LogRecord("x", logging.ERROR, "", 0, "id %s", (HOSTILE,), sys.exc_info())
    line = logs.FORMATS[name]().format(record)
    assert line.isprintable()
    assert line.count("ERROR forged") >= 2


def test_only_long_work_reports_progress(caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    with logs.progress("quick"):
        pass
    monkeypatch.setattr(logs, "_QUICK_SECONDS", 0.01)
    with logs.progress("slow"):
        eventually(lambda: caplog.messages)
        time.sleep(0.01)
    assert re.fullmatch(r"slow: \d+ s so far slow: done in .* s", " ".join(caplog.messages))
