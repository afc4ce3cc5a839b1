"""The dashboards and alerts, against real Prometheus and Grafana's own schema."""

import concurrent.futures
import contextlib
import copy
import json
import math
import re
import shutil
import subprocess
import threading
import time
import urllib.parse
import urllib.request

import pytest
import yaml
from cluster import Cluster, Etcd, eventually, free_port
from harness import ROOT
from telemetry import Scrape, tiny_model

pytestmark = pytest.mark.monitoring

DASHBOARDS = {path.stem: json.loads(path.read_text()) for path in ROOT.glob("deploy/grafana/*.json")}
RULES = ROOT / "deploy/prometheus/alerts.yaml"
ALERTS = {
    rule["alert"]: rule["expr"] for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]
}


def run(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def test_every_alert_fires_when_it_should():
    cases = RULES.with_name("alerts_test.yaml")
    result = run("promtool", "test", "rules", cases)
    assert result.returncode == 0, result.stdout
    checks = [check for case in yaml.safe_load(cases.read_text())["tests"] for check in case["alert_rule_test"]]
    assert {check["alertname"] for check in checks if check["exp_alerts"]} == ALERTS.keys()


def test_the_dashboards_pass_grafanas_schema(tmp_path):
    shutil.copytree(ROOT / "tests/grafana", tmp_path, dirs_exist_ok=True)
    installed = run("npm", "install", "--ignore-scripts", "--no-audit", "--prefer-offline", cwd=tmp_path)
    assert installed.returncode == 0, installed.stdout

    # These show that the check can fail.
    misspelled, mistyped = copy.deepcopy(DASHBOARDS["service"]), copy.deepcopy(DASHBOARDS["service"])
    misspelled["panels"][0]["targets"][0]["legendformat"] = ""
    mistyped["panels"][0]["fieldConfig"]["defaults"]["thresholds"]["mode"] = "relative"
    files = {**DASHBOARDS, "misspelled": misspelled, "mistyped": mistyped}
    for name, dashboard in files.items():
        source = f'export const dashboard: import("./schema").Dashboard = {json.dumps(dashboard, indent=1)};'
        (tmp_path / f"{name}.ts").write_text(source)
    flags = ["--noEmit", "--strict", "--skipLibCheck", "--module", "preserve"]
    result = run("node_modules/.bin/tsc", *flags, *(f"{name}.ts" for name in files), cwd=tmp_path)
    assert set(re.findall(r"^(\S+)\.ts\(", result.stdout, re.MULTILINE)) == {"misspelled", "mistyped"}, result.stdout
    assert DASHBOARDS.keys() == {"service", "workers", "control"}


@contextlib.contextmanager
def prometheus(folder, roles):
    """Scrapes the roles, and yields a function that calls its API."""
    targets = [urllib.parse.urlsplit(role.addresses["Metrics"]).netloc for role in roles]
    job = {"job_name": "weft", "static_configs": [{"targets": targets, "labels": {"namespace": "test"}}]}
    config = folder / "prometheus.yaml"
    config.write_text(json.dumps({"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--config.file={config}", f"--storage.tsdb.path={folder}/series", f"--web.listen-address={address}"]

    def call(path, **parameters):
        url = f"http://{address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        return json.load(urllib.request.urlopen(url))["data"]

    with subprocess.Popen(["prometheus", *flags], stderr=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: answers(call))
            yield call
        finally:
            process.kill()


def answers(call):
    with contextlib.suppress(OSError):
        return call("query", query="up")["result"]


@contextlib.contextmanager
def load(router):
    """Shared prefixes, constraints, more tokens than the caches hold, and each kind of refusal."""
    long = {"model": "tiny", "prompt": "shared " * 20, "max_tokens": 600, "ignore_eos": True}
    requests = [
        lambda _: ({**long, "n": 8}, 200),
        lambda turn: ({**long, "ignore_eos": False, "structured_outputs": {"regex": f"[a-z]{{20}}{turn}"}}, 200),
        lambda _: ({**long, "n": 65}, 429),
        lambda _: ({**long, "model": "unplaced"}, 503),
    ]
    done = threading.Event()

    def repeat(request):
        turn = 0
        while not done.wait(0.1):
            router.json("/v1/completions", *request(turn := turn + 1))

    with concurrent.futures.ThreadPoolExecutor(len(requests)) as pool:
        clients = pool.map(repeat, requests)
        try:
            yield
        finally:
            done.set()
        list(clients)


def test_every_panel_and_alert_has_data_from_a_loaded_cluster(tmp_path):
    with Etcd(tmp_path, members=1) as etcd, Cluster(etcd, {"WEFT_METRICS_PORT": "0"}) as cluster:
        router, tiny = cluster.router("--max-streams=64"), tiny_model(tmp_path / "tiny")
        roles = [router, cluster.controller(), *(cluster.worker(name, kv_cache="256KiB") for name in "ab")]
        cluster.admin("model", "add", tiny, "--name=tiny", "--random-weights", "--replicas=2")
        cluster.admin("model", "add", tiny, "--name=unplaced", "--random-weights", "--selector=pool=none")
        eventually(lambda: Scrape(router).total("weft_router_workers") == 2)

        queries = {
            f"{name}: {panel['title']}: {target['refId']}": target["expr"]
            for name, dashboard in DASHBOARDS.items()
            for panel in dashboard["panels"]
            for target in panel["targets"]
        }
        for name, expression in ALERTS.items():
            # A healthy cluster crosses no threshold, so it is the measure that must have data.
            queries[name] = re.fullmatch(r"(.*)\s[<>] [\d.]+\s*", expression, re.DOTALL)[1]

        with load(router), prometheus(tmp_path, roles) as call:

            def values(query):
                series = call("query", query=query)["result"]
                return [value for one in series if math.isfinite(value := float(one["value"][1]))]

            # With each variable at All, and then with one value of each.
            for choice in [(".*", ".*", ".*"), ("test", "tiny", "(a|b)")]:
                variables = dict(
                    zip(["$namespace", "$model", "$worker", "$__rate_interval"], [*choice, "1m"], strict=True)
                )

                def filled(query, variables=variables):
                    return re.sub(r"\$\w+", lambda found: variables[found[0]], query)

                empty, deadline = queries, time.monotonic() + 60
                while empty := {name: query for name, query in empty.items() if not values(filled(query))}:
                    assert time.monotonic() < deadline, list(empty)
                    time.sleep(0.5)

            for variable in (one for dashboard in DASHBOARDS.values() for one in dashboard["templating"]["list"][1:]):
                selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
                assert call(f"label/{label}/values", **{"match[]": filled(selector)}), variable["name"]
            eventually(lambda: sum(values("weft_worker_preemptions_total")) > 0)

        for role in roles:
            checked = run("promtool", "check", "metrics", input=Scrape(role).text)
            assert checked.returncode == 0, checked.stdout
