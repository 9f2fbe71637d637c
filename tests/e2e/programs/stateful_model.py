"""Trains a model with every kind of state and randomness, reproducibly, in an explicit loop.

With the argument "faults", one worker dies in an evaluation and rank 0 dies in an export.
"""

import collections
import json
import os
import random
import sys
from pathlib import Path

import numpy as np
import torch
from faults import kill_once
from torch import nn

import lockstep.torch

HAS_FAULTS = sys.argv[1] == "faults"
OUTPUT_DIRECTORY = Path(os.environ["LOCKSTEP_OUTPUT_DIR"])


class AugmentedDataset:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        noise = torch.rand(4) + np.random.rand() + random.random()
        return torch.arange(4.0).mul(index).sin() + noise / 10, index % 7


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 4, sparse=True)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3))
        self.head = nn.Linear(8, 1, dtype=torch.float64)
        self.gain = nn.Parameter(torch.ones(8, dtype=torch.bfloat16))
        self.register_buffer("input_mean", torch.zeros(4), persistent=False)

    def forward(self, inputs, categories):
        centered = inputs - self.input_mean
        if self.training:
            self.input_mean = self.input_mean + centered.mean(0) / 10
        hidden = self.layers(centered + self.embedding(categories)) * self.gain
        return self.head(hidden.double())


class History:
    def __init__(self):
        self.values = collections.defaultdict(list, recent=collections.deque(maxlen=2))

    def state_dict(self):
        return self.values

    def load_state_dict(self, values):
        self.values = values


def compute_loss(model, batch):
    if HAS_FAULTS and not model.training and lockstep.torch.get_rank() == 1:
        kill_once("killed-in-evaluation")
    return (model(*batch) - batch[0].sum(1, keepdim=True)).square().mean()


def export_history():
    if HAS_FAULTS and step.number == 8:
        kill_once("killed-in-export")
    text = json.dumps({name: list(values) for name, values in history.values.items()})
    (OUTPUT_DIRECTORY / f"export-{history.values['recent'][-1]}.json").write_text(text)


torch.manual_seed(0)
model, history = Model(), History()
dense_parameters = [p for name, p in model.named_parameters() if "embedding" not in name]
optimizers = [
    torch.optim.Adam(dense_parameters, lr=0.01),
    torch.optim.SparseAdam(list(model.embedding.parameters()), lr=0.01),
]
with lockstep.torch.Loop(
    model,
    optimizers,
    AugmentedDataset(41),
    global_batch_size=16,
    micro_batch_size=4,
    steps=100,
    num_workers=1 if HAS_FAULTS else 0,
    state=[history],
    reproducible=True,
    log_every=1,
) as loop:
    for step in loop:
        for batch in step:
            step.backward(compute_loss(model, batch))
        if not step.reduce_gradients():
            continue
        for optimizer in optimizers:
            optimizer.step()
        if step.number % 4 == 0:
            history.values["eval"].append(loop.evaluate(AugmentedDataset(19), compute_loss))
            history.values["recent"].append(step.number)
            lockstep.torch.run_on_rank_zero(export_history)
        if step.number == 12 and lockstep.torch.get_rank() == lockstep.torch.get_world_size() - 1:
            break
