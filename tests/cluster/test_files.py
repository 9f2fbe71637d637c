import json
import shutil
from urllib.error import HTTPError

import pytest

from cluster_jobs import get_message, make_quick_job
from tests.harness import REPOSITORY
from tests.harness.chaos import check_each_step_logged_once
from tests.harness.cluster import (
    OPERATOR_NAMESPACE,
    Namespace,
    install_chart,
    kubectl,
    kubectl_get,
    wait_for_operator_pod,
)
from tests.harness.job import Job
from tests.harness.output import OutputDirectory
from tests.harness.processes import run_command, wait_until


def get_http_status(request, *arguments, **keywords):
    with pytest.raises(HTTPError) as caught:
        request(*arguments, **keywords)
    with caught.value as response:
        return response.code


def test_job_with_uploaded_data_through_the_rest_api(namespace, tmp_path):
    job = Job.load_example("fashion-mlp")
    for split in ("train", "validation"):
        for kind, file in job.get(f"data.{split}").items():
            shutil.copy(file, tmp_path / f"{split}-{kind}.gz")
            job = job.with_settings({f"data.{split}.{kind}": f"{split}-{kind}.gz"})
    response = namespace.run_cli("submit", job.save(tmp_path), "--upload", "--wait", "--json")
    assert json.loads(response)["status"]["validation"]["accuracy"] >= 0.88
    assert namespace.download(job.name).read_weights()["1.weight"].shape == (256, 784)

    resumed_job = make_quick_job("later", {"model": job.get("model"), "training.steps": 9400})
    resumed_job = resumed_job.with_settings({"resumeFrom": job.name})
    namespace.run_cli("delete", job.name)
    namespace.run_cli("submit", resumed_job.save(tmp_path), "--wait")
    assert "from the checkpoint of step 9380" in namespace.run_cli("logs", "later")

    (result,) = json.loads(namespace.request("GET", "/v1/results"))["items"]
    results = f"/v1/results/{result['metadata']['uid']}"
    assert namespace.request("GET", f"{results}/files/model.safetensors")
    namespace.request("DELETE", results)
    assert get_http_status(namespace.request, "GET", results) == 404


def test_rest_api_enforces_the_callers_rbac_permissions(namespace, tmp_path):
    job = make_quick_job().with_unlimited_steps().with_settings({"replicas": 1})
    body = json.dumps(job.manifest).encode()
    uid = json.loads(namespace.request("POST", "/v1/jobs", body))["metadata"]["uid"]
    assert get_http_status(namespace.request, "POST", "/v1/jobs", body) == 409
    namespace.wait_for_steps("quick", 1)

    other_namespace = Namespace(f"{namespace.name}-other", tmp_path)
    routes = [
        ("GET", "/v1/jobs"),
        ("POST", "/v1/jobs", body),
        ("GET", "/v1/jobs/quick"),
        ("PATCH", "/v1/jobs/quick", b"{}"),
        ("DELETE", "/v1/jobs/quick"),
        ("GET", "/v1/jobs/quick/logs"),
        ("GET", "/v1/jobs/quick/files/job.json"),
        ("GET", "/v1/results"),
        ("GET", f"/v1/results/{uid}/files"),
        ("PUT", "/v1/uploads/some/file", b"x"),
    ]
    for route in routes:
        assert get_http_status(namespace.request, *route, token=other_namespace.token) == 403, route
        assert get_http_status(namespace.request, *route, token="made.up") == 401, route
    for name in ("../job.json", "%2e%2e/%2e%2e/%2e%2e/%2e%2e/key", ".staging"):
        assert get_http_status(namespace.request, "GET", f"/v1/jobs/quick/files/{name}") == 404

    namespace.request("PUT", "/v1/uploads/ours/file", b"x")
    assert get_http_status(other_namespace.request, "POST", "/v1/jobs?upload=ours", body) == 422
    other_namespace.apply(make_quick_job("cross-namespace", {"resumeFrom": "quick"}))
    assert "no job with this name has results" in get_message(
        other_namespace.wait_until_finished("cross-namespace")
    )

    namespace.apply(make_quick_job("other", {"data.claim": "absent"}))
    namespace.wait_for("other", lambda status: status["replicas"] > 0)
    secrets = {
        secret["metadata"]["labels"]["lockstep.dev/job"]: secret["metadata"]["name"]
        for secret in kubectl_get("secrets", "-n", namespace.name)["items"]
    }
    decoded = "--template={{.data.secret | base64decode}}"
    job_secret, other_secret = (
        namespace.kubectl("get", "secret", secrets[n], decoded) for n in ("quick", "other")
    )
    assert namespace.request("POST", f"/coordinator/{uid}/hello", b"{}", token=job_secret)
    assert (
        get_http_status(
            namespace.request, "POST", f"/coordinator/{uid}/hello", b"{}", token=other_secret
        )
        == 401
    )
    assert get_http_status(namespace.request, "GET", "/v1/jobs", token=job_secret) == 401
    for route in ("checkpoints/../job.json", "upload/../../../key"):
        assert (
            get_http_status(
                namespace.request, "GET", f"/coordinator/{uid}/{route}", token=job_secret
            )
            == 404
        )
    outside = f"/coordinator/{uid}/staging/../model.safetensors"
    assert get_http_status(namespace.request, "PUT", outside, b"x", token=job_secret) == 400

    namespace.request("DELETE", "/v1/jobs/quick")
    assert get_http_status(other_namespace.request, "GET", f"/v1/results/{uid}/files") == 404


