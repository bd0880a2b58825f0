"""What a scrape says."""

import re
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvkeeper.client import EpochEnded, IndexEntry, Step
from kvkeeper.server.observability.metrics import metrics_of
from kvkeeper.server.server import Server
from kvkeeper.server.settings import Settings
from kvkeeper.v1.errors import InvalidArgument
from tests.support.harness import attention, config, eventually, new_request, status


def scrape(server):
    with urllib.request.urlopen(server.metrics_url) as response:
        families = text_string_to_metric_families(response.read().decode())
    return [sample for family in families for sample in family.samples]


def series(server, cache):
    """Such as {"tokens_total decode": 1}."""
    return {
        " ".join([sample.name.removeprefix("kvkeeper_"), *sample.labels.values()]): sample.value
        for sample in scrape(server)
        if sample.labels.pop("cache", None) == cache
    }


def test_metrics_follow_the_steps(server, rig):
    ours = rig(config(attention()))
    ours.run(new_request("a", 20, [1, 2], publish=[IndexEntry(0, 1, 16, bytes(32))]))
    ours.run(Step({"a": 1}, publish=[IndexEntry(0, 2, 32, bytes(32))]))
    ours.run(new_request("b", 4, [1, 3], computed=16, zero=[3]))
    with pytest.raises(InvalidArgument):
        ours.run(Step({"a": 100}))
    expected = {
        "steps_total": 3,
        "tokens_total prefill": 24,
        "tokens_total decode": 1,
        "prefix_hit_tokens_total": 16,
        "moved_bytes_total": 16 * 2 * 4 * 4,
        "live_requests": 2,
        "blocks": 63,
        "blocks_in_use": 3,
        "blocks_indexed": 1,
        "dropped_index_entries_total": 1,
        "workers": 1,
        "schedulers": 1,
        "queued_steps": 0,
        "refused_steps_total invalid_argument": 1,
        "refused_steps_total aborted": 0,
        "step_phase_seconds_count worker": 3,
        "step_phase_seconds_count moves": 1,
    }
    found = series(server, ours.name)
    assert {name: found[name] for name in expected} == expected
    assert found["cache_memory_bytes"] == status(ours).memory_bytes


def test_a_failed_worker_shows_as_a_recovery_and_then_a_stall(server, rig):
    ours = rig(config(attention()))
    pending = ours.scheduler.submit(new_request("a", 3, [1]))
    ours.worker.next_frame(timeout=10)
    ours.worker.close()
    with pytest.raises(EpochEnded):
        pending.result()
    ours.scheduler.submit(new_request("a", 3, [1]))
    eventually(lambda: series(server, ours.name)["stalled"])
    found = series(server, ours.name)
    assert found["recoveries_total worker_failed"] == found["queued_steps"] == 1


def test_a_hostile_name_is_only_a_label_and_goes_with_its_cache(server, client):
    name = 'x"} 1\nforged_metric{a="\\\x1b[2J'
    client.create_cache(name, config(attention()))
    assert series(server, name)["blocks"] == 63
    assert not [sample for sample in scrape(server) if "forged" in sample.name]
    client.delete_cache(name)
    assert series(server, name) == {}


def test_requests_add_no_series(server, rig):
    ours = rig(config(attention()))
    before = series(server, ours.name).keys()
    for number in range(1, 6):
        ours.run(new_request(f"request {number}", 2, [number]))
    assert series(server, ours.name).keys() == before


def test_a_scrape_does_not_wait_for_a_step_or_a_new_cache(tmp_path_factory):
    settings = Settings(listen="", metrics_listen="", socket_dir=tmp_path_factory.mktemp("s"))
    with Server(settings) as server:
        server.start()
        cache, _ = server.registry.create("c", config(attention()))
        with cache.store.lock, server.registry._changing:
            metrics = metrics_of(server.registry, {})
            assert metrics.get_sample_value("kvkeeper_blocks", {"cache": "c"}) == 63


def test_the_manual_lists_every_metric(server, rig):
    rig(config(attention()))
    manual = (Path(__file__).parents[2] / "docs/operations.md").read_text()
    names = {re.sub("_(bucket|count|sum)$", "", sample.name) for sample in scrape(server)}
    ours = {name.removeprefix("kvkeeper_") for name in names if name.startswith("kvkeeper_")}
    assert not ours - set(re.findall(r"`(\w+)`", manual))
