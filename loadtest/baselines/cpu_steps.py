"""Times PyTorch's training step on the CPU, with or without DDP, for each BaselineConfig."""

import time
from typing import cast

import torch
import torch.distributed as dist
from torch import nn

from loadtest.baseline_process import BaselineConfig
from loadtest.baselines import common
from tests.harness.job import Job
from tests.harness.timing import WARMUP_SECONDS
from tests.harness.torch_job import Samples


def measure_step_seconds(replica: common.Replica, forward: nn.Module, seconds: float) -> float:
    step_index = 0

    def time_steps(steps: int) -> float:
        nonlocal step_index
        start = time.perf_counter()
        for _ in range(steps):
            replica.step(forward, step_index)
            step_index += 1
        mean = torch.tensor((time.perf_counter() - start) / steps)
        if dist.is_initialized():
            dist.broadcast(mean, 0)  # All ranks must derive the same step count.
        return float(mean)

    time_steps(3)  # These steps compile the model and let DDP rebuild its buckets.
    estimate = time_steps(3)
    estimate = time_steps(1 + int(WARMUP_SECONDS / estimate))
    return time_steps(1 + int(seconds / estimate))


def main() -> None:
    request = common.read_request()
    job = Job(request["manifest"])
    samples = Samples.read(job).to_float()
    rank, world_size = common.init_process_group(request.get("backend", "gloo"))
    times = []
    for config in (BaselineConfig(**fields) for fields in request["configs"]):
        common.set_batch_scheduling(config.batch_scheduling)
        replica = common.Replica(job, samples, rank, world_size)
        model = cast(nn.Module, torch.compile(replica.model)) if config.compiled else replica.model
        forward = model if request.get("skip_all_reduce") else common.wrap_in_ddp(model)
        times.append(measure_step_seconds(replica, forward, request["seconds"]))
    flops = replica.model.gemm_flops_per_sample * min(job.batch_size, len(samples))
    common.write_response({"seconds": times, "flops": flops})


if __name__ == "__main__":
    main()
