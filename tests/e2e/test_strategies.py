"""Each sync strategy, codec, backend and pipeline split computes the documented updates."""

import subprocess

import pytest

import oracle
import reference_strategies
from assertions import run_expecting_failure, run_lockstep
from jobs import (
    CLASS_COUNT,
    DEVICE,
    make_layers,
    make_samples,
    make_small_job,
    save_samples,
    with_initial_weights,
)
from test_images import SMOOTH_IMAGE_LAYERS, make_image_job
from test_parity import SMOOTH_LAYERS, assert_parity
from tests.harness.lockstep_process import LOCKSTEP_BINARY, LockstepService, run_to_completion
from tests.harness.network import SERVICE_ADDRESS, pod_network
from tests.harness.output import OutputDirectory
from tests.harness.weights import MAX_RELATIVE_ERROR, compute_relative_error

# Use SGD, because Adam would hide a wrongly scaled gradient.
SGD = {"type": "sgd", "learningRate": 0.1, "momentum": 0.9}
CODECS = ["bf16", "int8", "topK", "randomK", "powerSgd"]
cpu_only = pytest.mark.skipif(bool(DEVICE), reason="the test does not depend on the device")


def make_deep_job(directory, settings):
    return make_small_job(directory, {"model.layers": SMOOTH_LAYERS, "optimizer": SGD, **settings})


@pytest.mark.parametrize(
    ("workers", "settings"),
    [
        (1, {"sync.strategy": "reduceScatter"}),
        (3, {"sync.strategy": "reduceScatter", "optimizer": None, "training.clipNorm": 0.5}),
        (5, {"sync.strategy": "reduceScatter", "sync.backend": "gloo"}),
        (2, {"sync.strategy": "reduceScatter", "training.reproducible": True}),
        (1, {"pipelineStages": 3}),
        (2, {"pipelineStages": 2, "optimizer": None, "training.reproducible": True}),
        (3, {"pipelineStages": 2, "training.clipNorm": 0.5}),
        (4, {"pipelineStages": 2, "sync.backend": "gloo", "sync.bucketSizeMb": 0.001}),
        (5, {"pipelineStages": 5}),
        (7, {"pipelineStages": 3, "training.clipNorm": 0.5}),
        (1, {"sync.backend": "threads", "workersPerPod": 3}),
        (2, {"sync.backend": "threads", "workersPerPod": 2, "pipelineStages": 2}),
        (3, {"sync.preset": "cpuMpi"}),
        (3, {"sync.backend": "mpi", "sync.strategy": "reduceScatter"}),
        (5, {"sync.backend": "mpi", "pipelineStages": 2, "sync.bucketSizeMb": 0.001}),
    ],
    ids=str,
)
def test_exact_strategy_has_parity(tmp_path, workers, settings):
    job = make_deep_job(tmp_path, {"replicas": workers, "training.microBatchSize": 3, **settings})
    assert_parity(job, tmp_path)


@pytest.mark.parametrize(
    ("layer", "settings"),
    [
        ("residual", {"pipelineStages": 3}),
        ("dropout", {"pipelineStages": 2}),
        ("batchNorm", {"sync.strategy": "reduceScatter"}),
    ],
    ids=str,
)
def test_image_layers_with_sharded_state(tmp_path, layer, settings):
    assert_parity(
        make_image_job(tmp_path, SMOOTH_IMAGE_LAYERS[layer], replicas=3, **settings), tmp_path
    )


def test_pipeline_validates_each_sample_once(tmp_path):
    validation_data = save_samples(
        tmp_path, *make_samples(101, outputs=2, seed=1), part="validation"
    )
    settings = {"model.layers": make_layers(9, "tanh", 2), "data.validation": validation_data}
    job = make_small_job(tmp_path, settings, make_samples(outputs=2))
    unpipelined = run_to_completion(job, tmp_path / "unpipelined").read_status()["validation"]
    pipelined = run_to_completion(
        job.with_settings({"replicas": 5, "pipelineStages": 2}), tmp_path / "pipelined"
    )
    assert pipelined.read_status()["validation"] == pytest.approx(unpipelined, rel=1e-4)


