import contextlib
import json
import re
import time

from cluster_jobs import get_reason, make_quick_job
from jobs import make_command_job
from tests.harness.chaos import check_each_step_logged_once
from tests.harness.cluster import (
    IMAGE,
    OPERATOR_NAMESPACE,
    install_chart,
    kubectl,
    kubectl_get,
    restart_operator,
    wait_for_operator_pod,
)
from tests.harness.job import Job
from tests.harness.processes import run_command, wait_until

NODES = {"node-1", "node-2"}
SERVICE_CIDR = "10.96.0.0/16"
OPERATOR_PODS = ("pods", "-n", OPERATOR_NAMESPACE, "-l", "app.kubernetes.io/name=lockstep")


@contextlib.contextmanager
def cordoned(node):
    kubectl("cordon", node)
    try:
        yield
    finally:
        kubectl("uncordon", node)


@contextlib.contextmanager
def partitioned(node):
    # The tests reach Services through a node, so route SERVICE_CIDR through the connected node.
    (other,) = NODES - {node}
    address = kubectl_get("node", other)["status"]["addresses"][0]["address"]
    run_command(["ip", "route", "replace", SERVICE_CIDR, "via", address])
    run_command(["ip", "link", "set", node, "down"])
    try:
        yield
    finally:
        run_command(["ip", "link", "set", node, "up"])


@contextlib.contextmanager
def unrouted_service():
    """Leaves the operator's Service without endpoints."""

    def set_extra_selector(value):
        patch = json.dumps({"spec": {"selector": {"absent-label": value}}})
        kubectl("patch", "service", "lockstep", "-n", OPERATOR_NAMESPACE, "--patch", patch)

    set_extra_selector("set")
    try:
        yield
    finally:
        set_extra_selector(None)


def test_command_survives_an_operator_restart_with_a_slow_route(namespace):
    script = 'while sleep 0.5; do echo "attempt $TORCHELASTIC_RESTART_COUNT"; done'
    namespace.apply(make_command_job(["sh", "-c", script], {"image": IMAGE}))
    namespace.wait_for("script", lambda status: get_reason(status) == "Training")

    def get_pod_uids():
        return {pod["metadata"]["uid"] for pod in namespace.get_pods("script")}

    def count_lines(rank):
        return namespace.request("GET", "/v1/jobs/script/logs").count(b"[rank %d] attempt" % rank)

    pod_uids = get_pod_uids()
    with unrouted_service():
        restart_operator()
        time.sleep(6)  # Keep the operator unreachable for longer than heartbeatTimeoutSeconds (4).
    namespace.wait_for_service()
    for rank in range(2):
        count = count_lines(rank)
        wait_until(lambda r=rank, c=count: count_lines(r) > c, "new output", interval=0.3)
    assert get_pod_uids() == pod_uids
    assert b"] attempt 1" not in namespace.request("GET", "/v1/jobs/script/logs")


