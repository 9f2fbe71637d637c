"""Plain DDP, as it runs under torchrun."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from fashion import loss, make_model, read_dataset
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

torch.manual_seed(0)
model, dataset = make_model(), read_dataset()
optimizer = torch.optim.Adam(model.parameters(), fused=True)

dist.init_process_group("gloo")
replica = DistributedDataParallel(model)
for batch in DataLoader(dataset, 64 // dist.get_world_size(), sampler=DistributedSampler(dataset)):
    optimizer.zero_grad()
    loss(replica, batch).backward()
    optimizer.step()
if dist.get_rank() == 0:
    torch.save(model.state_dict(), Path(os.environ.get("LOCKSTEP_OUTPUT_DIR", "."), "model.pt"))
dist.destroy_process_group()
