"""Measures the accuracy of fashion-mlp with each inexact sync strategy and compression method.

Each variant is also measured on non-IID data, where each of two workers sees only half of the
classes. For reference, workers that never communicate reach 45% accuracy on that data.
"""

import argparse
from pathlib import Path
from statistics import mean

import numpy as np

from loadtest.benchmark import print_table
from tests.harness.arrays import read_array
from tests.harness.job import Job, Json
from tests.harness.lockstep_process import run_to_completion
from tests.harness.processes import log_progress, make_temporary_directory

VARIANTS: dict[str, Json] = {
    "exact": {},
    **{name: {"sync.strategy": name} for name in ("async", "localSgd", "diloco")},
    **{
        name: {"sync.compression.method": name}
        for name in ("bf16", "int8", "topK", "randomK", "powerSgd")
    },
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("choices", nargs="*", default=list(VARIANTS), metavar="CHOICE")
    parser.add_argument("--seeds", type=int, default=3)


def partition_by_class(job: Job, scratch_directory: Path) -> Job:
    """Reorders the dataset so that rank 0 gets classes 0-4 and rank 1 gets classes 5-9."""
    arrays = {
        name: read_array(Path(job.get(f"data.train.{name}"))) for name in ("inputs", "labels")
    }
    local_batch_size = job.batch_size // 2
    halves = [np.flatnonzero((arrays["labels"] < 5) == is_low) for is_low in (True, False)]
    batch_count = min(map(len, halves)) // local_batch_size
    order = np.hstack(
        [
            half[: batch_count * local_batch_size].reshape(batch_count, local_batch_size)
            for half in halves
        ]
    ).ravel()
    for name, array in arrays.items():
        np.save(scratch_directory / f"{name}.npy", array[order])
    files = {name: str(scratch_directory / f"{name}.npy") for name in arrays}
    return job.with_settings({"data.train": files, "data.shuffle": False})


def train_and_get_status(job: Job, scratch_directory: Path) -> Json:
    return run_to_completion(
        job, make_temporary_directory(scratch_directory), timeout=600
    ).read_status()


def run(arguments: argparse.Namespace, scratch_directory: Path) -> None:
    job = Job.load_example("fashion-mlp")
    partitioned_job = partition_by_class(job, scratch_directory)
    rows = []
    for name in arguments.choices:
        seeded_settings = [
            {**VARIANTS[name], "training.seed": seed} for seed in range(arguments.seeds)
        ]
        runs = [
            train_and_get_status(job.with_settings(settings), scratch_directory)
            for settings in seeded_settings
        ]
        partitioned_status = train_and_get_status(
            partitioned_job.with_settings(VARIANTS[name]), scratch_directory
        )
        bytes_per_step = runs[0]["communication"]["bytes"] / runs[0]["step"] / job.worker_count
        rows.append(
            [
                name,
                f"{mean(status['validation']['accuracy'] for status in runs):.2%}",
                f"{partitioned_status['validation']['accuracy']:.1%}",
                f"{bytes_per_step / 1e3:.0f}",
            ]
        )
        log_progress(" ".join(rows[-1]))
    print_table(
        f"fashion-mlp, mean of {arguments.seeds} seeds",
        ["", "Accuracy", "With half of the classes each", "kB a worker sends per step"],
        rows,
    )
