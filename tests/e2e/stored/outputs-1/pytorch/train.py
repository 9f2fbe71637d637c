"""Trains for STEP_COUNT steps, with optimizer, scheduler and buffer state to checkpoint."""

import os

import torch
from torch import nn

import lockstep.torch

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
lockstep.torch.train(
    model,
    optimizer,
    torch.arange(24 * 5, dtype=torch.float64).square().sin().float().view(24, 5),
    lambda model, batch: nn.functional.mse_loss(model(batch[:, :4]), batch[:, 4:]),
    global_batch_size=8,
    steps=int(os.environ["STEP_COUNT"]),
    scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95),
    log_every=1,
)
