"""A real Prometheus scrapes the demo, and answers the dashboard's queries."""

import contextlib
import json
import re
import shutil
import urllib.parse
import urllib.request

import pytest
import yaml

from kvkeeper.client import Client
from tests.deploy.programs import ROOT, free_ports, run, running
from tests.support.harness import attention, config, eventually

CONFIG = ROOT / "deploy/prometheus"
RULES = yaml.safe_load((CONFIG / "alerts.yml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboards/kvkeeper.json").read_text())
QUERIES = {
    f"{panel['title']} {target['refId']}": target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel["targets"]
}


@pytest.fixture(scope="module")
def query(server, tmp_path_factory):
    """Returns the values of an expression, from a Prometheus with the shipped configuration."""
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_ports(1)[0]}"
    settings = yaml.safe_load((CONFIG / "prometheus.yml").read_text())
    settings["global"]["scrape_interval"] = "500ms"
    target = urllib.parse.urlsplit(server.metrics_url).netloc
    settings["scrape_configs"][0]["static_configs"][0]["targets"] = [target]
    (folder / "prometheus.yml").write_text(yaml.dump(settings))
    shutil.copy(CONFIG / "alerts.yml", folder)

    def values(expression):
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        with urllib.request.urlopen(url) as response:
            return [series["value"][1] for series in json.load(response)["data"]["result"]]

    def has_seen_a_round():
        with contextlib.suppress(OSError):
            return values("increase(kvkeeper_prefix_hit_tokens_total[1m]) > 0")

    paths = f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"
    demo = "kvkeeper", "demo", "--address", server.folder, "--role"
    with (
        running(*demo, "worker"),
        running(*demo, "scheduler", "--forever"),
        running("prometheus", f"--web.listen-address={address}", "--log.level=warn", *paths),
    ):
        eventually(has_seen_a_round, 120)
        yield values


@pytest.mark.parametrize("name", QUERIES)
def test_each_dashboard_query_returns_data(query, name):
    expression = re.sub(r"\$(instance|cache)", ".*", QUERIES[name])
    # One slow scrape makes every series stale until the next.
    eventually(lambda: set(query(expression.replace("$__rate_interval", "1m"))) - {"NaN"}, 30)


def test_alerts_read_only_metrics_that_exist(query):
    expressions = " ".join(rule["expr"] for rule in RULES)
    names = set(re.findall(r"(?:kvkeeper|process)_\w+", expressions))
    eventually(lambda: all(map(query, names)), 30)


def test_promtool_accepts_the_metrics_even_with_a_hostile_name(server):
    name = 'x"} 1\n\\\x1b[2J\x00é'
    with Client(server.folder) as client:
        client.create_cache(name, config(attention()))
        with urllib.request.urlopen(server.metrics_url) as response:
            run("promtool", "check", "metrics", input=response.read().decode())
        client.delete_cache(name)


def test_promtool_accepts_the_configuration_and_each_alert_passes_its_test():
    run("promtool", "check", "config", CONFIG / "prometheus.yml")
    tests = ROOT / "tests/deploy/alerts_test.yml"
    run("promtool", "test", "rules", tests)
    assert set(re.findall(r"alertname: (\w+)", tests.read_text())) == {r["alert"] for r in RULES}
