"""Trains a small model, and then exports it once the file `open` exists in the gate directory."""

import os
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

import lockstep.torch

gate_directory = Path(sys.argv[1])
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
rank = lockstep.torch.train(
    model,
    torch.optim.SGD(model.parameters(), lr=0.1),
    list(torch.randn(24, 4)),
    lambda module, batch: module(batch).square().mean(),
    global_batch_size=8,
    steps=20,
    log_every=1,
)
if rank == 0:
    (gate_directory / f"waiting-{os.getpid()}").touch()
    while not (gate_directory / "open").exists():
        time.sleep(0.05)
    save_file(model.state_dict(), Path(os.environ["LOCKSTEP_OUTPUT_DIR"], "export.safetensors"))
