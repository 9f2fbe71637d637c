"""`device: cuda`, on a real GPU or on the fake GPU (the test double in tests/fake_gpu).

scripts/gpu-check runs these tests under a timeout, so they must stay fast.
"""

import pytest

import oracle
from assertions import finish_and_verify_job, run_expecting_failure, scrape_by_rank, scrape_metric
from jobs import (
    CLASS_COUNT,
    DEVICE,
    make_layers,
    make_long_job,
    make_samples,
    make_small_job,
    with_initial_weights,
)
from test_parity import SMOOTH_LAYERS, assert_parity
from tests.harness.job import Job
from tests.harness.lockstep_process import LockstepService, run_to_completion
from tests.harness.processes import is_alive
from tests.harness.weights import MAX_RELATIVE_ERROR

pytestmark = pytest.mark.skipif(not DEVICE, reason="LOCKSTEP_TEST_DEVICE is not set")
fake_gpu_only = pytest.mark.skipif(DEVICE != "fake", reason="it configures the fake GPU")

MOMENTUM = {"type": "sgd", "learningRate": 0.1, "momentum": 0.9, "weightDecay": 0.05}
BUCKETED = {"optimizer": MOMENTUM, "sync.bucketSizeMb": 0.001, "training.microBatchSize": 5}


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_killed_worker_loses_no_step_and_result_is_bitwise_equal(tmp_path, backend):
    job = make_long_job(tmp_path, {"sync.backend": backend, "checkpoint.everySeconds": 0.5})
    with LockstepService(job, tmp_path) as service:
        generation = service.wait_for_steps(3).generation
        logged = service.output.read_records()
        target = service.get_worker(0)
        survivors = set(service.get_workers()) - {target}
        target.kill()
        service.wait_for_steps(3, after_generation=generation)
        assert all(map(is_alive, survivors))
        assert service.output.read_records()[: len(logged)] == logged
        series = scrape_metric(service, "lockstep_collective_bytes_total")
        assert {labels["backend"] for labels, _ in series} == {backend}
        all_reduce_bytes = [value for labels, value in series if labels["op"] == "allReduce"]
        assert min(all_reduce_bytes) > 0
        assert min(scrape_by_rank(service, "lockstep_samples_total").values()) > 0
        finish_and_verify_job(service, job, tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optimizer": MOMENTUM, "training.clipNorm": 0.5, "training.microBatchSize": 7},
        {"optimizer": None, "training.schedule": {"type": "cosine", "warmupSteps": 7}},
        {"replicas": 3, **BUCKETED},
        {"replicas": 2, **BUCKETED, "training.reproducible": True},
        {"replicas": 2, **BUCKETED, "sync.backend": "gloo"},
    ],
    ids=["default", "clipped", "scheduled", "nccl", "reproducible", "gloo"],
)
def test_parity(tmp_path, settings):
    common = {"replicas": 1, "model.layers": SMOOTH_LAYERS}
    assert_parity(make_small_job(tmp_path, {**common, **settings}), tmp_path)


@pytest.mark.parametrize("loss", ["binaryCrossEntropy", "mse"])
def test_parity_of_the_other_losses(tmp_path, loss):
    job = make_small_job(tmp_path, {"replicas": 1, "loss": loss}, make_samples(loss=loss))
    assert_parity(job, tmp_path)


def test_parity_of_large_gemms_with_relu(tmp_path):
    # With SGD, a ReLU whose sign flips through rounding changes the weights only slightly.
    settings = {
        "replicas": 1,
        "model.layers": make_layers(1024, "relu", 1024, "relu", CLASS_COUNT),
        "optimizer": {"type": "sgd", "learningRate": 0.1},
        "training.globalBatchSize": 128,
        "training.steps": 8,
    }
    job = with_initial_weights(make_small_job(tmp_path, settings, make_samples(256)), tmp_path)
    assert (
        oracle.train(job).compute_relative_error(run_to_completion(job, tmp_path))
        < 10 * MAX_RELATIVE_ERROR
    )


