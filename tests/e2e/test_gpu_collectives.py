"""Collectives on device memory with NCCL, on tests/fake_gpu or on one GPU shared by all ranks."""

import json

import pytest

import oracle
from assertions import finish_and_verify_job, run_lockstep
from jobs import CLASS_COUNT, DEVICE, make_layers, make_long_job, with_initial_weights
from test_images import SMOOTH_IMAGE_LAYERS, make_conv, make_image_job
from test_parity import assert_parity
from test_strategies import assert_matches_reference, make_deep_job
from tests.harness.lockstep_process import LockstepService, run_to_completion
from tests.harness.processes import is_alive
from tests.harness.weights import MAX_RELATIVE_ERROR

pytestmark = pytest.mark.skipif(not DEVICE, reason="LOCKSTEP_TEST_DEVICE names no device")
fake_gpu_only = pytest.mark.skipif(DEVICE != "fake", reason="it instruments the fake GPU")

SMALL_BUCKETS = {"sync.bucketSizeMb": 0.001}
BF16_CODEC = {"sync.compression": {"method": "bf16", "minBytes": 1000}}
CLIPPED = {"training.clipNorm": 0.5}
CODEC_LAYERS = {"model.layers": make_layers(67, "tanh", 41, "tanh", CLASS_COUNT)}


@pytest.mark.parametrize(
    "settings",
    [
        {"replicas": 3, "sync.strategy": "reduceScatter", **CLIPPED},
        {"replicas": 3, "pipelineStages": 2, **CLIPPED},
        pytest.param({"replicas": 4, "pipelineStages": 2}, marks=fake_gpu_only),
    ],
    ids=["reduceScatter", "pipelineWithIdleRank", "pipelineWithReplicas"],
)
def test_sharded_state_has_parity(tmp_path, settings):
    job = make_deep_job(tmp_path, {"training.microBatchSize": 3, **SMALL_BUCKETS, **settings})
    assert_parity(job, tmp_path)


def test_batch_norm_has_parity(tmp_path):
    """Each epoch's last batch gives one rank no samples, which disables sync.overlap that step."""
    job = make_image_job(tmp_path, SMOOTH_IMAGE_LAYERS["batchNorm"], replicas=3, **SMALL_BUCKETS)
    assert_parity(job, tmp_path)


def test_async_matches_its_reference(tmp_path):
    settings = {"sync.strategy": "async", "optimizer.learningRate": 0.02}
    job = with_initial_weights(make_deep_job(tmp_path, settings), tmp_path)
    assert_matches_reference(job, run_to_completion(job, tmp_path))


@pytest.mark.parametrize(("preset", "workers"), [("gpuNccl", 2), ("largeScale", 3)])
def test_bf16_codec_adds_only_rounding_error(tmp_path, preset, workers):
    """The job runs 12 steps, so that the later steps replay captured CUDA graphs."""
    settings = {"replicas": workers, "sync.preset": preset, "training.steps": 12}
    job = make_deep_job(tmp_path, {**settings, **CODEC_LAYERS, **BF16_CODEC, **SMALL_BUCKETS})
    job = with_initial_weights(job, tmp_path)
    output = run_to_completion(job, tmp_path)
    assert MAX_RELATIVE_ERROR < oracle.train(job).compute_relative_error(output) < 0.02
    assert output.read_status()["communication"]["compressionRatio"] > 1


@pytest.mark.parametrize(
    "settings",
    [
        {"replicas": 2, "sync.strategy": "reduceScatter", "checkpoint.everySeconds": 0.5},
        pytest.param({"replicas": 4, "pipelineStages": 2}, marks=fake_gpu_only),
    ],
    ids=["reduceScatter", "pipelineWithReplicas"],
)
def test_sharded_state_recovers_from_a_kill(tmp_path, settings):
    job = make_long_job(tmp_path, settings)
    with LockstepService(job, tmp_path) as service:
        generation = service.wait_for_steps(job.worker_count).generation
        killed_worker = service.get_worker(1)
        survivors = set(service.get_workers()) - {killed_worker}
        killed_worker.kill()
        service.wait_for_steps(job.worker_count, after_generation=generation)
        assert all(map(is_alive, survivors))
        finish_and_verify_job(service, job, tmp_path)


@fake_gpu_only
def test_a_worker_exits_if_its_streams_stay_blocked_after_an_abort(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_FAKE_GPU_HANG_AFTER_ABORT", "1")
    job = make_long_job(tmp_path, {"replicas": 2, "sync.stallTimeoutSeconds": 10})
    with LockstepService(job, tmp_path) as service:
        generation = service.wait_for_steps(2).generation
        survivor = service.get_worker(0)
        service.get_worker(1).kill()
        service.wait_for_steps(2, after_generation=generation)
        assert not is_alive(survivor)
        assert (
            "still blocked 10 s after an NCCL abort"
            in (service.output.path / "job.log").read_text() + service.log
        )


def test_bench_times_each_size():
    options = ["--workers", 2, "--backend", "nccl", "--floats", "1000003,4000000", "--json"]
    result = run_lockstep("bench", "allreduce", *options)
    assert result.returncode == 0, result.stderr
    rows = json.loads(result.stdout)
    assert [row["floats"] for row in rows] == [1000003, 4000000]
    assert all(row["microseconds"] > 0 for row in rows)


WIDE_MLP = [128, "tanh", 128, "tanh"]


@fake_gpu_only
@pytest.mark.parametrize(
    ("layers", "settings"),
    [
        (WIDE_MLP, {}),
        ([make_conv(160, 3), "batchNorm", "tanh"], {}),
        (WIDE_MLP, {"sync.preset": "gpuNccl", **BF16_CODEC}),
        (WIDE_MLP, {"sync.preset": "largeScale", **CLIPPED}),
        (WIDE_MLP, {"sync.strategy": "async"}),
        (WIDE_MLP, {"pipelineStages": 2, "training.microBatchSize": 12}),
    ],
    ids=["defaults", "batchNorm", "gpuNccl", "largeScale", "async", "pipeline"],
)
def test_a_steady_state_step_stays_on_the_device(tmp_path, monkeypatch, layers, settings):
    """A step neither synchronizes with the host nor copies tensors through it.

    An asynchronous copy must use pinned memory, so it would show in changedPinnedBytes of the fake
    GPU's trace, which has one record for each CUDA graph launch.
    """
    step_count, slot_count, max_scalar_bytes = 20, 3, 1024
    traces = tmp_path / "traces"
    traces.mkdir()
    monkeypatch.setenv("LOCKSTEP_FAKE_GPU_TRACE", str(traces))
    settings = {"training.steps": step_count, "data.dropLast": True, **settings}
    run_to_completion(make_image_job(tmp_path, layers, (3, 4, 4), **settings), tmp_path)

    files = list(traces.iterdir())
    assert len(files) == 2
    for file in files:
        launches = [json.loads(line) for line in file.read_text().splitlines()]
        # Each in-flight step has a slot of pinned memory. The first step of each slot runs without
        # a CUDA graph.
        assert len(launches) == step_count - slot_count
        for launch in launches[slot_count:]:
            assert launch["synchronizations"] == 0
            assert launch["changedPinnedBytes"] < max_scalar_bytes
            assert launch["isDeviceBusy"]
