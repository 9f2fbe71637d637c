"""The test oracle: trains and validates a job in a single plain PyTorch process."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch

from tests.harness.torch_job import Model, Samples, WeightUpdater
from tests.harness.weights import compute_relative_error

# The jobs are small, and idle OpenMP threads would spin and slow down the workers.
torch.set_num_threads(1)


@dataclass
class ReferenceResult:
    initial_weights: dict
    weights: dict
    losses: list

    def compute_relative_error(self, output):
        return compute_relative_error(
            output.read_weights(), expected=self.weights, initial=self.initial_weights
        )


class ReferenceDropout(torch.nn.Module):
    """Dropout of 1-D samples with the masks that runtime/base/counter_rng.h defines."""

    def __init__(self, rate, layer_index):
        super().__init__()
        self.rate, self.layer_index, self.step_key = rate, layer_index, None

    def forward(self, inputs):
        key = hash_combine(self.step_key, self.layer_index)
        bits = [
            generate_random_bits(hash_combine(key, position), inputs.shape[1])
            for position in range(len(inputs))
        ]
        keep_mask = np.array(bits) >= np.float32(self.rate).item() * 2**32
        return inputs * torch.from_numpy(keep_mask) / (1 - self.rate)


def generate_random_bits(key, count):
    bits = np.arange(count, dtype=np.uint32) * np.uint32(0x9E3779B9) + np.uint32(key % 2**32)
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B) + np.uint32(key >> 32)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> 16


def hash_combine(key, value):
    bits = (key + (value + 1) * 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


def replace_dropout_layers(model):
    dropouts = []
    for name, layer in list(model.layers.named_children()):
        if isinstance(layer, torch.nn.Dropout):
            dropouts.append(ReferenceDropout(layer.p, len(dropouts)))
            setattr(model.layers, name, dropouts[-1])
    return dropouts


def train(job):
    """Trains without shuffling, and returns the initial weights, final weights and losses."""
    samples = Samples.read(job)
    batches = torch.arange(len(samples)).split(job.batch_size)
    if job.get("data.dropLast"):
        batches = [batch for batch in batches if len(batch) == job.batch_size]
    steps = job.get("training.steps") or job.get("training.epochs") * len(batches)
    model = Model(job, samples)
    updater = WeightUpdater(job, model, steps)
    initial_weights, losses = model.get_weights(), []
    dropouts = replace_dropout_layers(model)
    for step_index, batch in zip(range(steps), itertools.cycle(batches)):
        for dropout in dropouts:
            dropout.step_key = hash_combine(job.get("training.seed", 0), step_index)
        model.zero_grad()
        loss = model(*samples.get_batch(batch))
        loss.backward()
        updater.apply(step_index)
        losses.append(loss.item())
    return ReferenceResult(initial_weights, model.get_weights(), losses)


@torch.no_grad()
def validate(job, weights):
    """Returns the expected `validation` field of the job's status for `weights`."""
    samples = Samples.read(job, "validation")
    model = Model(job, samples)
    model.load_weights(weights)
    model.eval()
    inputs, labels = samples.get_batch(torch.arange(len(samples)))
    result = {"loss": model(inputs, labels).item(), "samples": len(samples)}
    outputs = model.compute_outputs(inputs)
    if model.loss == "crossEntropy":
        result["accuracy"] = (outputs.argmax(dim=1) == labels.flatten()).double().mean().item()
    elif model.loss == "binaryCrossEntropy":
        result["accuracy"] = ((outputs > 0) == (labels > 0.5)).double().mean().item()
    return result