def test_a_job_moves_from_the_cpu_to_a_gpu_and_back(tmp_path):
    job = with_initial_weights(make_small_job(tmp_path, {"replicas": 1}), tmp_path)
    for steps, device in [(10, "cpu"), (20, "cuda"), (30, "cpu")]:
        output = run_to_completion(
            job.with_settings({"training.steps": steps, "device": device}), tmp_path
        )
    assert oracle.train(job).compute_relative_error(output) < MAX_RELATIVE_ERROR
    assert [record.step for record in output.read_records()] == list(range(1, 31))


def test_fashion_mlp_reaches_its_accuracy(tmp_path):
    job = Job.load_example("fashion-mlp").with_settings({"device": "cuda", "replicas": 1})
    output = run_to_completion(job, tmp_path, timeout=300)
    reported = output.read_status()["validation"]
    assert reported["accuracy"] >= 0.885
    assert reported["loss"] == pytest.approx(
        oracle.validate(job, output.read_weights())["loss"], 1e-4
    )


def test_divergence_is_reported_at_the_same_step_as_on_the_cpu(tmp_path):
    settings = {"replicas": 1, "loss": "mse", "optimizer": {"type": "sgd", "learningRate": 1e6}}
    job = make_small_job(tmp_path, settings, make_samples(loss="mse"))
    on_cpu, on_gpu = (
        run_expecting_failure(job.with_settings({"device": device}), tmp_path / device, status=1)
        for device in ("cpu", "cuda")
    )
    assert "is not finite at step" in on_gpu.log
    assert on_gpu.log.splitlines()[-1] == on_cpu.log.splitlines()[-1]
    assert len(on_gpu.output.read_records()) == len(on_cpu.output.read_records())


def test_too_few_gpus_is_reported_before_any_pod_starts(tmp_path, monkeypatch):
    monkeypatch.delenv("LOCKSTEP_SHARE_GPUS", raising=False)
    run = run_expecting_failure(make_small_job(tmp_path, {"replicas": 17}), tmp_path, status=2)
    assert "too few GPUs: 17 workers need one each" in run.log


def test_model_larger_than_gpu_memory_is_reported(tmp_path):
    settings = {
        "replicas": 1,
        "model.layers": make_layers(1_000_000, CLASS_COUNT),
        "training.globalBatchSize": 100_000,
    }
    job = make_small_job(tmp_path, settings, make_samples(100_000))
    assert "too large for the GPU's memory" in run_expecting_failure(job, tmp_path, status=1).log


@fake_gpu_only
def test_dataset_larger_than_gpu_memory_stays_on_the_host(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_FAKE_GPU_BYTES", "6000000")
    job = make_small_job(tmp_path, {"training.microBatchSize": 5}, make_samples(100_000))
    assert_parity(job, tmp_path)


@fake_gpu_only
def test_repeated_backend_failure_fails_the_job_with_its_message(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_FAKE_GPU_NCCL_ERROR", "no space left in /dev/shm")
    run = run_expecting_failure(make_small_job(tmp_path), tmp_path, status=1)
    assert "failed 5 times in a row, most recently with: no space left in /dev/shm" in run.log


@fake_gpu_only
def test_a_replacement_takes_the_gpu_of_the_worker_it_replaces(tmp_path, monkeypatch):
    monkeypatch.delenv("LOCKSTEP_SHARE_GPUS", raising=False)
    monkeypatch.setenv("LOCKSTEP_FAKE_GPU_COUNT", "2")
    with LockstepService(make_long_job(tmp_path, {"replicas": 2}), tmp_path) as service:
        generation = service.wait_for_steps(2).generation
        service.get_worker(1).kill()
        service.wait_for_steps(2, after_generation=generation)
        with pytest.raises(OSError, match="422"):
            service.patch(replicas=3)
