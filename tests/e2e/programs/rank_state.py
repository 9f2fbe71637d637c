"""Trains a model with moments and buffers for STEP_COUNT steps, and stops early at STOP_STEP."""

import os

import torch

import lockstep.torch

torch.manual_seed(0)
model = torch.nn.Sequential(
    torch.nn.Linear(20, 40), torch.nn.BatchNorm1d(40), torch.nn.Linear(40, 1)
)


def after_step(step):
    if step == int(os.environ["STOP_STEP"]):
        lockstep.torch.request_stop()


lockstep.torch.train(
    model,
    torch.optim.Adam(model.parameters(), lr=0.01),
    torch.randn(48, 20),
    lambda model, batch: (model(batch) - batch[:, :1]).square().mean(),
    global_batch_size=16,
    steps=int(os.environ["STEP_COUNT"]),
    after_step=after_step,
    log_every=1,
)
