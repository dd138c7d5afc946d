"""A real Prometheus, with the plain config as it is shipped, beside a server under load."""

import json
import math
import re
from contextlib import suppress
from urllib.parse import urlencode

import pytest

from tests.deploy.chart import CHART, ROOT
from tests.deploy.traffic import traffic
from tests.servers import wait_for

pytestmark = pytest.mark.timeout(1800)  # The first test builds the image.

DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
VARIABLES = {"$job": "warmserve", "$model": ".*", "$__rate_interval": "10m"}
PORT = 9090  # In the pod's own network namespace.


class Prometheus:
    def __init__(self, pod):
        self._pod = pod

    def api(self, path, **parameters):
        status, body = self._pod.get("127.0.0.1", PORT, f"/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200, body
        return json.loads(body)["data"]

    def is_ready(self):
        with suppress(OSError):
            return self._pod.get("127.0.0.1", PORT, "/-/ready")[0] == 200

    def numbers(self, query):
        """Leaves NaN out, which a panel shows as no data."""
        values = (float(s["value"][1]) for s in self.api("query", query=fill(query))["result"])
        return [value for value in values if not math.isnan(value)]

    def alerts(self, name):
        alerts = self.api("alerts")["alerts"]
        active = [alert["labels"] for alert in alerts if alert["state"] in ("pending", "firing")]
        return [labels for labels in active if labels["alertname"] == name]


def fill(query):
    return re.sub(r"\$\w+", lambda match: VARIABLES[match[0]], query)


@pytest.fixture(scope="module")
def prometheus(standalone, tmp_path_factory):
    node, pod = standalone
    folder = tmp_path_factory.mktemp("prometheus")
    flags = [f"--config.file={ROOT}/deploy/prometheus/prometheus.yml"]
    flags += [f"--storage.tsdb.path={folder}/data", f"--web.listen-address=127.0.0.1:{PORT}"]
    process = pod.start(["prometheus", *flags], folder / "log")
    prometheus = Prometheus(pod)
    wait_for(prometheus.is_ready, "Prometheus to start")
    wait_for(lambda: prometheus.numbers("up == 1"), "the first scrape")
    with traffic(node, pod, ["vit", "unwarmed", "llama", "llama"]) as client:
        for model in ("vit", "unwarmed", "llama"):
            client.answers(model, at_least=10)
        yield prometheus
    process.kill()


def test_every_panel_has_data(prometheus):
    queries = [t["expr"] for panel in DASHBOARD["panels"] for t in panel.get("targets", ())]

    def empty():
        return [query for query in queries if not prometheus.numbers(query)]

    with suppress(TimeoutError):
        wait_for(lambda: not empty(), "data", timeout=90)
    assert queries
    assert empty() == []


def test_every_variable_has_values(prometheus):
    found = {}
    for variable in DASHBOARD["templating"]["list"]:
        if match := re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]):
            selector = {"match[]": fill(match[1])}
            found[variable["name"]] = prometheus.api(f"label/{match[2]}/values", **selector)
    assert found == {"job": ["warmserve"], "model": ["cold", "llama", "unwarmed", "vit"]}


def test_every_series_of_the_alerts_is_exported(prometheus):
    (group,) = prometheus.api("rules")["groups"]
    selectors = {
        selector
        for rule in group["rules"]
        for selector in re.findall(r"\w+\{[^}]*\}", rule["query"])
    }
    assert selectors
    assert [selector for selector in selectors if not prometheus.numbers(selector)] == []


def test_a_real_onednn_miss_raises_its_alert(prometheus):
    alerts = wait_for(lambda: prometheus.alerts("WarmserveOnednnMisses"), "the alert", timeout=90)
    assert [alert["model"] for alert in alerts] == ["unwarmed"]


def test_the_first_recompile_raises_its_alert(prometheus, standalone):
    recompiles = "sum(warmserve_recompile_seconds_count)"
    assert prometheus.numbers(recompiles) == [0]
    assert prometheus.alerts("WarmserveRecompiled") == []

    with traffic(*standalone, ["cold"]) as client:
        client.answers("cold")

    (alert,) = wait_for(lambda: prometheus.alerts("WarmserveRecompiled"), "the alert", timeout=90)
    assert (alert["model"], alert["reason"]) == ("cold", "first_call")
    assert prometheus.numbers(recompiles) == [1]
    (annotation,) = DASHBOARD["annotations"]["list"]
    assert prometheus.numbers(annotation["expr"])