def test_reused_namespace_name_gives_no_access_to_earlier_files(namespace, tmp_path):
    namespace.request("PUT", "/v1/uploads/earlier/file", b"x")
    namespace.apply(make_quick_job(settings={"replicas": 1}))
    assert namespace.wait_until_finished("quick")["phase"] == "Succeeded"
    uid = namespace.get_resource("quick")["metadata"]["uid"]
    kubectl("delete", "namespace", namespace.name)

    successor = Namespace(namespace.name, tmp_path)
    successor.apply(make_quick_job("resumed", {"resumeFrom": "quick"}))
    message = get_message(successor.wait_until_finished("resumed"))
    assert "no job with this name has results" in message
    successor.wait_for_service()
    assert uid.encode() not in successor.request("GET", "/v1/results")
    assert get_http_status(successor.request, "GET", f"/v1/results/{uid}/files") == 404
    body = json.dumps(make_quick_job().manifest).encode()
    assert get_http_status(successor.request, "POST", "/v1/jobs?upload=earlier", body) == 422


def test_job_reads_and_writes_pvcs_and_resumes_from_one(namespace):
    data = namespace.make_pvc("datasets", "ReadOnlyMany")
    output = OutputDirectory(namespace.make_pvc("results", "ReadWriteMany") / "runs" / "one")
    job = make_quick_job(
        settings={"workersPerPod": 2, "training.logEvery": 1, "checkpoint.keep": 1}
    )
    for kind, file in job.get("data.train").items():
        shutil.copy(file, data / kind)
    pvc_settings = {"data.claim": "datasets", "output": {"claim": "results", "path": "runs/one"}}
    job = job.with_settings(
        {**pvc_settings, "data.train": {"inputs": "inputs", "labels": "labels"}}
    )

    def run(job):
        namespace.kubectl("delete", "tj", "quick", "--ignore-not-found")
        namespace.apply(job)
        return namespace.wait_until_finished("quick")

    def wait_for_last_status(step):
        def has_final_status():
            status = output.read_status()
            return (status.get("phase"), status.get("step")) == ("Succeeded", step)

        wait_until(has_final_status, "the last status on the PVC")

    assert run(job)["phase"] == "Succeeded"
    assert output.read_weights()["1.weight"].shape == (10, 784)
    assert b"safetensors" not in namespace.request("GET", "/v1/jobs/quick/files")
    wait_for_last_status(50)
    check_each_step_logged_once(output, 50)
    assert (output.path / "report.html").exists()

    model = output.model_file.read_bytes()
    assert "differs in spec.training.seed" in get_message(
        run(job.with_settings({"training.seed": 9}))
    )
    assert output.model_file.read_bytes() == model

    metadata_file = output.path / "job.json"
    valid_metadata = metadata_file.read_bytes()
    metadata_file.write_text('{"format":' + "[" * 300_000 + "]" * 300_000 + "}")
    assert "nested more than 64 levels deep" in get_message(run(job))
    metadata_file.write_bytes(valid_metadata)

    assert run(job.with_settings({"training.steps": 70}))["phase"] == "Succeeded"
    wait_for_last_status(70)
    assert [record.step for record in output.read_records()] == list(range(51, 71))
    assert [file.name[:14] for file in output.list_checkpoints()] == ["step-000000070"]
    (earlier,) = output.path.glob("logs-before-*")
    check_each_step_logged_once(OutputDirectory(earlier), 50)


def test_job_survives_chart_reinstall_and_namespace_quota_is_enforced(namespace):
    namespace.apply(
        make_quick_job(
            settings={"replicas": 1, "checkpoint": {"everySeconds": 1}}
        ).with_unlimited_steps()
    )
    before = namespace.wait_for_steps("quick", 1)
    run_command(["helm", "uninstall", "lockstep", "-n", OPERATOR_NAMESPACE, "--wait"])
    install_chart("--set=storage.namespaceCap=20MB")
    wait_for_operator_pod()  # The previous operator, with the default quota, may still respond.
    after = namespace.wait_for_steps("quick", 1)
    assert after["generation"] == before["generation"]
    namespace.run_cli("delete", "quick", "--purge")

    assert (
        get_http_status(namespace.request, "PUT", "/v1/uploads/large/file", bytes(21_000_000))
        == 507
    )
    wide = [{"type": "flatten"}, {"type": "linear", "units": 3000}]
    namespace.apply(make_quick_job("wide", {"replicas": 1, "model.layers": wide}))
    assert "storage quota of 20" in get_message(namespace.wait_until_finished("wide"))

    # The manifest alone gives the size of a GPT-2 model, so no pod is needed to reject it.
    large_job = Job.load(REPOSITORY / "loadtest/gpt2-124m.yaml")
    body = json.dumps(large_job.manifest).encode()
    assert get_http_status(namespace.request, "POST", "/v1/jobs", body) == 422
    namespace.apply(large_job)
    assert "4 checkpoints of 1.5 GB" in get_message(namespace.wait_until_finished(large_job.name))
    install_chart("--reset-values", "--wait")
