"""The REST API and the CLI commands that use it, against `lockstep serve` with several jobs."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np
import pytest

from jobs import make_long_job, make_samples, make_small_job
from service_fixture import ServiceFixture, get_http_error
from tests.harness.lockstep_process import fetch_text, run_to_completion
from tests.harness.output import OutputDirectory
from tests.harness.processes import UnavailableError


@pytest.fixture
def server(tmp_path):
    with ServiceFixture(tmp_path) as running:
        yield running


def test_upload_train_and_download(server, tmp_path):
    # The upload exceeds the body size limit of other requests.
    job = make_small_job(tmp_path / "data", samples=make_samples(120_000))
    expected = run_to_completion(job, tmp_path).model_file.read_bytes()
    server.submit(job.with_settings({"suspend": True}), "--upload")
    shutil.rmtree(tmp_path / "data")
    server.run_cli("resume", "small")
    assert "Succeeded at step 30" in server.run_cli("logs", "small", "--follow").stdout
    server.run_cli("download", "small")
    assert (tmp_path / "small" / "model.safetensors").read_bytes() == expected
    assert "--force" in server.run_cli("download", "small", status=2).stderr


def test_wait_returns_the_jobs_exit_status(server, tmp_path):
    completed = server.submit(make_small_job(tmp_path), "--wait", "--json")
    assert json.loads(completed.stdout)["status"]["step"] == 30
    inputs, labels = make_samples()
    inputs[3, 4] = np.nan
    bad = make_small_job(tmp_path / "bad", samples=(inputs, labels)).with_name("bad")
    assert "NaN" in server.submit(bad, "--wait", status=1).stderr
    assert "already exists" in server.submit(bad, status=2).stderr
    assert "token" in server.run_cli("list", token="wrong", status=2).stderr
    rows = [line.split()[:2] for line in server.run_cli("list").stdout.splitlines()[1:]]
    assert rows == [["bad", "Failed"], ["small", "Succeeded"]]


def test_scale_suspend_and_follow(server, tmp_path):
    server.submit(make_long_job(tmp_path), "--replicas", 1)
    server.wait_until_training(1)
    with ThreadPoolExecutor() as pool:
        follower = pool.submit(server.run_cli, "logs", "small", "-f")
        server.run_cli("scale", "small", 2)
        server.wait_until_training(2)
        assert "small is Running" in server.run_cli("status", "small").stdout
        assert not follower.done()
        server.run_cli("suspend", "small")
        log = follower.result().stdout
    assert "2 workers" in log
    assert "Suspended at step" in log


def test_deleted_job_frees_its_name_and_keeps_its_results_until_purged(server, tmp_path):
    server.submit(make_long_job(tmp_path))
    step = server.wait_until_training(3)["step"]
    uid = json.loads(server.run_cli("delete", "small", "--json").stdout)["metadata"]["uid"]
    server.wait_for(lambda: not server.get_pods(), "the pods to exit")
    server.restart()
    server.submit(make_small_job(tmp_path / "again"), "--wait")

    (result,) = server.request_json("GET", "/v1/results")["items"]
    assert result["metadata"]["uid"] == uid
    assert result["status"]["step"] >= step
    names = [
        file["name"] for file in server.request_json("GET", f"/v1/results/{uid}/files")["items"]
    ]
    assert any(name.startswith(f"checkpoints/step-{result['status']['step']:09}") for name in names)
    assert (
        server.request_json("GET", f"/v1/results/{uid}/files/status.json")["phase"] == "Suspended"
    )

    server.request_json("DELETE", f"/v1/results/{uid}")
    server.run_cli("delete", "small", "--purge")
    server.wait_for(lambda: not any((server.state / "jobs" / "default").iterdir()), "the purge")
    assert server.request_json("GET", "/v1/results")["items"] == []


def test_jobs_beyond_max_workers_stay_queued_across_a_restart(tmp_path):
    with ServiceFixture(tmp_path, "--max-workers", "3") as server:
        job = make_long_job(tmp_path, {"replicas": 2})
        assert "--max-workers is 3" in server.submit(job, "--replicas", 4, status=2).stderr
        server.submit(job.with_name("first"))
        server.submit(job.with_name("second"))
        server.submit(job.with_name("third"), "--replicas", 1)
        server.restart()
        server.wait_until_training(2, "first")
        for name in ("second", "third"):
            status = server.wait_for_status(lambda status: status["conditions"], name)
            assert (status["phase"], status["conditions"][0]["reason"]) == ("Pending", "Queued")
        server.run_cli("suspend", "first")
        server.wait_until_training(2, "second")
        server.wait_until_training(1, "third")


def test_namespaces_and_pagination(server, tmp_path):
    job = make_small_job(tmp_path, {"suspend": True})
    for name in ("c", "a", "b"):
        server.submit(job.with_name(name), "-n", "team")
    server.submit(job.with_name("a"))
    first = server.request_json("GET", "/v1/jobs?namespace=team&limit=2")
    second = server.request_json(
        "GET", f"/v1/jobs?namespace=team&continue={quote(first['continue'])}"
    )
    assert [item["metadata"]["name"] for item in first["items"] + second["items"]] == list("abc")
    assert "continue" not in second
    assert get_http_error(server.request_json, "GET", "/v1/jobs/b")[0] == 404
    namespace_patch = {"metadata": {"namespace": "other"}}
    assert (
        "metadata.namespace"
        in get_http_error(server.request_json, "PATCH", "/v1/jobs/a", namespace_patch)[1]
    )
    assert (
        get_http_error(server.request_json, "POST", "/v1/jobs?namespace=../up", job.manifest)[0]
        == 422
    )


def test_path_traversal_is_rejected(server, tmp_path):
    server.submit(make_small_job(tmp_path), "--wait")
    for name in ("../../../../token", quote("../../../../token", safe=""), f"{server.state}/token"):
        assert get_http_error(server.request_text, "GET", f"/v1/jobs/small/files/{name}")[0] == 404
    for path in ("../token", "a/..", "a/.hidden"):
        assert get_http_error(server.request_text, "PUT", f"/v1/uploads/{path}", b"x")[0] == 422
    server.request_text("PUT", "/v1/uploads/a/b", b"first")
    assert get_http_error(server.request_text, "PUT", "/v1/uploads/a/b", b"second")[0] == 409
    assert (server.state / "uploads" / "default" / "a" / "b").read_bytes() == b"first"


def test_job_secret_authorizes_no_other_route(server, tmp_path):
    server.submit(make_long_job(tmp_path, {"replicas": 1}))
    other = json.loads(
        server.submit(
            make_long_job(tmp_path, {"suspend": True}).with_name("other"), "--json"
        ).stdout
    )
    server.wait_until_training(1)
    server.token = server.get_pods()[0].environ()["LOCKSTEP_SECRET"]
    assert get_http_error(server.request_json, "GET", "/v1/jobs")[0] == 401
    route = f"/coordinator/{other['metadata']['uid']}/hello"
    assert get_http_error(server.request_json, "POST", route, {"worker": {}})[0] == 401


def test_deadline_and_ttl(server, tmp_path):
    server.submit(
        make_long_job(tmp_path, {"activeDeadlineSeconds": 1, "ttlSecondsAfterFinished": 0})
    )
    (result,) = server.wait_for(
        lambda: server.request_json("GET", "/v1/results")["items"], "the result"
    )
    assert result["status"]["conditions"][0]["reason"] == "DeadlineExceeded"
    assert server.request_json("GET", "/v1/jobs")["items"] == []


def test_openapi_needs_no_token_and_contains_the_manifest_schema(server):
    schemas = json.loads(fetch_text(f"{server.url}/openapi.json"))["components"]["schemas"]
    assert schemas["Spec"]["properties"]["replicas"]["minimum"] == 1


def test_succeeded_job_resumes_when_steps_is_increased(server, tmp_path):
    server.submit(make_small_job(tmp_path), "--wait")
    server.request_json("PATCH", "/v1/jobs/small", {"spec": {"training": {"steps": 50}}})
    server.wait_for_status(lambda status: (status["phase"], status["step"]) == ("Succeeded", 50))


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=16m", "small", disk]
    if subprocess.run(mount, capture_output=True, check=False).returncode != 0:
        raise UnavailableError(f"cannot mount a tmpfs at {disk}")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_full_disk_fails_the_job_and_a_retry_logs_each_step_once(tmp_path, small_disk):
    with ServiceFixture(tmp_path, state=small_disk) as server:
        server.submit(make_long_job(tmp_path))
        server.wait_until_training(3)
        with pytest.raises(OSError, match="No space"):
            (small_disk / "filler").write_bytes(bytes(16 << 20))
        failed = server.wait_until_phase("Failed")
        assert "No space" in failed["conditions"][0]["message"]
        (small_disk / "filler").unlink()
        steps = failed["step"] + 100
        server.request_json("PATCH", "/v1/jobs/small", {"spec": {"training": {"steps": steps}}})
        server.wait_until_phase("Succeeded")
        output = OutputDirectory(next(small_disk.glob("jobs/default/small/*")))
        assert [record.step for record in output.read_records()] == list(range(1, steps + 1))
