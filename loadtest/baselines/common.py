"""Code that the PyTorch baselines share."""

import contextlib
import importlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tests.harness.job import Job, Json
from tests.harness.torch_job import Model, Samples, WeightUpdater


def get_directory() -> Path:
    return Path(sys.argv[1])


def read_request() -> Json:
    return dict(json.loads((get_directory() / "request.json").read_text()))


def write_response(response: Any) -> None:
    if os.environ.get("RANK", "0") == "0":
        (temporary_file := get_directory() / "response.partial").write_text(json.dumps(response))
        temporary_file.rename(get_directory() / "response.json")


def init_process_group(backend: str = "gloo") -> tuple[int, int]:
    """Returns the rank and the world size, which are 0 and 1 without torchrun."""
    if "RANK" not in os.environ:
        return 0, 1
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # Each restart uses a new FileStore, because torchrun's TCPStore keeps the addresses of dead
    # workers, which can hang the rendezvous.
    store = get_directory() / f"store-{os.environ['TORCHELASTIC_RESTART_COUNT']}"
    if backend == "lockstep":
        importlib.import_module("lockstep.torch")
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=world_size)
    return rank, world_size


def set_batch_scheduling(enabled: bool) -> None:
    """Switches all threads of this process to or from SCHED_BATCH, like `chrt -b 0`."""
    policy = os.SCHED_BATCH if enabled else os.SCHED_OTHER
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setscheduler(int(thread.name), policy, os.sched_param(0))


def wrap_in_ddp(model: nn.Module) -> nn.Module:
    if not dist.is_initialized():
        return model
    return DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)


class Replica:
    """One rank's model, optimizer and local batches."""

    def __init__(self, job: Job, samples: Samples, rank: int, world_size: int) -> None:
        # Adam's moments for dead ReLU units decay into denormals, which are slow.
        torch.set_flush_denormal(True)
        self.model = Model(job, samples)
        self.updater = WeightUpdater(job, self.model, job.get("training.steps"), fused=True)
        self._samples = samples
        self._batch_size = min(job.batch_size, len(samples))
        self._local_slice = slice(
            self._batch_size * rank // world_size, self._batch_size * (rank + 1) // world_size
        )
        self._epoch = -1
        self._order = torch.empty(0)

    def get_batch(self, step_index: int) -> tuple[Tensor, Tensor]:
        """Returns the local batch.

        An epoch's last partial batch is dropped, because its shape would make torch.compile
        recompile.
        """
        epoch, index = divmod(step_index, len(self._samples) // self._batch_size)
        if epoch != self._epoch:
            generator = torch.Generator().manual_seed(epoch)
            self._epoch, self._order = (
                epoch,
                torch.randperm(len(self._samples), generator=generator),
            )
        return self._samples.get_batch(self._order[index * self._batch_size :][self._local_slice])

    def step(self, forward: nn.Module, step_index: int) -> None:
        self.updater.optimizer.zero_grad(set_to_none=True)
        forward(*self.get_batch(step_index)).backward()
        self.updater.apply(step_index)

    def get_state(self) -> Json:
        return {"model": self.model.state_dict(), "optimizer": self.updater.optimizer.state_dict()}

    def load_state(self, state: Json) -> None:
        self.model.load_state_dict(state["model"])
        self.updater.optimizer.load_state_dict(state["optimizer"])


class StepLog:
    """Logs steps in the format of Lockstep's metrics.jsonl, which the test harness can read."""

    def __init__(self, output: Path) -> None:
        self._file = (output / "metrics.jsonl").open("a", buffering=1)

    def append(self, step: int, workers: int) -> None:
        record = {"step": step, "time": time.time(), "loss": 0, "workers": workers, "generation": 0}
        self._file.write(json.dumps(record) + "\n")
