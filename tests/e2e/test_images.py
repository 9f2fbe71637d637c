"""Convolution, pooling, dropout, BatchNorm and residual layers, compared with PyTorch."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import save_file

import oracle
from assertions import finish_and_verify_job, run_lockstep
from jobs import (
    BATCH_SIZE,
    CLASS_COUNT,
    make_layers,
    make_long_job,
    make_small_job,
    save_samples,
)
from test_parity import assert_parity, train_with_oracle
from tests.harness import REPOSITORY
from tests.harness.job import Job
from tests.harness.lockstep_process import LockstepService, run_to_completion
from tests.harness.torch_job import Model, Samples
from tests.harness.weights import MAX_RELATIVE_ERROR

# Use SGD: the gradient of a bias before BatchNorm is only rounding noise, which Adam would amplify.
SGD = {"type": "sgd", "learningRate": 0.05, "momentum": 0.9}


def make_conv(channels, kernel, **options):
    return {"type": "conv2d", "channels": channels, "kernel": kernel, **options}


def make_pool(kind, kernel):
    return {"type": f"{kind}Pool2d", "kernel": kernel}


def make_residual(*descriptions):
    return {"type": "residual", "layers": make_layers(*descriptions)}


def make_images(count, shape, seed=0):
    inputs = np.random.default_rng(seed).normal(size=(count, *shape)).astype(np.float32)
    return inputs, inputs.reshape(count, -1)[:, :CLASS_COUNT].argmax(axis=1)


def make_image_job(directory, layer_list, shape=(3, 11, 9), **settings):
    """Each epoch ends with a batch of 2, so one of three workers has an empty local batch."""
    model = {"model.layers": make_layers(*layer_list, "flatten", CLASS_COUNT), "optimizer": SGD}
    return make_small_job(directory, {**model, **settings}, make_images(4 * BATCH_SIZE + 2, shape))


# These omit ReLU and max pooling, whose discontinuous gradients can amplify a rounding error.
SMOOTH_IMAGE_LAYERS = {
    "conv2d": [
        make_conv(7, 3, padding=2),
        "tanh",
        make_conv(17, 4, stride=3, padding=1),
        "gelu",
        make_conv(2, 1),
    ],
    "avgPool2d": [make_pool("avg", 2), make_conv(9, 2), "tanh", make_pool("avg", 3)],
    "batchNorm": ["batchNorm", make_conv(6, 3), "batchNorm", "tanh", make_conv(2, 1), "batchNorm"],
    "residual": [
        make_residual(make_conv(3, 3, padding=1), "tanh"),
        make_conv(4, 3, stride=2),
        make_residual("tanh", make_residual(make_conv(4, 1), "layerNorm"), 4),
        make_residual("gelu"),
    ],
    "dropout": ["flatten", "dropout", 33, "tanh", {"type": "dropout", "rate": 0.1}],
}


@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize("layer", SMOOTH_IMAGE_LAYERS)
def test_smooth_layers(tmp_path, layer, workers):
    assert_parity(make_image_job(tmp_path, SMOOTH_IMAGE_LAYERS[layer], replicas=workers), tmp_path)


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_max_pooling_and_each_relu_fusion_over_two_steps(tmp_path, workers):
    layer_list = [
        *[make_conv(9, 3, padding=1), "relu", make_pool("max", 2), make_conv(5, 1), "relu"],
        make_residual(make_conv(5, 3, padding=1), "batchNorm", "relu", make_conv(5, 1)),
        *["relu", make_pool("avg", 1), make_conv(33, 1), make_pool("max", 3), "relu"],
    ]
    job = make_image_job(
        tmp_path, layer_list, (1, 13, 15), replicas=workers, **{"training.steps": 2}
    )
    output, expected = train_with_oracle(job, tmp_path)
    assert expected.compute_relative_error(output) < 10 * MAX_RELATIVE_ERROR


def test_gradient_accumulation_with_an_image_output(tmp_path):
    inputs, _ = make_images(50, (2, 7, 5))
    layer_list = make_layers(make_conv(4, 3, padding=1), "tanh", make_conv(2, 1))
    settings = {"model.layers": layer_list, "loss": "mse", "training.microBatchSize": 5}
    assert_parity(make_small_job(tmp_path, settings, (inputs, inputs[:, ::-1].copy())), tmp_path)


def test_batch_statistics_of_sequences_and_of_features(tmp_path):
    # Drop the last batch: BatchNorm statistics of two samples would amplify rounding errors.
    layer_list = [6, "batchNorm", "tanh", "flatten", 9, "batchNorm", "tanh"]
    job = make_image_job(tmp_path, layer_list, (4, 5), replicas=3, **{"data.dropLast": True})
    assert_parity(job, tmp_path)


def test_residual_network_validates_and_predicts_like_pytorch(tmp_path):
    validation_data = save_samples(
        tmp_path, *make_images(31, (3, 11, 9), seed=1), part="validation"
    )
    layer_list = [
        make_conv(8, 3),
        "batchNorm",
        "relu",
        make_residual(make_conv(8, 1), "dropout"),
        make_pool("max", 2),
    ]
    job = make_image_job(tmp_path, layer_list, replicas=1, **{"data.validation": validation_data})
    output = run_to_completion(job, tmp_path)
    expected = oracle.validate(job, output.read_weights())
    assert output.read_status()["validation"] == pytest.approx(expected, rel=1e-5)

    completed = run_lockstep(
        "predict", output.path, validation_data["inputs"], "--output", tmp_path / "p.npy"
    )
    assert completed.returncode == 0, completed.stderr
    samples = Samples.read(job, "validation")
    model = Model(job, samples).eval()
    model.load_weights(output.read_weights())
    with torch.no_grad():
        expected_probabilities = model.compute_outputs(samples.inputs).softmax(dim=1).numpy()
    assert np.load(tmp_path / "p.npy") == pytest.approx(expected_probabilities, abs=1e-5)


def test_predict_rejects_channels_last_images(tmp_path):
    layer_list = [make_conv(4, 3), "batchNorm", "relu"]
    reproducible = {"training.reproducible": True, "training.microBatchSize": BATCH_SIZE}
    output = run_to_completion(
        make_image_job(tmp_path, layer_list, replicas=1, workersPerPod=2, **reproducible), tmp_path
    )
    np.save(tmp_path / "last.npy", np.zeros((2, 11, 9, 3), np.float32))
    completed = run_lockstep(
        "predict", output.path, tmp_path / "last.npy", "--output", tmp_path / "p.npy"
    )
    assert "followed by the sample shape [3, 11, 9]" in completed.stderr


def test_checkpoint_for_another_image_size_is_not_reported_as_corrupt(tmp_path):
    job = make_image_job(tmp_path, [make_conv(4, 3)], replicas=1)
    run_to_completion(job, tmp_path)
    (tmp_path / "larger").mkdir()
    larger = save_samples(tmp_path / "larger", *make_images(40, (3, 12, 12)))
    resumed_job = job.with_settings(
        {"data.train": larger, "resumeFrom": "output", "training.steps": 99}
    )
    completed = run_lockstep("run", resumed_job.save(tmp_path), "--output", tmp_path / "later")
    assert completed.returncode == 1
    assert "belongs to a different model: tensor 2.weight has shape" in completed.stderr


def test_dropout_has_its_rate_and_preserves_the_mean(tmp_path):
    # With a weight of 1 and targets of 0, the loss is the mean square of dropout's output.
    ones = np.ones((64, 5000, 1), np.float32)
    save_file({"0.weight": ones[0, :1], "0.bias": 0 * ones[0, 0]}, tmp_path / "one")
    settings = {
        "model": {"layers": make_layers(1, {"type": "dropout", "rate": 0.2})},
        "model.weights": str(tmp_path / "one"),
        "loss": "mse",
        "optimizer.learningRate": 0,
        "training": {"steps": 5, "globalBatchSize": 64, "logEvery": 1},
    }
    output = run_to_completion(make_small_job(tmp_path, settings, (ones, 0 * ones)), tmp_path)
    losses = [record.loss for record in output.read_records()]
    assert losses == pytest.approx([1 / 0.8] * 5, rel=0.005)
    assert len(set(losses)) == 5


def test_dropout_and_convolutions_are_bitwise_equal_after_a_kill(tmp_path):
    layer_list = make_layers(
        make_conv(8, 2), "relu", "dropout", make_pool("max", 2), "flatten", CLASS_COUNT
    )
    job = make_long_job(tmp_path, {"data.shape": [1, 4, 5], "model.layers": layer_list})
    with LockstepService(job, tmp_path) as service:
        generation = service.wait_for_steps(3).generation
        service.get_worker(1).kill()
        service.wait_for_steps(3, after_generation=generation)
        finish_and_verify_job(service, job, tmp_path)


def test_running_statistics_are_in_the_checkpoints(tmp_path):
    job = make_image_job(tmp_path, SMOOTH_IMAGE_LAYERS["batchNorm"])
    _, expected = train_with_oracle(job, tmp_path)
    job = job.with_settings({"model.weights": str(tmp_path / "start.safetensors")})
    for steps, workers in [(13, 3), (30, 1)]:
        resumed_job = job.with_settings({"training.steps": steps, "replicas": workers})
        output = run_to_completion(resumed_job, tmp_path / "resumed")
    assert expected.compute_relative_error(output) < MAX_RELATIVE_ERROR


@pytest.mark.parametrize(
    ("layer_list", "settings", "expected_text"),
    [
        (
            ["flatten", make_conv(2, 1)],
            {},
            "layers[1]: expected an input of shape [channels, height",
        ),
        ([make_conv(2, 10)], {}, "kernel size 10 is invalid for input shape [3, 11, 9]"),
        (
            [make_residual("tanh", make_pool("max", 12))],
            {},
            "layers[0]: layers[1]: kernel size 12",
        ),
        (
            [make_residual(make_conv(2, 1))],
            {},
            "must preserve its input shape [3, 11, 9], but its output is [2, 11, 9]",
        ),
        ([make_residual({"type": "conv2d", "chanels": 3})], {}, "did you mean 'channels'"),
        (
            [make_residual("batchNorm")],
            {"training.microBatchSize": 5},
            "cannot be combined with micro-batches",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_model_is_rejected(tmp_path, layer_list, settings, expected_text):
    completed = run_lockstep(
        "validate", make_image_job(tmp_path, layer_list, **settings).save(tmp_path)
    )
    assert completed.returncode == 2
    assert expected_text in completed.stderr


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_fashion_cnn_learns(tmp_path, precision):
    settings = {"training.steps": 200, "training.precision": precision}
    output = run_to_completion(
        Job.load_example("fashion-cnn").with_settings(settings), tmp_path, timeout=300
    )
    assert output.read_status()["validation"]["accuracy"] > 0.8


def test_pack_images_accepts_any_image_mode(tmp_path):
    for directory in ("images/dark/more", "images/light", "images/.hidden"):
        (tmp_path / directory).mkdir(parents=True)
    Image.new("RGB", (40, 20), (10, 20, 30)).save(tmp_path / "images/dark/a.PNG")
    Image.fromarray(np.full((9, 9), 40 << 8, np.uint16)).save(tmp_path / "images/dark/more/b.png")
    Image.new("RGBA", (5, 5), (0, 0, 0, 0)).save(tmp_path / "images/light/c.png")
    for other_file in ("light/Thumbs.db", "light/._c.png", "notes.txt"):
        (tmp_path / "images" / other_file).write_text("no image")

    def pack():
        script = REPOSITORY / "scripts/pack_images.py"
        command = [sys.executable, script, tmp_path / "images", tmp_path, "--size", "8"]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    assert pack().returncode == 0
    inputs = np.load(tmp_path / "inputs.npy")
    assert inputs.shape == (3, 3, 8, 8)
    assert inputs[:, :, 4, 4].tolist() == [[10, 20, 30], [40, 40, 40], [255, 255, 255]]
    assert np.load(tmp_path / "labels.npy").tolist() == [0, 0, 1]
    assert (tmp_path / "classes.txt").read_text() == "dark\nlight\n"

    (tmp_path / "images/light/cut.jpg").write_bytes(b"\xff\xd8")
    assert "cut.jpg" in pack().stderr
    assert np.array_equal(np.load(tmp_path / "inputs.npy"), inputs)
