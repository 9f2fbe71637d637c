"""The smallest valid job, for tests of `lockstep serve` rather than of training."""

from pathlib import Path

import numpy as np

from tests.harness.job import Job

STEPS = 5


def make_tiny_job(scratch_directory: Path) -> Job:
    files = {"inputs": scratch_directory / "inputs.npy", "labels": scratch_directory / "labels.npy"}
    np.save(files["inputs"], np.eye(4, dtype=np.float32))
    np.save(files["labels"], np.arange(4))
    spec = {
        "model": {"layers": [{"type": "linear", "units": 4}]},
        "data": {"train": {name: str(file) for name, file in files.items()}},
        "training": {"steps": STEPS, "globalBatchSize": 4, "logEvery": 1},
    }
    header = {"apiVersion": "lockstep.dev/v1alpha1", "kind": "TrainingJob"}
    return Job({**header, "spec": spec}).with_name("first")
