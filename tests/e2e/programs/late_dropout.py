"""Trains under fp16 autocast with a GradScaler, and uses dropout only from step 5 on."""

import os
from pathlib import Path

import numpy as np
import torch
from torch import nn

import lockstep.torch

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
# The first steps overflow, until the scale has fallen far enough.
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18)
batch_sizes = {}

with lockstep.torch.Loop(
    model,
    optimizer,
    torch.randn(16, 4),
    global_batch_size=8,
    micro_batch_size=8,
    steps=100,
    grad_scaler=scaler,
    log_every=1,
) as loop:
    for step in loop:
        if step.number == 9:
            break
        batch_sizes[step.number] = 0
        for batch in step:
            batch_sizes[step.number] += len(batch)
            mask = torch.from_numpy(np.random.rand(*batch.shape) < 0.5) if step.number >= 5 else 1
            with torch.autocast("cpu", torch.float16):
                outputs = model(batch * mask)
            # The loss weight is the pixel count of 512 x 512 label maps, and must not cause an fp16
            # overflow.
            step.backward((outputs.float() - 1).square().mean(), weight=len(batch) * 512**2)
        if step.reduce_gradients():
            scaler.step(optimizer)
            scaler.update()

if lockstep.torch.get_rank() == 0:
    result = {"batch_sizes": batch_sizes, "scale": scaler.get_scale()}
    torch.save(result, Path(os.environ["LOCKSTEP_OUTPUT_DIR"], "result.pt"))
