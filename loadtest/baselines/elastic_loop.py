"""Trains a PyTorch copy of a manifest's model with lockstep.torch.train. Run as spec.command."""

import torch

import lockstep.torch
from loadtest.baselines import common
from tests.harness.job import Job
from tests.harness.torch_job import Model, Samples, WeightUpdater


def main() -> None:
    job = Job(common.read_request()["manifest"])
    samples = Samples.read(job).to_float()
    torch.set_flush_denormal(True)
    model = Model(job, samples)
    lockstep.torch.train(
        model,
        WeightUpdater(job, model, 1, fused=True).optimizer,
        range(len(samples)),
        lambda model, batch: model(*batch),
        collate=lambda indices: samples.get_batch(torch.tensor(indices)),
        global_batch_size=job.batch_size,
        steps=job.get("training.steps"),
        log_every=1,
    )


if __name__ == "__main__":
    main()
