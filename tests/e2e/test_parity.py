"""Lockstep's weight updates match those of a single PyTorch process."""

import gzip
from statistics import median

import numpy as np
import pytest

import oracle
from jobs import (
    CLASS_COUNT,
    SAMPLE_COUNT,
    make_layers,
    make_long_job,
    make_samples,
    make_small_job,
    save_samples,
    with_initial_weights,
)
from tests.harness.job import Job
from tests.harness.lockstep_process import LockstepService, run_to_completion
from tests.harness.weights import MAX_RELATIVE_ERROR

# These layers are differentiable everywhere. ReLU is not, so it can amplify a rounding error.
SMOOTH_LAYERS = make_layers(
    "flatten", 33, "layerNorm", "gelu", 17, "tanh", 19, "sigmoid", CLASS_COUNT
)


def train_with_oracle(job, directory):
    job = with_initial_weights(job, directory)
    return run_to_completion(job, directory), oracle.train(job)


def assert_parity(job, directory):
    output, expected = train_with_oracle(job, directory)
    assert expected.compute_relative_error(output) < MAX_RELATIVE_ERROR
    records = output.read_records()
    # A cross-entropy near 0 is log(1 + x) in fp32, whose resolution is one ulp of 1.
    expected_losses = pytest.approx(expected.losses, rel=1e-3, abs=2**-23)
    assert [record.loss for record in records] == expected_losses
    assert {record.workers for record in records} == {job.worker_count}


@pytest.mark.parametrize("workers", [1, 2, 3, 5])
def test_any_worker_count(tmp_path, workers, backend):
    settings = {"replicas": workers, "sync.backend": backend, "model.layers": SMOOTH_LAYERS}
    assert_parity(make_small_job(tmp_path, settings), tmp_path)


@pytest.mark.parametrize("layer", ["gelu", "tanh", "sigmoid", "layerNorm"])
def test_smooth_layer_at_the_input_and_hidden(tmp_path, layer):
    settings = {"replicas": 3, "model.layers": make_layers(layer, 33, layer, CLASS_COUNT)}
    assert_parity(make_small_job(tmp_path, settings), tmp_path)


def test_layers_act_on_the_last_dimension_until_flatten(tmp_path):
    layer_list = make_layers(7, "layerNorm", "tanh", "flatten", CLASS_COUNT)
    assert_parity(
        make_small_job(tmp_path, {"data.shape": [4, 5], "model.layers": layer_list}), tmp_path
    )


def test_relu_has_parity_for_the_median_of_five_seeds(tmp_path):
    # For some seeds, rounding flips the sign of a ReLU input, and a correct run diverges.
    errors = []
    for seed in range(5):
        directory = tmp_path / str(seed)
        settings = {"replicas": 3, "training.seed": seed, "model.layers.1.type": "relu"}
        output, expected = train_with_oracle(make_small_job(directory, settings), directory)
        errors.append(expected.compute_relative_error(output))
    assert median(errors) < MAX_RELATIVE_ERROR


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("loss", ["binaryCrossEntropy", "mse"])
def test_loss(tmp_path, loss, outputs):
    settings = {"replicas": 3, "loss": loss, "model.layers.2.units": outputs}
    samples = make_samples(loss=loss, outputs=outputs)
    assert_parity(make_small_job(tmp_path, settings, samples), tmp_path)


@pytest.mark.parametrize(
    "optimizer",
    [
        None,
        {"type": "sgd", "learningRate": 0.1},
        {"type": "sgd", "learningRate": 0.1, "momentum": 0.9, "weightDecay": 0.05},
        {"type": "sgd", "learningRate": 0.1, "momentum": 0.8, "nesterov": True},
        {"type": "adam", "learningRate": 0.01, "weightDecay": 0.05},
        {"type": "adam", "learningRate": 0.01, "betas": [0.5, 0.9], "epsilon": 0.01},
        {"type": "adamw", "learningRate": 0.01, "weightDecay": 0.3},
    ],
    ids=str,
)
def test_optimizer(tmp_path, optimizer):
    assert_parity(make_small_job(tmp_path, {"replicas": 3, "optimizer": optimizer}), tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"training.schedule": {"type": "constant", "warmupSteps": 7}},
        {"training.schedule": {"type": "linear", "warmupSteps": 7}},
        {"training.schedule": {"type": "cosine", "warmupSteps": 7}},
        {"training.schedule": {"type": "cosine"}, "training.epochs": 6},
        {"data.dropLast": True, "training.epochs": 7},
        {"data.scale": 0.37},
        {"training.globalBatchSize": 2 * SAMPLE_COUNT},
        {"replicas": 2, "workersPerPod": 2},
        {"replicas": 1, "workersPerPod": 3},
    ],
    ids=str,
)
def test_training_setting(tmp_path, settings):
    assert_parity(make_small_job(tmp_path, {"replicas": 3, **settings}), tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"training.clipNorm": 0.5},
        {"training.microBatchSize": 3},
        {"training.microBatchSize": 3, "training.clipNorm": 0.5, "sync.bucketSizeMb": 0.001},
        {"training.microBatchSize": 4, "training.clipNorm": 0.5, "training.reproducible": True},
        {"sync.bucketSizeMb": 0.001},
        {"sync.bucketSizeMb": 0.001, "sync.overlap": False},
        {"sync.balance": True},
    ],
    ids=str,
)
def test_gradient_setting(tmp_path, backend, settings):
    # Use SGD, because Adam would hide a wrongly scaled gradient.
    common = {
        "replicas": 3,
        "sync.backend": backend,
        "model.layers": SMOOTH_LAYERS,
        "optimizer": {"type": "sgd", "learningRate": 0.1, "momentum": 0.9},
    }
    assert_parity(make_small_job(tmp_path, {**common, **settings}), tmp_path)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "int64", "float16", "float64"])
