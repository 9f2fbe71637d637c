"""Trains the model of ddp.py elastically, with a hand-written loop over lockstep.torch.Loop."""

import torch
from fashion import loss, make_model, read_dataset

import lockstep.torch

torch.manual_seed(0)
model, dataset = make_model(), read_dataset()
optimizer = torch.optim.Adam(model.parameters(), fused=True)

with lockstep.torch.Loop(model, optimizer, dataset, global_batch_size=64, epochs=1) as loop:
    for step in loop:
        for batch in step:
            step.backward(loss(model, batch))
        if step.reduce_gradients():
            optimizer.step()
