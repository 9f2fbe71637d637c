"""Builds small jobs on synthetic data."""

import os

import numpy as np
from safetensors.numpy import save_file

from tests.harness.job import Job
from tests.harness.torch_job import Model, Samples

# If LOCKSTEP_TEST_DEVICE is "fake" (the test double in tests/fake_gpu) or "cuda", the jobs use
# `device: cuda`.
DEVICE = os.environ.get("LOCKSTEP_TEST_DEVICE")
DEVICE_SETTINGS = {"device": "cuda"} if DEVICE else {}
BACKENDS = ("nccl" if DEVICE else "shm", "gloo")

FEATURE_COUNT = 20
CLASS_COUNT = 5
# The batch size is prime, so local batches are uneven, and each epoch ends with a batch of 2.
BATCH_SIZE = 23
SAMPLE_COUNT = 4 * BATCH_SIZE + 2


def make_layers(*descriptions):
    """Builds spec.model.layers. An int is a linear layer's width, and a str is a layer type."""
    converters = {
        int: lambda units: {"type": "linear", "units": units},
        str: lambda name: {"type": name},
    }
    return [converters.get(type(item), dict)(item) for item in descriptions]


def save_array(directory, name, array):
    directory.mkdir(parents=True, exist_ok=True)
    np.save(directory / f"{name}.npy", array)
    return str(directory / f"{name}.npy")


def make_samples(count=SAMPLE_COUNT, loss="crossEntropy", outputs=CLASS_COUNT, seed=0):
    """Returns (inputs, labels). The labels are a function of the inputs, so they can be learned."""
    inputs = np.random.default_rng(seed).normal(size=(count, FEATURE_COUNT)).astype(np.float32)
    logits = inputs @ np.random.default_rng(99).normal(size=(FEATURE_COUNT, outputs)) / 4
    if loss == "crossEntropy":
        return inputs, logits.argmax(axis=1)
    return inputs, (logits > 0 if loss == "binaryCrossEntropy" else logits).astype(np.float32)


def save_samples(directory, inputs, labels, part="train"):
    return {
        "inputs": save_array(directory, f"{part}-inputs", inputs),
        "labels": save_array(directory, f"{part}-labels", labels),
    }


def make_job(name, spec):
    header = {"apiVersion": "lockstep.dev/v1alpha1", "kind": "TrainingJob"}
    return Job({**header, "metadata": {"name": name}, "spec": spec})


def make_command_job(command, settings=None):
    return make_job("script", {"replicas": 2, "command": command}).with_settings(settings or {})


def make_small_job(directory, settings=None, samples=None):
    """Returns a job of 30 steps of a tanh MLP, without shuffling."""
    spec = {
        **DEVICE_SETTINGS,
        "replicas": 2,
        "model": {"layers": make_layers(33, "tanh", CLASS_COUNT)},
        "data": {"train": save_samples(directory, *(samples or make_samples())), "shuffle": False},
        "optimizer": {"type": "adam", "learningRate": 0.01},
        "training": {"steps": 30, "globalBatchSize": BATCH_SIZE, "logEvery": 1},
    }
    return make_job("small", spec).with_settings(settings or {})


def make_long_job(directory, settings=None):
    """Returns a reproducible job that trains until it is stopped.

    ReLU, Adam and noisy labels amplify any error in a step, so that it shows in the final weights.
    """
    inputs, labels = make_samples(2000)
    labels[::3] = np.random.default_rng(1).integers(CLASS_COUNT, size=len(labels[::3]))
    defaults = {
        "replicas": 3,
        "model.layers": make_layers(256, "relu", 256, "relu", CLASS_COUNT),
        "data.shuffle": True,
        "optimizer.learningRate": 0.001,
        "training.globalBatchSize": 96,
        "training.microBatchSize": 16,
        "training.reproducible": True,
    }
    return (
        make_small_job(directory, defaults, (inputs, labels))
        .with_unlimited_steps()
        .with_settings(settings or {})
    )


def with_initial_weights(job, directory):
    """Saves PyTorch's initial weights, and returns a job that starts from them."""
    file = directory / "start.safetensors"
    save_file(Model(job, Samples.read(job)).get_weights(), str(file))
    return job.with_settings({"model.weights": str(file)})
