"""Each sync strategy recovers from kills and resizes, and loses only the documented steps."""

import psutil
import pytest

from assertions import finish_and_verify_job, scrape_metric
from jobs import DEVICE, make_layers, make_long_job, make_samples, make_small_job
from tests.harness.chaos import check_each_step_logged_once
from tests.harness.lockstep_process import LockstepRun, LockstepService
from tests.harness.network import SERVICE_ADDRESS, pod_network
from tests.harness.processes import is_alive

SHORT_HEARTBEAT_TIMEOUT = {"sync.heartbeatTimeoutSeconds": 1}
cpu_only = pytest.mark.skipif(bool(DEVICE), reason="the test does not depend on the device")


def count_checkpoint_restores(service):
    return (service.output.path / "job.log").read_text().count("from the checkpoint")


def kill_and_wait(service, rank, workers):
    generation = service.wait_for_steps(workers).generation
    service.get_worker(rank).kill()
    service.wait_for_steps(workers, after_generation=generation)


def resize(service, replicas, workers=None):
    service.patch(replicas=replicas)
    service.wait_for_steps(workers or replicas)


@pytest.mark.parametrize(
    "settings",
    [
        {"sync.strategy": "reduceScatter"},
        {"pipelineStages": 3, "sync.backend": "gloo"},
        pytest.param({"sync.backend": "mpi"}, marks=cpu_only),
    ],
    ids=str,
)
def test_unreplicated_state_rolls_back_to_its_checkpoint(tmp_path, settings):
    job = make_long_job(tmp_path, {"checkpoint.everySeconds": 0.3, **settings})
    with LockstepService(job, tmp_path) as service:
        kill_and_wait(service, 1, 3)
        for replicas in (2, 1, 4):
            resize(service, replicas)
        kill_and_wait(service, 0, 4)
        finish_and_verify_job(service, job, tmp_path)


def test_replicated_pipeline_stage_loses_no_step_on_kill_or_resize(tmp_path):
    job = make_long_job(tmp_path, {"replicas": 4, "pipelineStages": 2})
    with LockstepService(job, tmp_path) as service:
        service.wait_for_steps(4)
        resize(service, 5)
        kill_and_wait(service, 4, 5)
        kill_and_wait(service, 1, 5)
        assert count_checkpoint_restores(service) == 0
        resize(service, 1)
        assert "the checkpoint of step 0" not in (service.output.path / "job.log").read_text()
        finish_and_verify_job(service, job, tmp_path)


def suspend_after_worker_loss(service, workers):
    """Freezes rank 1 until it is evicted, and then suspends and resumes the job.

    The job is below minReplicas when it is suspended. Returns a step that was completed before
    the freeze, and the step of the latest checkpoint.
    """
    log = service.output.path / "job.log"
    finished_step = service.wait_for_steps(workers).step
    eviction_count = log.read_text().count("is evicted")
    service.get_worker(1).suspend()
    service.wait_for(lambda: log.read_text().count("is evicted") > eviction_count, "an eviction")
    reported_step = service.suspend()
    assert f"step-{reported_step:09}-" in service.output.list_checkpoints()[-1].name
    service.patch(suspend=False)
    return finished_step, reported_step


def test_replicated_pipeline_saves_when_it_is_stopped_after_a_worker_loss(tmp_path):
    settings = {"replicas": 4, "minReplicas": 4, "pipelineStages": 2, **SHORT_HEARTBEAT_TIMEOUT}
    job = make_long_job(tmp_path, settings)
    with LockstepService(job, tmp_path) as service:
        # Losing a worker just as a step commits leaves the pipeline stages at different steps,
        # so that their state cannot be saved. The test therefore makes several attempts.
        attempts = (suspend_after_worker_loss(service, 4) for _ in range(6))
        assert any(saved_step >= finished_step for finished_step, saved_step in attempts)
        service.wait_for_steps(4)
        finish_and_verify_job(service, job, tmp_path)


@cpu_only
def test_job_that_is_stopped_after_losing_a_shard_reports_its_saved_step(tmp_path):
    settings = {"replicas": 2, "minReplicas": 2, "sync.strategy": "reduceScatter"}
    job = make_long_job(tmp_path, {**settings, **SHORT_HEARTBEAT_TIMEOUT})
    with LockstepService(job, tmp_path) as service:
        service.wait_for(service.output.list_checkpoints, "the first checkpoint")
        assert suspend_after_worker_loss(service, 2)[1] == 0


