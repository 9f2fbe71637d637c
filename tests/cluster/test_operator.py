import json

import pytest
import yaml

from cluster_jobs import get_message, get_reason, make_quick_job
from tests.harness import REPOSITORY
from tests.harness.cluster import IMAGE, kubectl_get
from tests.harness.job import Job
from tests.harness.processes import HarnessError, wait_until


def make_pod_template(**spec):
    return {"template": {"spec": spec}}


def test_crd_rejects_invalid_updates_and_immutable_field_changes(namespace):
    namespace.apply(make_quick_job(settings={"suspend": True}))
    for change, expected_text in [
        ({"optimizer": {"learningRate": 0.5}}, "optimizer is immutable"),
        ({"training": {"seed": 2}}, "training.seed is immutable"),
        ({"sync": {"strategy": "allReduce"}}, "sync.strategy is immutable"),
        ({"training": {"epochs": 3}}, "exactly one of epochs and steps"),
        ({"minReplicas": 3}, "would never run"),
        ({"replicas": 0}, "spec.replicas"),
    ]:
        with pytest.raises(HarnessError, match=expected_text):
            namespace.patch("quick", **change)
    with pytest.raises(HarnessError, match=r"unknown field .*replicaz"):
        namespace.apply(make_quick_job("misspelled", {"replicaz": 2}))
    namespace.patch("quick", sync={"backend": "gloo"}, training={"steps": 60})
    assert namespace.wait_for("quick", bool)["phase"] == "Suspended"


def test_each_example_is_accepted(namespace):
    for directory in ("examples", "k8s/examples"):
        for file in (REPOSITORY / directory).glob("*.yaml"):
            namespace.kubectl("create", "--dry-run=server", f"--filename={file}")


def test_image_runs_an_example_without_the_operator(namespace):
    container = {
        "name": "alone",
        "image": IMAGE,
        "args": ["run", "/examples/fashion-mlp.yaml", "--set", "training.steps=20"],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    spec = {
        "restartPolicy": "Never",
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [container],
    }
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "alone"}, "spec": spec}
    namespace.kubectl("create", manifest=pod)
    namespace.kubectl(
        "wait", "pod/alone", "--for=jsonpath={.status.phase}=Succeeded", "--timeout=120s"
    )


def test_job_with_a_maximal_name_is_suspended_resumed_extended_and_expires(namespace):
    name = "1." + "x" * 251
    namespace.apply(
        make_quick_job(name, {"workersPerPod": 2, "replicas": 1}).with_unlimited_steps()
    )
    namespace.wait_for_steps(name, 2)
    (pod,) = namespace.get_pods(name)
    assert pod["spec"]["automountServiceAccountToken"] is False
    (policy,) = kubectl_get("networkpolicies", "-n", namespace.name)["items"]
    assert policy["spec"]["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()

    namespace.patch(name, suspend=True)
    step = namespace.wait_for(name, lambda status: status["phase"] == "Suspended")["step"]
    namespace.patch(name, suspend=False, training={"steps": step + 10})
    assert namespace.wait_until_finished(name)["step"] == step + 10
    namespace.patch(name, training={"steps": step + 20})
    assert namespace.wait_until_finished(name)["step"] == step + 20
    assert f"from the checkpoint of step {step}\n" in namespace.run_cli("logs", name)

    uid = namespace.get_resource(name)["metadata"]["uid"]
    namespace.patch(name, ttlSecondsAfterFinished=0)
    wait_until(
        lambda: uid.encode() in namespace.request("GET", "/v1/results"), "its results", interval=0.3
    )
    assert not kubectl_get("tj", "-n", namespace.name)["items"]
    assert b"Succeeded" in namespace.request("GET", f"/v1/results/{uid}/logs")


def test_status_reports_why_a_job_is_pending(namespace):
    pending_cases = {
        "large": ({"resources": {"requests": {"cpu": "500"}}}, "Unschedulable", "Insufficient cpu"),
        "missing-pvc": ({"data.claim": "absent"}, "Unschedulable", '"absent" not found'),
        "missing-image": (
            {
                "image": "localhost/absent",
                **make_pod_template(containers=[{"imagePullPolicy": "Never"}]),
            },
            "ErrImageNeverPull",
            "localhost/absent",
        ),
    }
    for name, (settings, _, _) in pending_cases.items():
        namespace.apply(make_quick_job(name, {"replicas": 1, **settings}))
    for name, (_, expected_reason, expected_text) in pending_cases.items():
        status = namespace.wait_for(
            name,
            lambda status, expected_reason=expected_reason: get_reason(status) == expected_reason,
        )
        assert status["phase"] == "Pending"
        assert expected_text in get_message(status)

    namespace.patch("large", resources=None)
    assert namespace.wait_until_finished("large")["restarts"] == 0

    namespace.kubectl("create", "quota", "none", "--hard=pods=0")
    # The API server enforces a quota only once it has seen it.
    namespace.kubectl("wait", "quota/none", "--for=jsonpath={.status.hard.pods}=0", "--timeout=90s")
    namespace.apply(make_quick_job("over-quota"))
    namespace.wait_for("over-quota", lambda status: get_reason(status) == "QuotaExceeded")
    namespace.kubectl("delete", "quota", "none")
    assert namespace.wait_until_finished("over-quota")["phase"] == "Succeeded"


def test_status_reports_why_a_job_failed(namespace):
    failing = {"name": "copy", "image": IMAGE, "command": ["sh", "-c", "echo no bucket; exit 3"]}
    namespace.make_pvc("single", "ReadWriteOnce")
    no_retry = {"backoffLimit": 0, "replicas": 1}
    fashion = Job.load_example("fashion-mlp").get("data.train")
    failures = {
        "out-of-memory": (
            {**no_retry, "data.train": fashion, "resources": {"limits": {"memory": "48Mi"}}},
            "ran out of memory",
        ),
        "no-dns": (
            {
                **no_retry,
                "sync": {"heartbeatTimeoutSeconds": 1, "stallTimeoutSeconds": 1},
                **make_pod_template(dnsPolicy="None", dnsConfig={"nameservers": ["127.0.0.1"]}),
            },
            "can it reach https://lockstep",
        ),
        "failed-init": ({**no_retry, **make_pod_template(initContainers=[failing])}, "no bucket"),
        "missing-file": ({**no_retry, "data.train.inputs": "absent.npy"}, "/data/absent.npy"),
        "misspelled": (make_pod_template(tolerashuns=[]), "tolerashuns"),
        "single-node-pvc": ({"output": {"claim": "single"}}, "not ReadWriteMany"),
        "invalid-spec": ({"optimizer.momentum": 0.5}, "spec.optimizer.momentum"),
        "missing-source": ({"resumeFrom": "nobody"}, "spec.resumeFrom"),
        "past-deadline": (
            {"activeDeadlineSeconds": 1, "data.claim": "absent"},
            "activeDeadlineSeconds",
        ),
    }
    for name, (settings, _) in failures.items():
        namespace.apply(make_quick_job(name, settings))
    for name, (_, expected_text) in failures.items():
        status = namespace.wait_until_finished(name)
        assert status["phase"] == "Failed", name
        assert expected_text in get_message(status), name


def test_exit_code_255_is_an_ordinary_crash(namespace):
    """The kubelet reports exit code 255 for each container of a node that has rebooted."""
    program = {"lockstep-pod": "#!/bin/sh\nexit 255\n"}
    header = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "program"}}
    namespace.kubectl("create", manifest={**header, "data": program})
    templates = {
        "worker": make_pod_template(
            containers=[{"volumeMounts": [{"name": "program", "mountPath": "/usr/local/bin"}]}],
            volumes=[{"name": "program", "configMap": {"name": "program", "defaultMode": 0o555}}],
        ),
        "init": make_pod_template(
            initContainers=[{"name": "fail", "image": IMAGE, "command": ["sh", "-c", "exit 255"]}]
        ),
    }
    for name, template in templates.items():
        namespace.apply(make_quick_job(name, {"replicas": 1, "backoffLimit": 1, **template}))
    for name in templates:
        status = namespace.wait_until_finished(name)
        assert (get_reason(status), status["restarts"]) == ("BackoffLimitExceeded", 2), status
        assert "exited with status 255" in get_message(status)


