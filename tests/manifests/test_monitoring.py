"""The PodMonitor, the alert rules and the dashboard."""

import json
import re
import subprocess

import pytest
import yaml

from tests.support import programs
from tests.support.chart import CHART, render
from tests.support.machine import REPOSITORY

ALERTS = CHART / "files/alerts.yaml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}
DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]

GPU = {"gpu": "gpu-3"}
TICKET = GPU | {"serial": "1324", "pci_bus_id": "0000:3b:00.0"}
# An alert, a series that raises it, that series when bad and when well, and the minutes until it fires.
CASES = [
    ("GpuDraDown", "up", {}, "0x90", "1x90", 5),
    ("GpuDraNotServing", "gpu_dra_registered", {}, "0x90", "1x90", 10),
    ("GpuDraNotServing", "gpu_dra_leader", {}, "0x90", "1x90", 10),
    ("GpuDraNvmlDown", "gpu_dra_nvml_up", {}, "0x90", "0x20 1x70", 30),
    ("GpuDraPrepareFailing", "nvidia_dra_node_prepare_errors_total", {}, "1+1x90", "1 2 2x90", 11),
    ("GpuDraUnprepareFailing", "nvidia_dra_node_unprepare_errors_total", {}, "1+1x90", "1 2 2x90", 11),
    ("GpuDraConfigRejected", "gpu_dra_config_ok", {}, "0x90", "1x90", 5),
    ("GpuLayoutFailed", 'gpu_dra_gpu_rule_state{state="failed"', GPU, "1x90", "1 1 stale", 10),
    ("GpuFaulty", "gpu_dra_gpu_healthy", TICKET, "0x90", "0 0 1x90", 10),
    ("GpuResetFailed", "gpu_dra_gpu_reset_failed", GPU, "1x90", "0x90", 5),
    ("GpuRemapPending", "gpu_dra_gpu_remap_pending", GPU, "1x90", "0x90", 60),
]


def promtool(*words):
    done = subprocess.run([programs.promtool(), *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def series(metric, values, **labels):
    pairs = ",".join(f'{key}="{value}"' for key, value in (labels | {"job": "gpu-dra"}).items())
    return {"series": f"{metric}{',' if '{' in metric else '{'}{pairs}}}", "values": values}


def run_rules(tmp_path, *tests):
    tests = [{"interval": "1m", "input_series": given, "alert_rule_test": seen} for given, seen in tests]
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": tests}))
    return promtool("test", "rules", tmp_path / "test.yaml")


@pytest.mark.parametrize(("alert", "metric", "labels", "bad", "well", "minutes"), CASES)
def test_an_alert_fires_in_time_and_only_for_the_bad_node(
    tmp_path, alert, metric, labels, bad, well, minutes
):
    about = labels | {"node": "bad"}
    summary = re.sub(r"{{ \$labels\.(\w+) }}", lambda m: about[m[1]], RULES[alert]["annotations"]["summary"])
    fired = {"exp_labels": about | RULES[alert]["labels"], "exp_annotations": {"summary": summary}}
    given = [series(metric, bad, **about), series(metric, well, **labels, node="well")]
    seen = [
        {"alertname": alert, "eval_time": f"{minutes - 1}m", "exp_alerts": []},
        {"alertname": alert, "eval_time": f"{minutes}m", "exp_alerts": [fired]},
    ]
    assert "SUCCESS" in run_rules(tmp_path, (given, seen))


def test_every_alert_has_a_case():
    assert {case[0] for case in CASES} == RULES.keys()


def test_a_follower_in_a_long_upgrade_raises_nothing(tmp_path):
    given = [series("gpu_dra_leader", f"{leads}x30", node="a", pod=leads) for leads in (0, 1)]
    seen = [{"alertname": "GpuDraNotServing", "eval_time": "20m", "exp_alerts": []}]
    assert "SUCCESS" in run_rules(tmp_path, (given, seen))


def test_the_dashboards_queries_parse(tmp_path):
    rules = [{"record": f"query_{i}", "expr": one.replace("$node", ".*")} for i, one in enumerate(QUERIES)]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "queries", "rules": rules}]}))
    assert f"{len(QUERIES)} rules found" in promtool("check", "rules", tmp_path / "rules.yaml")


def test_only_the_drivers_metrics_are_queried():
    source = (REPOSITORY / "dra_driver/node/metrics.py").read_text()
    names = re.findall(r'"((?:gpu|nvidia)_dra_[\w{}]+)"', source)
    defined = {name.format(operation=operation) for name in names for operation in ("prepare", "unprepare")}
    text = " ".join([*QUERIES, *(rule["expr"] for rule in RULES.values())])
    queried = {re.sub(r"_(total|bucket)$", "", name) for name in re.findall(r"(?:gpu|nvidia)_dra_\w+", text)}
    assert queried and queried <= defined


def test_the_chart_installs_them_unchanged():
    on = {"enabled": True}
    monitoring = {"labels": {"release": "metrics"}, "podMonitor": on, "alerts": on, "dashboard": on}
    objects = render({"monitoring": monitoring})
    monitor, rules = objects["PodMonitor", "gpu-dra"], objects["PrometheusRule", "gpu-dra"]
    dashboard = objects["ConfigMap", "gpu-dra-dashboard"]
    pod = objects["DaemonSet", "gpu-dra"]["spec"]["template"]

    assert rules["spec"] == yaml.safe_load(ALERTS.read_text())
    assert json.loads(dashboard["data"]["gpu-dra.json"]) == DASHBOARD
    assert {one["metadata"]["labels"]["release"] for one in (monitor, rules, dashboard)} == {"metrics"}
    assert monitor["spec"]["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert (
        monitor["spec"]["podMetricsEndpoints"][0]["port"] == pod["spec"]["containers"][0]["ports"][0]["name"]
    )