@cpu_only
def test_backend_can_change_on_a_running_job(tmp_path):
    job = make_long_job(tmp_path, {"replicas": 1, "workersPerPod": 2})
    with LockstepService(job, tmp_path) as service:
        for backend, processes in [("threads", 1), ("mpi", 2), ("gloo", 2), ("threads", 1)]:
            service.patch(sync={"backend": backend})

            def has_changed(backend=backend):
                service.wait_for_steps(2)
                try:
                    series = scrape_metric(service, "lockstep_collective_operations_total")
                except OSError:  # The pod has just been replaced.
                    return False
                return {labels["backend"] for labels, _ in series} == {backend}

            service.wait_for(has_changed, backend)
            pids = {worker["pid"] for worker in service.output.read_status()["workers"]}
            assert len(pids) == processes
        kill_and_wait(service, 1, 2)
        finish_and_verify_job(service, job, tmp_path)


@pytest.mark.parametrize(
    "sync",
    [
        {"strategy": "async", "backend": "gloo", "compression": {"method": "int8"}},
        {"strategy": "localSgd", "compression": {"method": "randomK"}},
        {"strategy": "diloco", "every": 5},
        pytest.param({"compression": {"method": "topK"}, "backend": "gloo"}, marks=cpu_only),
        pytest.param({"compression": {"method": "bf16"}}, marks=cpu_only),
        {"compression": {"method": "powerSgd"}},
    ],
    ids=str,
)
def test_approximate_strategy_recovers_from_memory_and_from_a_checkpoint(tmp_path, sync):
    job = make_long_job(tmp_path, {"training.reproducible": False, "sync": sync})
    with LockstepService(job, tmp_path) as service:
        service.wait_for_steps(3)
        survivor = service.get_worker(2)
        kill_and_wait(service, 0, 3)
        resize(service, 4)
        assert is_alive(survivor)
        resize(service, 2)
        assert count_checkpoint_restores(service) == 0
        steps = service.finish_job()
        assert count_checkpoint_restores(service) == 1
    check_each_step_logged_once(service.output, steps)
    losses = [record.loss for record in service.output.read_records()]
    assert sum(losses[-20:]) < 0.9 * sum(losses[:20])


@cpu_only
def test_hierarchical_strategy_recovers_bitwise(tmp_path):
    job = make_long_job(
        tmp_path, {"replicas": 2, "workersPerPod": 2, "sync.strategy": "hierarchical"}
    )
    with (
        pod_network(tmp_path) as network,
        LockstepService(job, tmp_path, SERVICE_ADDRESS, network.pod_wrapper) as service,
    ):
        kill_and_wait(service, 2, 4)
        resize(service, 3, workers=6)
        assert count_checkpoint_restores(service) == 0
        finish_and_verify_job(service, job, tmp_path)


@cpu_only
@pytest.mark.parametrize(
    ("settings", "copies"),
    [({}, 4), ({"sync.strategy": "reduceScatter"}, 2 + 2 / 4), ({"pipelineStages": 4}, 4 / 4)],
    ids=str,
)
def test_each_of_four_workers_stores_only_its_shard(tmp_path, settings, copies):
    """A worker's weights, gradient and Adam moments take `copies` times `model_bytes`."""
    width, depth = 1024, 16
    inputs, labels = make_samples()
    common = {
        "replicas": 4,
        "model.layers": make_layers(*[width, "tanh"] * depth),
        "training.globalBatchSize": 4,
        "sync.backend": "gloo",
    }
    job = make_small_job(
        tmp_path, {**common, **settings}, (inputs.repeat(52, 1)[:, :width], labels)
    )
    with LockstepRun(job.with_unlimited_steps(), tmp_path) as run:
        run.wait_for_steps(4)
        run.wait_for(lambda: list(run.output.path.glob("checkpoints/*")), "the first checkpoint")
        run.wait_for_steps(4)
        resident_bytes = [
            psutil.Process(worker.pid).memory_info().rss for worker in run.get_workers()
        ]
    model_bytes = 4 * depth * width**2
    for resident in resident_bytes:
        assert copies * model_bytes < resident < copies * model_bytes + 50e6
