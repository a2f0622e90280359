"""The dashboard, the alerts and their documents agree with each other and with the code."""

import re
import subprocess
import sys
from pathlib import Path

from ruamel.yaml import YAML

from orchestrator.monitoring.series import Series
from tests.support.servers import program

ROOT = Path(__file__).parents[2]
DASHBOARD, RULES = (
    ROOT / "helm/orchestrate/dashboards/orchestrate.json",
    ROOT / "helm/orchestrate/alerts/rules.yaml",
)
NAMES = {metric.name + "_total" * (metric.type == "counter") for metric in Series("", "").collect()}


def load(path):
    return YAML(typ="safe").load(path)


def names_in(path):
    return {re.sub("_(bucket|sum)$", "", name) for name in re.findall(r"\borchestrate_\w+", path.read_text())}


def promtool(*arguments):
    ran = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr


def test_the_dashboard_is_what_its_generator_prints():
    printed = subprocess.check_output([sys.executable, ROOT / "monitoring/dashboard.py"])
    assert printed == DASHBOARD.read_bytes(), "run: python monitoring/dashboard.py > " + str(DASHBOARD)


def test_the_alerts_pass_their_tests():
    promtool("check", "rules", "--lint-fatal", RULES)
    promtool("test", "rules", RULES.with_suffix(".test.yaml"))


def test_each_alert_is_seen_to_fire_and_has_a_runbook_entry():
    rules = load(RULES)["groups"][0]["rules"]
    checks = [
        check for test in load(RULES.with_suffix(".test.yaml"))["tests"] for check in test["alert_rule_test"]
    ]
    alerts = {rule["alert"] for rule in rules}
    assert {check["alertname"] for check in checks if check.get("exp_alerts")} == alerts
    assert set(re.findall("^## (.+)", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)) == alerts
    for rule in rules:
        assert rule["annotations"]["runbook"] == f"docs/runbook.md#{rule['alert'].lower()}"


def test_each_metric_is_documented_and_watched_and_no_other_is_named():
    assert names_in(ROOT / "docs/monitoring.md") == NAMES
    assert names_in(DASHBOARD) | names_in(RULES) == NAMES


def test_the_laptops_prometheus_is_configured_with_files_that_exist(tmp_path):
    services = load(ROOT / "monitoring/compose.yaml")["services"].values()
    for source, target, *_ in (volume.split(":") for service in services for volume in service["volumes"]):
        if source.startswith("."):
            (tmp_path / Path(target).name).unlink(missing_ok=True)
            (tmp_path / Path(target).name).symlink_to((ROOT / "monitoring" / source).resolve(strict=True))
    promtool("check", "config", tmp_path / "prometheus.yml")
    assert all(port.startswith("127.0.0.1:") for service in services for port in service["ports"])
