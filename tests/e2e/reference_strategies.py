"""PyTorch reference implementations of the approximate sync strategies and gradient codecs."""

import copy
import itertools
import math

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from oracle import ReferenceResult, generate_random_bits, hash_combine
from tests.harness.torch_job import Model, Samples, WeightUpdater


def round_to_bf16(values):
    return values.bfloat16().float()


def quantize_to_int8(values):
    blocks = values.flatten().split(256)
    scales = [block.abs().max().clamp(min=1e-30) / 127 for block in blocks]
    rounded = [(block / scale).round() * scale for block, scale in zip(blocks, scales, strict=True)]
    return torch.cat(rounded).view_as(values)


def keep_top_k(values, ratio):
    rounded = round_to_bf16(values).flatten()
    chosen = np.argsort(-rounded.abs().numpy(), kind="stable")[: math.ceil(ratio * len(rounded))]
    return (rounded * torch.zeros_like(rounded).index_fill(0, torch.tensor(chosen), 1)).view_as(
        values
    )


def keep_random_k(values, ratio, round_index):
    """Splits `values` into ceil(ratio * numel) blocks, and zeroes all but one element of each.

    That element's index is a fixed random offset plus `round_index`, modulo the block length.
    """
    blocks = np.array_split(np.arange(values.numel()), math.ceil(ratio * values.numel()))
    starts = generate_random_bits(hash_combine(0, values.numel()), len(blocks))
    mask = torch.zeros(values.numel())
    for block, start in zip(blocks, starts, strict=True):
        mask[block[(int(start) + round_index) % 2**32 % len(block)]] = 1
    return values * mask.view_as(values)


class Codec:
    """Simulates the compressed all-reduce of one tensor, with error feedback between calls."""

    def __init__(self, settings, tensor):
        self.method, self.ratio = settings.get("method"), settings.get("ratio", 0.1)
        if 4 * tensor.numel() < settings.get("minBytes", 8192):
            self.method = None
        rank, width = settings.get("rank", 4), tensor.numel() // len(tensor)
        if self.method == "powerSgd" and 2 * rank * (len(tensor) + width) > tensor.numel():
            self.method = None
        start = (
            generate_random_bits(hash_combine(0, width), rank * width).astype(np.float32) * 2**-31
            - 1
        )
        self.q = torch.tensor(start).float().view(rank, width).T
        self.residuals, self.round_index = itertools.repeat(0), -1

    def __call__(self, gradients):
        self.round_index += 1
        if rounding := {"bf16": round_to_bf16, "int8": quantize_to_int8}.get(self.method):
            return rounding(sum(map(rounding, gradients)))
        sent = gradients = [
            gradient + residual
            for gradient, residual in zip(gradients, self.residuals, strict=False)
        ]
        if self.method == "topK":
            sent = [keep_top_k(gradient, self.ratio) for gradient in gradients]
        elif self.method == "randomK":
            sent = [keep_random_k(gradient, self.ratio, self.round_index) for gradient in gradients]
        elif self.method == "powerSgd":
            matrices = [gradient.flatten(1) for gradient in gradients]
            p = torch.linalg.qr(sum(matrices) @ self.q).Q
            self.q = sum(matrices).T @ p
            sent = [(p @ p.T @ matrix).view_as(gradients[0]) for matrix in matrices]
        self.residuals = [gradient - part for gradient, part in zip(gradients, sent, strict=True)]
        return sum(sent)


class Simulation:
    def __init__(self, job):
        self.job, self.samples, self.steps = job, Samples.read(job), job.get("training.steps")
        self.model = Model(job, self.samples)
        self.initial_weights = self.model.get_weights()
        settings = job.get("sync.compression", {})
        self.codecs = [Codec(settings, tensor) for tensor in self.model.parameters()]

    def get_local_batches(self, step_index):
        batches = torch.arange(len(self.samples)).split(self.job.batch_size)
        batch, workers = batches[step_index % len(batches)], self.job.worker_count
        boundaries = [int(len(batch) * rank / workers + 0.5) for rank in range(workers + 1)]
        return [batch[begin:end] for begin, end in itertools.pairwise(boundaries)]

    def compute_mean_gradient(self, model, local_batch):
        if len(local_batch) == 0:
            return [torch.zeros_like(tensor) for tensor in model.parameters()]
        return torch.autograd.grad(
            model(*self.samples.get_batch(local_batch)), list(model.parameters())
        )

    def all_reduce(self, worker_gradients, weights):
        return [
            codec([weight * gradient for weight, gradient in zip(weights, gradients, strict=True)])
            for codec, gradients in zip(
                self.codecs, zip(*worker_gradients, strict=True), strict=True
            )
        ]

    def compute_gradient(self, step_index):
        sizes = [len(local_batch) for local_batch in self.get_local_batches(step_index)]
        weights = {
            "weighted": [size / sum(sizes) for size in sizes],
            "average": [1 / np.count_nonzero(sizes)] * len(sizes),
            "sum": [1] * len(sizes),
        }[self.job.get("sync.aggregation", "weighted")]
        local_batches = self.get_local_batches(step_index)
        return self.all_reduce(
            [self.compute_mean_gradient(self.model, local_batch) for local_batch in local_batches],
            weights,
        )

    def train_synchronized(self, is_stale):
        updater = WeightUpdater(self.job, self.model, self.steps)
        pending = self.compute_gradient(0) if is_stale else None
        for step_index in range(self.steps):
            next_gradient = self.compute_gradient(step_index + is_stale)
            apply_gradient(updater, self.model, pending if is_stale else next_gradient, step_index)
            pending = next_gradient

    def train_local_sgd(self, **outer_settings):
        outer = torch.optim.SGD(self.model.parameters(), **outer_settings)
        models = [copy.deepcopy(self.model) for _ in range(self.job.worker_count)]
        updaters = [WeightUpdater(self.job, model, self.steps) for model in models]
        sync_period = self.job.get("sync.every", 8)
        for first_step in range(0, self.steps, sync_period):
            sample_counts = np.zeros(len(models))
            for step_index in range(first_step, min(first_step + sync_period, self.steps)):
                for rank, local_batch in enumerate(self.get_local_batches(step_index)):
                    sample_counts[rank] += len(local_batch)
                    if len(local_batch) > 0:
                        gradient = self.compute_mean_gradient(models[rank], local_batch)
                        apply_gradient(updaters[rank], models[rank], gradient, step_index)
            with torch.no_grad():
                pairs = [zip(self.model.parameters(), m.parameters(), strict=True) for m in models]
                pseudo_gradients = [[synced - local for synced, local in pair] for pair in pairs]
                set_gradient(
                    self.model,
                    self.all_reduce(pseudo_gradients, sample_counts / sample_counts.sum()),
                )
                outer.step()
                for model in models:
                    vector = parameters_to_vector(self.model.parameters())
                    vector_to_parameters(vector, model.parameters())


def set_gradient(model, gradient):
    for tensor, part in zip(model.parameters(), gradient, strict=True):
        tensor.grad = part.clone()


def apply_gradient(updater, model, gradient, step_index):
    set_gradient(model, gradient)
    updater.apply(step_index)


def train(job):
    simulation = Simulation(job)
    match job.get("sync.strategy"):
        case "localSgd":
            simulation.train_local_sgd(lr=1)
        case "diloco":
            simulation.train_local_sgd(lr=0.7, momentum=0.9, nesterov=True)
        case strategy:
            simulation.train_synchronized(is_stale=strategy == "async")
    return ReferenceResult(simulation.initial_weights, simulation.model.get_weights(), [])
