"""Trains a linear model with the settings in settings.json, which a test edits between runs."""

import json
import os
import time
from pathlib import Path

import numpy as np
import torch
from faults import kill_once

import lockstep.torch

settings = json.loads(Path("settings.json").read_text())
steps = settings["steps"]
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(2, 1), getattr(torch.nn, settings["activation"])())
optimizer = torch.optim.SGD(model.parameters(), lr=np.float64(settings["lr"]))
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=steps)
samples = torch.randn(settings.get("sample_count", 16), 2)
samples[5, 0] += settings.get("outlier", 0)


class StepCounter:
    count = 0

    def state_dict(self):
        return {"count": self if settings.get("saves_itself") and self.count else self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def after_step(step):
    counter.count += 1
    assert scheduler.last_epoch == counter.count == step
    assert np.isclose(optimizer.param_groups[0]["lr"], settings["lr"] * (1 - step / steps))
    if step == settings.get("kill_at") and os.environ["RANK"] == "0":
        kill_once("killed")


def compute_loss(model, batch):
    if counter.count == settings.get("hang_at") and not Path("hung").exists():
        Path("hung").touch()
        time.sleep(3600)
    return model(batch).square().mean()


counter = StepCounter()
lockstep.torch.train(
    model,
    optimizer,
    samples,
    compute_loss,
    global_batch_size=settings["global_batch_size"],
    steps=steps,
    scheduler=scheduler,
    state=[counter],
    after_step=after_step,
    log_every=1,
)