def test_pods_get_kueue_group_labels_and_gpu_resources(namespace):
    settings = {"replicas": 3, "minReplicas": 2, "device": "cuda", "workersPerPod": 2}
    job = make_quick_job(settings=settings)
    job.manifest["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "research"}
    namespace.apply(job)

    def get_pod_groups():
        pods = wait_until(
            lambda: len(pods := namespace.get_pods("quick")) == 3 and pods, "pods", interval=0.3
        )
        assert all('"medium": "Memory"' in json.dumps(pod) for pod in pods)
        worker = pods[0]["spec"]["containers"][0]
        assert worker["image"].endswith("lockstep:test-cuda")
        assert worker["resources"]["limits"] == {"nvidia.com/gpu": "2"}
        labels = [pod["metadata"]["labels"] for pod in pods]
        assert {pod_labels["kueue.x-k8s.io/queue-name"] for pod_labels in labels} == {"research"}
        annotations = pods[0]["metadata"]["annotations"]
        assert annotations["kueue.x-k8s.io/pod-group-total-count"] == "2"
        return [pod_labels.get("kueue.x-k8s.io/pod-group-name") for pod_labels in labels]

    first, second, third = get_pod_groups()
    assert first is not None
    assert (second, third) == (first, None)
    namespace.kubectl("delete", "pod", namespace.get_pods("quick")[0]["metadata"]["name"])
    assert get_pod_groups() == [first, None, first]


def test_init_container_copies_the_data_as_in_the_s3_example(namespace):
    example = yaml.safe_load((REPOSITORY / "k8s/examples/s3.yaml").read_text())
    job = make_quick_job()
    (init_container,) = example["spec"]["template"]["spec"]["initContainers"]
    del init_container["envFrom"]
    sources = job.get("data.train")
    script = 'cp "$0" /data/inputs.npy && cp "$1" /data/labels.npy'
    init_container |= {
        "image": IMAGE,
        "command": ["sh", "-c", script],
        "args": list(sources.values()),
    }
    namespace.apply(
        job.with_settings(
            {
                "data.train": example["spec"]["data"]["train"],
                **make_pod_template(initContainers=[init_container]),
            }
        )
    )
    assert namespace.wait_until_finished("quick")["phase"] == "Succeeded"