def test_npy_input(tmp_path, dtype, order):
    inputs, labels = make_samples()
    samples = (np.asarray(abs(inputs) * 30, dtype, order=order), labels.astype(dtype))
    assert_parity(make_small_job(tmp_path, {"data.scale": 1 / 64}, samples), tmp_path)


@pytest.mark.parametrize("compress", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_idx_input(tmp_path, compress):
    inputs, labels = make_samples()
    files = {}
    for name, array in {"inputs": abs(inputs * 30).reshape(-1, 4, 5), "labels": labels}.items():
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        (tmp_path / name).write_bytes(compress(header + array.astype(np.uint8).tobytes()))
        files[name] = str(tmp_path / name)
    settings = {"data.train": files, "data.scale": 1 / 64, "model.layers": SMOOTH_LAYERS}
    assert_parity(make_small_job(tmp_path, settings), tmp_path)


@pytest.mark.parametrize(("workers", "count"), [(1, 101), (3, 101), (5, 3)])
@pytest.mark.parametrize("loss", ["crossEntropy", "binaryCrossEntropy", "mse"])
def test_validation_counts_each_sample_once(tmp_path, loss, workers, count):
    validation_data = save_samples(tmp_path, *make_samples(count, loss, seed=1), part="validation")
    settings = {"replicas": workers, "loss": loss, "data.validation": validation_data}
    job = make_small_job(tmp_path, settings, make_samples(loss=loss))
    output = run_to_completion(job, tmp_path)
    expected = oracle.validate(job, output.read_weights())
    assert output.read_status()["validation"] == pytest.approx(expected, rel=1e-5)


def test_shuffled_training_depends_on_the_seed_and_not_on_the_workers(tmp_path):
    job = with_initial_weights(make_small_job(tmp_path, {"data.shuffle": True}), tmp_path)

    def train_and_get_losses(name, settings):
        output = run_to_completion(job.with_settings(settings), tmp_path / name)
        return [record.loss for record in output.read_records()]

    single_worker_losses = pytest.approx(train_and_get_losses("alone", {"replicas": 1}), rel=1e-3)
    assert train_and_get_losses("five", {"replicas": 5}) == single_worker_losses
    assert (
        train_and_get_losses("reseeded", {"replicas": 1, "training.seed": 1})
        != single_worker_losses
    )


def test_each_shuffled_epoch_sees_every_sample_once(tmp_path):
    # With a learning rate of 0, the loss of a one-sample batch identifies the sample.
    settings = {"optimizer.learningRate": 0, "training.globalBatchSize": 1, "training.epochs": 2}
    job = make_small_job(tmp_path, {**settings, "data.shuffle": True})
    output, in_file_order = train_with_oracle(job, tmp_path)
    losses = [record.loss for record in output.read_records()]
    first, second = losses[:SAMPLE_COUNT], losses[SAMPLE_COUNT:]
    assert first != second
    for epoch in (first, second):
        assert sorted(epoch) == pytest.approx(sorted(in_file_order.losses[:SAMPLE_COUNT]), rel=1e-4)


def test_repeated_run_is_bitwise_equal(tmp_path, backend):
    settings = {"sync.backend": backend, "training.reproducible": False, "training.steps": 300}
    job = make_long_job(tmp_path, settings)
    first, second = (
        run_to_completion(job, tmp_path / name).model_file for name in ("first", "second")
    )
    assert first.read_bytes() == second.read_bytes()


def test_all_ranks_have_bitwise_equal_state(tmp_path, backend):
    # Each rank in turn is killed, and its replacement copies the state of another rank. Every step
    # has three workers, so the result is unchanged if and only if those states were equal.
    settings = {"sync.backend": backend, "training.reproducible": False, "minReplicas": 3}
    job = make_long_job(tmp_path, settings)
    with LockstepService(job, tmp_path) as service:
        generation = service.wait_for_steps().generation
        for rank in (2, 1, 0):
            service.get_worker(rank).kill()
            generation = service.wait_for_steps(after_generation=generation).generation
        steps = service.finish_job()
    fault_free = run_to_completion(
        job.with_settings({"training.steps": steps}), tmp_path / "fault-free"
    )
    assert service.output.model_file.read_bytes() == fault_free.model_file.read_bytes()


def test_fashion_mlp_reaches_its_accuracy_and_pytorch_agrees(tmp_path):
    job = Job.load_example("fashion-mlp")
    output = run_to_completion(job, tmp_path, timeout=300)
    reported = output.read_status()["validation"]
    measured = oracle.validate(job, output.read_weights())
    assert reported["accuracy"] >= 0.885
    assert reported["samples"] == measured["samples"]
    # Rounding can break a tie between two classes either way.
    assert reported["accuracy"] == pytest.approx(
        measured["accuracy"], abs=1.5 / measured["samples"]
    )
    assert reported["loss"] == pytest.approx(measured["loss"], rel=1e-4)
