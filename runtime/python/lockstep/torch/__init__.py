"""The elastic training loop. Importing this also registers `init_process_group("lockstep")`."""

import torch.distributed as dist

from lockstep.torch.backend import LockstepGroup
from lockstep.torch.loop import Loop, get_rank, get_world_size, request_stop, run_on_rank_zero
from lockstep.torch.step import Step
from lockstep.torch.training import train

dist.Backend.register_backend("lockstep", LockstepGroup, devices=["cpu", "cuda"])

__all__ = [
    "Loop",
    "Step",
    "get_rank",
    "get_world_size",
    "request_stop",
    "run_on_rank_zero",
    "train",
]
