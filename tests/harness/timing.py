"""Measures the step time of a Lockstep job from the timestamps in its metrics.jsonl."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from tests.harness.job import Job
from tests.harness.lockstep_process import JobProcessTree, LockstepRun
from tests.harness.output import StepRecord
from tests.harness.processes import HarnessError, make_temporary_directory

WARMUP_SECONDS = 0.5


def compute_mean_step_seconds(records: Sequence[StepRecord], begin: float, end: float) -> float:
    """Returns the mean step time between the two records that enclose [begin, end]."""
    first = next(record for record in reversed(records) if record.time <= begin)
    last = next(record for record in records if record.time >= end)
    if last.generation != first.generation:
        raise HarnessError(
            f"the generation changed from {first.generation} to {last.generation} "
            "during a fault-free measurement"
        )
    return (last.time - first.time) / (last.step - first.step)


def measure_running_job(
    processes: JobProcessTree,
    seconds: float,
    warmup_seconds: float = WARMUP_SECONDS,
    context: Callable[[JobProcessTree], AbstractContextManager[object]] = nullcontext,
) -> float:
    """Returns the mean step time over `seconds`, with `context` entered during the measurement."""
    begin = processes.wait_for_steps().time + warmup_seconds
    end = begin + seconds
    with context(processes):
        time.sleep(max(0, end - time.time()))  # Polling would take CPU time from the job.
    processes.wait_for_record(lambda record: record.time >= end, "the end of the measurement")
    return compute_mean_step_seconds(processes.output.read_records(), begin, end)


def measure_step_seconds(job: Job, scratch_directory: Path, seconds: float) -> float:
    """Starts `job`, and returns its mean step time over `seconds`."""
    directory = make_temporary_directory(scratch_directory)
    with LockstepRun(job.with_unlimited_steps(), directory) as run:
        return measure_running_job(run, seconds)


def with_step_duration(job: Job, scratch_directory: Path, seconds: float) -> Job:
    """Returns a job of two steps that take about `seconds` each, in micro-batches of one sample."""
    job = job.with_settings({"training.microBatchSize": 1, "training.logEvery": 1})
    batch_size = round(job.batch_size * seconds / measure_step_seconds(job, scratch_directory, 1))
    return job.with_settings({"training.globalBatchSize": batch_size, "training.steps": 2})
