"""Trains with DDP, optionally with a gradient compression hook, or with local SGD.

It reports the step time if the request has "seconds", and otherwise the step count that reaches
loadtest.links.TARGET_ACCURACY.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.model_averaging.utils import average_parameters

from loadtest.baselines import common
from loadtest.baselines.cpu_steps import measure_step_seconds
from loadtest.links import find_steps_to_target
from tests.harness.job import Job, Json
from tests.harness.torch_job import Samples


class LocalSgdReplica(common.Replica):
    """Post-local SGD without a warm-up phase, which therefore needs no DDP wrapper."""

    averaging_period = 0  # In steps. With 0, step() never averages the weights.

    def step(self, forward: nn.Module, step_index: int) -> None:
        super().step(forward, step_index)
        if self.averaging_period and (step_index + 1) % self.averaging_period == 0:
            self.average_weights()

    def average_weights(self) -> None:
        assert dist.group.WORLD
        average_parameters(self.model.parameters(), dist.group.WORLD)


def make_replica(job: Job, samples: Samples, variant: Json) -> tuple[LocalSgdReplica, nn.Module]:
    replica = LocalSgdReplica(job, samples, dist.get_rank(), dist.get_world_size())
    replica.averaging_period = variant.get("every", 0)
    if replica.averaging_period:
        return replica, replica.model
    forward: Any = common.wrap_in_ddp(replica.model)
    if variant.get("hook") == "fp16":
        forward.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif variant.get("hook") == "powerSgd":
        hooks: Any = powerSGD_hook
        state = hooks.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
        forward.register_comm_hook(state, hooks.powerSGD_hook)
    return replica, forward


def main() -> None:
    request = common.read_request()
    job = Job(request["manifest"]).with_unlimited_steps()
    samples, validation = (Samples.read(job, split).to_float() for split in ("train", "validation"))
    common.init_process_group()
    common.set_batch_scheduling(True)

    def train_and_validate(steps: int) -> float:
        replica, forward = make_replica(
            job.with_settings({"training.steps": steps}), samples, request
        )
        for step_index in range(steps):
            replica.step(forward, step_index)
        replica.average_weights()
        with torch.no_grad():
            predictions = replica.model.compute_outputs(validation.inputs).argmax(dim=1)
        return float((predictions == validation.labels).double().mean())

    if "seconds" in request:
        seconds = measure_step_seconds(*make_replica(job, samples, request), request["seconds"])
        common.write_response({"seconds": seconds})
    else:
        common.write_response({"steps": find_steps_to_target(train_and_validate)})


if __name__ == "__main__":
    main()
