"""Trains a BatchNorm model with lockstep.torch.train. Its test imports it for a reference run."""

import os
import sys
import time

import numpy as np
import torch
from torch import nn

GLOBAL_BATCH_SIZE = 12
EVAL_EVERY_STEPS = 2
STOP_STEP = 13
SAMPLE_LOAD_SECONDS = 0.005


class VersionedLinear(nn.Linear):
    def get_extra_state(self):
        return {"scale": np.float64(2), "mask": np.ones(3, bool)}

    def set_extra_state(self, state):
        assert state["scale"] == 2


class SlowDataset:
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        time.sleep(SAMPLE_LOAD_SECONDS)
        return self.samples[index]


def make_training_state():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(4, 6, bias=False),
        nn.BatchNorm1d(6),
        nn.Tanh(),
        nn.BatchNorm1d(6, momentum=None),
        VersionedLinear(6, 1),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    # With this threshold, the learning rate is halved at every evaluation but the first.
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, factor=0.5, patience=0, threshold=0.9
    )
    # An epoch's last batch has 7 samples, so its second micro-batch would have one.
    return model, optimizer, scheduler, torch.randn(31, 5), torch.randn(15, 5)


def compute_loss(model, batch):
    return nn.functional.mse_loss(model(batch[:, :4]), batch[:, 4:])


def main():
    import lockstep.torch

    torch.compiler.set_stance("force_eager")  # Test torch.compile's wrapper without compiling.
    model, optimizer, scheduler, samples, eval_samples = make_training_state()

    def after_step(step):
        assert os.environ["RANK"] == str(lockstep.torch.get_rank())
        if step == 3 and lockstep.torch.get_rank() == 0:
            time.sleep(float(sys.argv[1]))
        if step == STOP_STEP and lockstep.torch.get_rank() == 1:
            sys.exit(0)

    lockstep.torch.train(
        torch.compile(model.eval(), backend="eager"),
        optimizer,
        SlowDataset(samples),
        compute_loss,
        global_batch_size=GLOBAL_BATCH_SIZE,
        steps=1000,
        scheduler=scheduler,
        after_step=after_step,
        shuffle=False,
        log_every=1,
        eval_dataset=eval_samples,
        eval_every_steps=EVAL_EVERY_STEPS,
    )


if __name__ == "__main__":
    main()
