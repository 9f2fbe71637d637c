"""`lockstep serve`: its routes, resizing jobs, and recovery from its own crash."""

import signal
import time

import pytest

from assertions import finish_and_verify_job, format_conditions, scrape_by_rank, write_shell_script
from jobs import make_long_job, make_small_job
from service_fixture import get_http_error
from tests.harness.lockstep_process import LockstepService, fetch_text
from tests.harness.processes import is_alive, send_signal, wait_until


def test_routes(tmp_path):
    job = make_small_job(tmp_path)
    with LockstepService(job, tmp_path) as service:
        service.wait_for_phase("Succeeded")
        assert service.request("GET", "/v1/jobs/small")["status"]["step"] == 30
        items = service.request("GET", "/v1/jobs")["items"]
        assert [item["metadata"]["name"] for item in items] == ["small"]
        assert get_http_error(fetch_text, f"{service.url}/v1/jobs")[0] == 401
        assert get_http_error(service.request, "GET", "/v1/jobs/other")[0] == 404
        assert get_http_error(service.request, "POST", "/v1/jobs", job.manifest)[0] == 409
        misspelled = job.with_settings({"replcas": 2}).manifest
        status, detail = get_http_error(service.request, "POST", "/v1/jobs", misspelled)
        assert status in (400, 422)
        assert "spec.replcas" in detail


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ({"training": {"globalBatchSize": 48}}, "spec.training.globalBatchSize"),
        ({"training": {"microBatchSize": 8}}, "spec.training.microBatchSize"),
        ({"replicas": 0}, "spec.replicas"),
    ],
    ids=str,
)
def test_rejected_patch_changes_nothing(tmp_path, spec, field):
    with LockstepService(make_long_job(tmp_path), tmp_path) as service:
        before = service.request("GET", "/v1/jobs/small")["spec"]
        status, detail = get_http_error(service.patch, **spec)
        assert status in (400, 422)
        assert field in detail
        assert service.request("GET", "/v1/jobs/small")["spec"] == before


def test_resizing(tmp_path, backend):
    job = make_long_job(tmp_path, {"sync.backend": backend, "backoffLimit": 0})
    with LockstepService(job, tmp_path) as service:
        service.wait_for_steps(3)
        for replicas in (5, 1, 2):
            service.patch(replicas=replicas)
            service.wait_for_steps(replicas)
        service.wait_for(lambda: len(service.get_pods()) == 2, "the other pods to exit")
        finish_and_verify_job(service, job, tmp_path)


def test_backend_can_change_on_a_running_job(tmp_path):
    job = make_long_job(tmp_path, {"sync.backend": "shm"})
    with LockstepService(job, tmp_path) as service:
        generation = service.wait_for_steps(3).generation
        service.patch(sync={"backend": "gloo"})
        service.wait_for_steps(3, after_generation=generation)
        assert 'backend="gloo"' in fetch_text(service.get_metrics_urls().pop())
        finish_and_verify_job(service, job, tmp_path)


@pytest.fixture
def gate_file(tmp_path):
    """While this file exists, gated_wrapper delays the start of new pods."""
    return tmp_path / "closed"


@pytest.fixture
def gated_wrapper(tmp_path, gate_file):
    return write_shell_script(
        tmp_path / "wrapper", f'while [ -e "{gate_file}" ]; do sleep 0.05; done; exec "$@"'
    )


def test_training_continues_while_a_new_pod_starts(tmp_path, gate_file, gated_wrapper):
    with LockstepService(make_long_job(tmp_path), tmp_path, pod_wrapper=gated_wrapper) as service:
        generation = service.wait_for_steps(3).generation
        known = set(service.get_processes())
        gate_file.touch()
        service.patch(replicas=4)
        service.wait_for(lambda: set(service.get_processes()) - known, "the new pod")
        assert service.wait_for_steps(3).generation == generation
        gate_file.unlink()
        service.wait_for_steps(4)


def test_below_min_replicas_the_job_waits(tmp_path, gate_file, gated_wrapper):
    job = make_long_job(tmp_path, {"minReplicas": 2})
    with LockstepService(job, tmp_path, pod_wrapper=gated_wrapper) as service:
        service.wait_for_steps(3)
        gate_file.touch()
        service.get_worker(0).kill()
        service.wait_for_steps(2)
        service.get_worker(0).kill()
        service.wait_for(
            lambda: "Waiting" in format_conditions(service.output.read_status()),
            "the Waiting condition",
        )
        gate_file.unlink()
        service.wait_for_steps(3)
        finish_and_verify_job(service, job, tmp_path)
    assert {record.workers for record in service.output.read_records()} == {2, 3}


def test_suspend_and_resume(tmp_path):
    job = make_long_job(tmp_path)
    with LockstepService(job, tmp_path) as service:
        service.wait_for_steps(3)
        step = service.suspend()
        logged = service.output.read_records()
        assert logged[-1].step == step
        assert f"step-{step:09}-" in service.output.list_checkpoints()[-1].name
        service.patch(suspend=False, replicas=2)
        service.wait_for_steps(2)
        assert service.output.read_records()[:step] == logged
        finish_and_verify_job(service, job, tmp_path)


@pytest.mark.parametrize("pods", [1, 3])
def test_sigterm_is_not_a_failure_and_loses_no_step(tmp_path, backend, pods):
    job = make_long_job(tmp_path, {"sync.backend": backend, "backoffLimit": 0})
    with LockstepService(job, tmp_path) as service:
        generation = service.wait_for_steps(3).generation
        logged = service.output.read_records()
        terminated_pods = service.get_pods()[:pods]
        for pod in terminated_pods:
            send_signal(pod, signal.SIGTERM)
        service.wait_for(lambda: not any(map(is_alive, terminated_pods)), "the pods to exit")
        service.wait_for_steps(3, after_generation=generation)
        assert service.output.read_records()[: len(logged)] == logged
        finish_and_verify_job(service, job, tmp_path)


def test_training_continues_without_the_service_which_then_adopts_the_pods(tmp_path, backend):
    heartbeat_timeout = 2
    settings = {"sync.backend": backend, "sync.heartbeatTimeoutSeconds": heartbeat_timeout}
    job = make_long_job(tmp_path, settings)

    def get_step_count():
        return scrape_by_rank(service, "lockstep_steps_total")[0]

    with LockstepService(job, tmp_path) as service:
        generation = service.wait_for_steps(3).generation
        workers = set(service.get_workers())
        service.kill_root()
        # Heartbeats that were missed while the service was down must not evict the workers.
        time.sleep(1.25 * heartbeat_timeout)
        steps = get_step_count()
        wait_until(lambda: get_step_count() > steps, "steps without the service")
        service.ensure_running()
        assert service.wait_for_steps(3).generation == generation
        assert set(service.get_workers()) == workers
        service.patch(replicas=1)
        service.wait_for(lambda: len(service.get_pods()) == 1, "adopted pods to exit")
        finish_and_verify_job(service, job, tmp_path)


def test_worker_killed_while_the_service_is_down(tmp_path):
    job = make_long_job(tmp_path)
    with LockstepService(job, tmp_path) as service:
        generation = service.wait_for_steps(3).generation
        target = service.get_worker(0)
        service.kill_root()
        target.kill()
        service.ensure_running()
        service.wait_for_steps(3, after_generation=generation)
        finish_and_verify_job(service, job, tmp_path)