def assert_matches_reference(job, output):
    """Compares the weights in `output` with those from reference_strategies.train.

    Rounding differences change how a few gradient values are quantized or selected, so with
    compression the tolerance is a tenth of the reference's error relative to exact training.
    """
    expected = reference_strategies.train(job)
    approximation_error = compute_relative_error(
        oracle.train(job).weights, expected=expected.weights, initial=expected.initial_weights
    )
    assert approximation_error > 3 * MAX_RELATIVE_ERROR
    assert expected.compute_relative_error(output) < (
        approximation_error / 10 if job.get("sync.compression") else MAX_RELATIVE_ERROR
    )
    assert [record.step for record in output.read_records()] == list(
        range(1, 1 + output.read_status()["step"])
    )


@pytest.mark.parametrize(
    "sync",
    [
        {"aggregation": "average"},
        {"aggregation": "sum", "strategy": "reduceScatter"},
        {"strategy": "async"},
        {"strategy": "async", "backend": "gloo", "aggregation": "average"},
        {"strategy": "localSgd"},
        {"strategy": "diloco", "every": 7, "backend": "gloo"},
    ],
    ids=str,
)
def test_approximate_strategy_matches_reference(tmp_path, sync):
    settings = {"replicas": 3, "sync": sync, "optimizer.learningRate": 0.02}
    job = with_initial_weights(make_deep_job(tmp_path, settings), tmp_path)
    assert_matches_reference(job, run_to_completion(job, tmp_path))


@pytest.mark.parametrize(
    ("workers", "method", "sync"),
    [
        *[(3, method, {"backend": "gloo", "bucketSizeMb": 0.001}) for method in CODECS],
        *[(2, method, {}) for method in CODECS],
        (3, "topK", {"strategy": "async"}),
        (3, "powerSgd", {"strategy": "localSgd", "every": 2}),
        (2, "randomK", {"strategy": "diloco", "every": 2}),
    ],
    ids=str,
)
def test_codec_matches_reference(tmp_path, workers, method, sync):
    settings = {
        "replicas": workers,
        "model.layers": make_layers(67, "tanh", 41, "tanh", CLASS_COUNT),
        "training.steps": 4,
        "sync": {**sync, "compression": {"method": method, "minBytes": 1000}},
    }
    job = with_initial_weights(make_deep_job(tmp_path, settings), tmp_path)
    output = run_to_completion(job, tmp_path)
    assert_matches_reference(job, output)
    assert output.read_status()["communication"]["compressionRatio"] > 1.3


@pytest.mark.parametrize("method", ["bf16", "int8"])
@pytest.mark.parametrize(
    "sharding", [{"sync.strategy": "reduceScatter"}, {"pipelineStages": 2}], ids=str
)
def test_quantizing_codec_with_sharded_state(tmp_path, method, sharding):
    settings = {"replicas": 5, "sync.compression": {"method": method, "minBytes": 0}, **sharding}
    job = with_initial_weights(make_deep_job(tmp_path, {"training.steps": 4, **settings}), tmp_path)
    assert (
        MAX_RELATIVE_ERROR
        < oracle.train(job).compute_relative_error(run_to_completion(job, tmp_path))
        < 0.02
    )


@cpu_only
@pytest.mark.parametrize(
    ("sync", "sender_count"),
    [({}, 2), ({"strategy": "hierarchical", "backend": "gloo"}, 2), ({"strategy": "allReduce"}, 6)],
    ids=str,
)
def test_only_one_worker_per_host_sends_between_hosts(tmp_path, sync, sender_count):
    settings = {"replicas": 2, "workersPerPod": 3, "sync": {**sync, "bucketSizeMb": 0.001}}
    job = with_initial_weights(make_deep_job(tmp_path, settings), tmp_path)
    with (
        pod_network(tmp_path) as network,
        LockstepService(job, tmp_path, SERVICE_ADDRESS, network.pod_wrapper) as service,
    ):
        workers = service.wait_for_phase("Succeeded")["workers"]
    assert oracle.train(job).compute_relative_error(service.output) < MAX_RELATIVE_ERROR
    counts = [worker["communication"]["operations"] for worker in workers]
    assert sum(count > 0.9 * max(counts) for count in counts) == sender_count