def test_no_step_is_repeated_through_scaling_drains_and_partitions(operator_namespace, tmp_path):
    job = Job.load_example("fashion-mlp").with_settings(
        {"training.epochs": 10_000, "training.logEvery": 1}
    )
    name = job.name
    operator = wait_for_operator_pod()
    healthy_node = operator["spec"]["nodeName"]
    (faulty_node,) = NODES - {healthy_node}

    def scale(replicas):
        operator_namespace.kubectl("scale", "tj", name, f"--replicas={replicas}")
        return operator_namespace.wait_for_steps(name, replicas)

    with cordoned(faulty_node):
        operator_namespace.apply(job)
        operator_namespace.wait_for_steps(name, 2)
    scale(4)
    scale(1)

    values = tmp_path / "values.json"
    values.write_text(json.dumps({"jobs": {name: job.manifest["spec"]}}))
    with cordoned(healthy_node):
        adopt = ["--take-ownership", "--force-conflicts", f"--values={values}"]
        install_chart(*adopt, f"--set=jobs.{name}.replicas=3")
        generation = operator_namespace.wait_for_steps(name, 3)["generation"]
        assert wait_for_operator_pod()["metadata"]["uid"] == operator["metadata"]["uid"]

        target_pod = next(
            pod
            for pod in operator_namespace.get_pods(name)
            if pod["spec"]["nodeName"] == faulty_node
        )
        operator_namespace.kubectl("delete", "pod", target_pod["metadata"]["name"])
        assert operator_namespace.wait_for_steps(name, 3)["generation"] > generation

    with cordoned(faulty_node):
        kubectl("drain", faulty_node, "--delete-emptydir-data", "--timeout=120s")
        operator_namespace.wait_for_steps(name, 3)
    scale(2)

    with cordoned(healthy_node):
        scale(3)
    with partitioned(faulty_node):
        operator_namespace.wait_for_steps(name, 2)
    before = operator_namespace.wait_for_steps(name, 3)

    restart_operator()
    after = operator_namespace.wait_for_steps(name, 3)
    assert after["step"] > before["step"]
    assert {worker["host"] for worker in after["workers"]} == {w["host"] for w in before["workers"]}

    scale(1)
    steps_per_epoch = after["totalSteps"] // 10_000
    step = operator_namespace.wait_for_steps(name, 1)["step"]
    operator_namespace.patch(name, training={"epochs": step // steps_per_epoch + 25})
    operator_namespace.kubectl("wait", "tj", name, "--for=condition=Finished", "--timeout=300s")
    status = operator_namespace.get_resource(name)["status"]
    assert status["phase"] == "Succeeded"
    assert status["validation"]["accuracy"] >= 0.88
    assert status["restarts"] == 0

    check_each_step_logged_once(operator_namespace.download(name), status["totalSteps"])
    log = operator_namespace.run_cli("logs", name)
    assert "checkpoint" not in log
    starts = [int(step) for step in re.findall(r"generation \d+: .* from step (\d+)", log)]
    assert len(starts) > 8
    assert starts == sorted(starts)
    assert "Regrouped" in operator_namespace.kubectl("events", "--for", f"trainingjob/{name}")
    install_chart()


def test_standby_operator_takes_over_when_the_leader_is_partitioned(namespace):
    def get_lease_holder():
        return kubectl_get("lease", "lockstep", "-n", OPERATOR_NAMESPACE)["spec"]["holderIdentity"]

    first = wait_for_operator_pod()
    (healthy_node,) = NODES - {first["spec"]["nodeName"]}
    with cordoned(first["spec"]["nodeName"]):
        kubectl("scale", "-n", OPERATOR_NAMESPACE, "deployment/lockstep", "--replicas=2")
        namespace.apply(make_quick_job(settings={"replicas": 1}).with_unlimited_steps())
        generation = namespace.wait_for_steps("quick", 1)["generation"]
        # `kubectl wait` would fail at once if the standby pod were not scheduled yet.
        is_running = f"--field-selector=spec.nodeName={healthy_node},status.phase=Running"
        wait_until(
            lambda: kubectl_get(*OPERATOR_PODS, is_running)["items"], "a standby", interval=0.5
        )
    assert get_lease_holder() == first["metadata"]["name"]

    with partitioned(first["spec"]["nodeName"]):
        wait_until(
            lambda: get_lease_holder() != first["metadata"]["name"], "a new holder", interval=0.5
        )

    def is_on_standby():
        status = kubectl_get("pod", "-n", OPERATOR_NAMESPACE, first["metadata"]["name"])["status"][
            "containerStatuses"
        ][0]
        return status["restartCount"] > 0 and not status["ready"]

    wait_until(is_on_standby, "the first operator to stand by", interval=0.5)
    kubectl("scale", "-n", OPERATOR_NAMESPACE, "deployment/lockstep", "--replicas=1")
    wait_until(
        lambda: len(kubectl_get(*OPERATOR_PODS)["items"]) == 1,
        "one operator pod to be deleted",
        interval=0.5,
    )
    assert namespace.wait_for_steps("quick", 1)["generation"] >= generation
    assert "checkpoint" not in namespace.run_cli("logs", "quick")
