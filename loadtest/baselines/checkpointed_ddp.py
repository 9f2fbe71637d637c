"""Eager DDP, which resumes from its latest checkpoint, if any, when torchrun restarts it."""

import torch

from loadtest.baselines import common
from tests.harness.job import Job
from tests.harness.torch_job import Samples


def main() -> None:
    request = common.read_request()
    job = Job(request["manifest"])
    common.set_batch_scheduling(True)
    # The samples keep the dataset file's dtype: converting them to float costs time and memory.
    samples = Samples.read(job)
    rank, world_size = common.init_process_group()
    replica = common.Replica(job, samples, rank, world_size)
    checkpoint = common.get_directory() / "checkpoint.pt"
    step_index = 0
    if checkpoint.exists():
        state = torch.load(checkpoint)
        replica.load_state(state)
        step_index = state["step"]
    forward = common.wrap_in_ddp(replica.model)
    log = common.StepLog(common.get_directory())
    checkpoint_every = request.get("checkpoint_every_steps")
    while step_index < job.get("training.steps"):
        replica.step(forward, step_index)
        step_index += 1
        if rank != 0:
            continue
        log.append(step_index, world_size)
        if checkpoint_every and step_index % checkpoint_every == 0:
            temporary_file = checkpoint.with_suffix(".partial")
            torch.save({**replica.get_state(), "step": step_index}, temporary_file)
            temporary_file.rename(checkpoint)


if __name__ == "__main__":
    main()
