"""One torchft replica group that consists of a single process."""

from datetime import timedelta
from importlib import import_module
from pathlib import Path

import torch
from torch.distributed.rendezvous import rendezvous

from loadtest.baselines import common
from tests.harness.job import Job
from tests.harness.lockstep_process import LOOPBACK
from tests.harness.torch_job import Samples

# The timeout is short, so that a hang costs little, but long enough for a busy machine.
TIMEOUT = timedelta(seconds=1)


def flatten_gradients(model: torch.nn.Module) -> torch.Tensor:
    """Makes each gradient a view of one flat tensor, and returns that tensor.

    One all-reduce of it is faster than torchft's DDP, which searches for unused parameters.
    """
    sizes = [parameter.numel() for parameter in model.parameters()]
    flat = torch.zeros(sum(sizes))
    for parameter, part in zip(model.parameters(), torch.split(flat, sizes), strict=True):
        parameter.grad = part.view_as(parameter)
    return flat


def main() -> None:
    torchft = import_module("torchft")  # torchft is optional, so mypy must not see the import.
    request = common.read_request()
    job = Job(request["manifest"])
    common.set_batch_scheduling(True)
    replica = common.Replica(job, Samples.read(job), request["index"], job.worker_count)
    gradient = flatten_gradients(replica.model)
    store, _, _ = next(rendezvous(f"tcp://{LOOPBACK}:0", rank=0, world_size=1))
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=TIMEOUT),
        load_state_dict=replica.load_state,
        state_dict=replica.get_state,
        min_replica_size=1,
        timeout=TIMEOUT,
        rank=0,
        world_size=1,
        store_addr=LOOPBACK,
        store_port=store.port,
        lighthouse_addr=request["lighthouse"],
        replica_id=f"replica{request['index']}",
        hostname=LOOPBACK,
        heartbeat_interval=timedelta(milliseconds=request["heartbeat_ms"]),
        init_sync=False,
    )
    log = common.StepLog(Path(request["output"]))
    while (step_index := manager.current_step()) < job.get("training.steps"):
        manager.start_quorum()
        gradient.zero_()
        replica.model(*replica.get_batch(step_index)).backward()
        manager.allreduce(gradient).wait()
        if manager.should_commit():
            replica.updater.apply(step_index)
            if manager.participating_rank() == 0:
                log.append(manager.current_step(), manager.num_participants())


if __name__ == "__main__":
    main()
