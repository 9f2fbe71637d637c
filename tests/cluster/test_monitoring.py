import json
import os
import re

import pytest
import yaml

from cluster_jobs import make_quick_job
from prometheus_fixture import Prometheus, check_metrics
from tests.harness import REPOSITORY
from tests.harness.cluster import CHART, kubectl_get, wait_for_operator_pod
from tests.harness.lockstep_process import fetch_text
from tests.harness.processes import run_command

ALERTS = CHART / "files" / "alerts.yaml"


def find_expressions(node):
    if isinstance(node, dict):
        yield from [node["expr"]] if "expr" in node else find_expressions(list(node.values()))
    elif isinstance(node, list):
        for item in node:
            yield from find_expressions(item)


def test_the_chart_passes_lint_and_has_monitors_where_their_crds_exist():
    run_command(["helm", "lint", "--strict", CHART])
    kinds = ("PodMonitor", "ServiceMonitor", "PrometheusRule")
    versions = [f"--api-versions=monitoring.coreos.com/v1/{kind}" for kind in kinds]
    text = run_command(
        ["helm", "template", CHART, *versions, "--set=monitoring.labels.release=ours"]
    )
    objects = {item["kind"]: item for item in yaml.safe_load_all(text)}
    assert all(objects[kind]["metadata"]["labels"] == {"release": "ours"} for kind in kinds)
    assert objects["PrometheusRule"]["spec"] == yaml.safe_load(ALERTS.read_text())
    assert len(list(map(json.loads, objects["ConfigMap"]["data"].values()))) == 2


def test_each_alert_fires_when_it_should():
    run_command(["promtool", "check", "rules", ALERTS])
    run_command(["promtool", "test", "rules", REPOSITORY / "tests/cluster/alert_cases.yaml"])


def use_kubernetes_discovery(scrape_config, directory):
    scrape_config["kubernetes_sd_configs"][0]["kubeconfig_file"] = os.environ["KUBECONFIG"]
    return f"{os.environ['UPSTREAM_PROMETHEUS']}/bin/prometheus"


def use_file_discovery(scrape_config, directory):
    """Debian's Prometheus lacks Kubernetes discovery, so list the same pods in a file."""
    (discovery,) = scrape_config.pop("kubernetes_sd_configs")
    targets = [
        {
            "targets": [f"{pod['status']['podIP']}:{port['containerPort']}"],
            "labels": {
                "__meta_kubernetes_namespace": pod["metadata"]["namespace"],
                "__meta_kubernetes_pod_name": pod["metadata"]["name"],
                "__meta_kubernetes_pod_container_port_name": port["name"],
            },
        }
        for pod in kubectl_get("pods", "-A", "-l", discovery["selectors"][0]["label"])["items"]
        for port in pod["spec"]["containers"][0]["ports"]
        if "podIP" in pod["status"]
    ]
    file = directory / f"{scrape_config['job_name']}.json"
    file.write_text(json.dumps(targets))
    scrape_config["file_sd_configs"] = [{"files": [str(file)]}]
    return "prometheus"


@pytest.mark.parametrize("discover", [use_kubernetes_discovery, use_file_discovery])
def test_every_dashboard_and_alert_query_returns_data(namespace, tmp_path, discover):
    namespace.apply(make_quick_job().with_unlimited_steps())
    namespace.apply(
        make_quick_job(
            "diverged", {"replicas": 1, "data.scale": 1e30, "optimizer": {"type": "sgd"}}
        )
    )
    status = namespace.wait_for_steps("quick", 2)
    check_metrics(fetch_text(status["workers"][0]["metricsUrl"]))
    check_metrics(fetch_text(f"http://{wait_for_operator_pod()['status']['podIP']}:9464/metrics"))

    config = yaml.safe_load((REPOSITORY / "k8s" / "prometheus.yaml").read_text())
    (program,) = {discover(scrape_config, tmp_path) for scrape_config in config["scrape_configs"]}
    variables = {"$namespace": namespace.name, "$job": "quick", "$__rate_interval": "1m"}
    panels = [
        re.sub(r"\$\w+", lambda name: variables[name[0]], expression)
        for file in CHART.glob("files/*.json")
        for expression in find_expressions(json.loads(file.read_text()))
    ]
    # Strip each alert's threshold, so that its expression returns data for a healthy job.
    alerts = [
        re.sub(r"[<>] \S+$", "", item)
        for item in find_expressions(yaml.safe_load(ALERTS.read_text()))
    ]
    assert len(panels) > 20

    with Prometheus(tmp_path, {**config, "rule_files": [str(ALERTS)]}, program) as prometheus:

        def wait_for_values(expression):
            def query_values():
                found = [float(series["value"][1]) for series in prometheus.query(expression)]
                return found if all(-1 <= value < 1e12 for value in found) else None

            return prometheus.wait_for(query_values, expression, interval=0.5)

        assert (
            len(
                wait_for_values(
                    f'rate(lockstep_steps_total{{namespace="{namespace.name}"}}[1m]) > 0'
                )
            )
            > 0
        )
        for expression in panels + alerts:
            assert (
                all(value <= 1.0001 for value in wait_for_values(expression))
                or " / " not in expression
            )
        for metric in ("lockstep_job_workers", "lockstep_workers"):
            assert set(
                wait_for_values(f'{metric}{{namespace="{namespace.name}", training_job="quick"}}')
            ) == {2}
        diverged_selector = f'namespace="{namespace.name}", training_job="diverged"'
        assert wait_for_values(
            f'ALERTS{{alertname="LockstepJobDiverged", {diverged_selector}}}'
        ) == [1]