@cpu_only
@pytest.mark.parametrize("method", ["none", "int8", "topK"])
def test_reported_bytes_match_the_interface_counters(tmp_path, method):
    settings = {
        "model.layers": make_layers(1024, 1024, CLASS_COUNT),
        "sync.compression.method": method,
    }
    job = make_small_job(tmp_path, {"training.steps": 40, **settings})
    with pod_network(tmp_path) as network:
        # The interface counters disappear with the pod's namespace, so the wrapper saves them.
        script = network.pod_wrapper.read_text()
        read_counters = f'"$@"; grep eth0 /proc/net/dev > {tmp_path}/sent-$LOCKSTEP_POD'
        network.pod_wrapper.write_text(script.replace('exec "$@"', f"trap : TERM; {read_counters}"))
        with LockstepService(job, tmp_path, SERVICE_ADDRESS, network.pod_wrapper) as service:
            reported = service.wait_for_phase("Succeeded")["communication"]
            service.wait_for(
                lambda: sum(file.stat().st_size > 0 for file in tmp_path.glob("sent-*")) == 2,
                "both wrappers to save their counters",
            )
    sent = sum(int(file.read_text().split()[9]) for file in tmp_path.glob("sent-*"))
    assert reported["bytes"] < sent < 1.07 * reported["bytes"] + 1e6
    ratio = {"none": 1, "int8": 3.9, "topK": 9.8}[method]
    assert reported["compressionRatio"] == pytest.approx(ratio, rel=0.02)


@cpu_only
def test_rank_0_hosts_the_coordinator_under_external_mpirun(tmp_path):
    job = with_initial_weights(make_deep_job(tmp_path, {}), tmp_path)
    mpirun = [
        "mpirun",
        "-n",
        "3",
        "--oversubscribe",
        "--allow-run-as-root",
        "--mca",
        "btl",
        "self,vader",
    ]
    command = [*mpirun, LOCKSTEP_BINARY, "run", job.save(tmp_path), "--output", tmp_path / "output"]
    subprocess.run(command, check=True, timeout=120)
    output = OutputDirectory(tmp_path / "output")
    assert oracle.train(job).compute_relative_error(output) < MAX_RELATIVE_ERROR
    assert {record.workers for record in output.read_records()} == {3}


@cpu_only
@pytest.mark.parametrize(
    ("settings", "expected_text"),
    [
        (
            {"sync.preset": "cpuMpi"},
            "backend mpi, strategy allReduce, bucketSizeMb 10, overlap false",
        ),
        ({"sync.preset": "mixedGloo", "replicas": 4}, "15, overlap true, compression none"),
        ({"sync.preset": "mixedGloo", "workersPerPod": 3}, "15, overlap true, compression bf16"),
        (
            {"sync.preset": "gpuNccl", "device": "cuda", "replicas": 8},
            "25, overlap true, compression bf16",
        ),
        (
            {"sync.preset": "largeScale", "device": "cuda"},
            "nccl, strategy reduceScatter, bucketSizeMb 50",
        ),
        (
            {"sync": {"preset": "lowBandwidth", "bucketSizeMb": 2}},
            "2, overlap true, compression powerSgd",
        ),
        ({"sync.strategy": "diloco"}, "costs the steps since the last synchronization"),
        ({"pipelineStages": 2}, "its stage has no replica"),
        ({"pipelineStages": 2, "replicas": 4}, "costs the step in flight"),
        ({"sync.compression.method": "topK"}, "depends on the worker count"),
        ({"pipelineStages": 6}, "spec.pipelineStages: must be at most 5"),
        ({"pipelineStages": 2, "sync.strategy": "async"}, "must be auto or allReduce"),
        ({"sync": {"strategy": "reduceScatter", "compression": {"method": "topK"}}}, "only bf16"),
        ({"sync": {"strategy": "localSgd", "aggregation": "sum"}}, "cannot be sum"),
        (
            {"sync.strategy": "async", "training.reproducible": True},
            "cannot be combined with compression",
        ),
        ({"sync.preset": "fast"}, "spec.sync.preset: must be one of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_validate_explains_the_sync_settings(tmp_path, settings, expected_text):
    completed = run_lockstep("validate", make_deep_job(tmp_path, settings).save(tmp_path))
    assert expected_text in completed.stdout + completed.stderr


@cpu_only
def test_a_preset_is_resolved_once(tmp_path):
    job = make_deep_job(tmp_path, {"sync": {"preset": "mixedGloo", "compression": {"minBytes": 0}}})
    run_to_completion(job.with_settings({"training.steps": 10}), tmp_path)
    output = run_to_completion(job.with_settings({"replicas": 5}), tmp_path)
    assert output.read_status()["communication"]["compressionRatio"] == 1
    run = run_expecting_failure(
        job.with_settings({"sync.compression.method": "bf16"}), tmp_path, status=2
    )
    assert "differs in spec.sync.compression.method" in run.log
