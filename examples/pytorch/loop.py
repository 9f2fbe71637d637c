"""Trains the model of ddp.py elastically. lockstep.torch.train saves the model and checkpoints."""

import torch
from fashion import loss, make_model, read_dataset

import lockstep.torch

torch.manual_seed(0)
model, dataset = make_model(), read_dataset()
optimizer = torch.optim.Adam(model.parameters(), fused=True)

lockstep.torch.train(model, optimizer, dataset, loss, global_batch_size=64, epochs=1)
