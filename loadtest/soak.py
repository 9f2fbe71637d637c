"""Checks `lockstep serve` and a worker for leaks of memory, file descriptors and threads.

Each round resizes a long-running job, kills one of its workers, and runs a short job.
"""

import argparse
import random
import time
from itertools import count
from pathlib import Path

import psutil

from loadtest.benchmark import format_number, print_table
from tests.harness.chaos import check_each_step_logged_once
from tests.harness.job import Job
from tests.harness.lockstep_process import LockstepService
from tests.harness.processes import HarnessError, log_progress, make_temporary_directory
from tests.harness.tiny_job import make_tiny_job

STEPS = 2000
IDLE_SECONDS = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--minutes", type=float, default=30)


def format_resource_usage(process: psutil.Process) -> list[str]:
    megabytes = process.memory_info().rss / 2**20
    return [format_number(megabytes), str(process.num_fds()), str(process.num_threads())]


def run_short_job(service: LockstepService, job: Job) -> None:
    service.request("POST", "/v1/jobs", job.manifest)
    (output,) = service.get_outputs(job.name)
    service.wait_for(lambda: output.read_status().get("phase") == "Succeeded", job.name)
    check_each_step_logged_once(output, STEPS)
    service.request("DELETE", f"/v1/jobs/{job.name}?purge=true")


def resize_and_kill(service: LockstepService, rng: random.Random) -> None:
    """Resizes the job and kills a worker other than rank 0, whose resource usage is tracked."""
    replicas = rng.choice([2, 3, 4])
    service.patch(replicas=replicas)
    before = service.wait_for_steps(replicas).generation
    service.get_worker(rng.randrange(1, replicas)).kill()
    service.wait_for_steps(replicas, before)


def run(arguments: argparse.Namespace, scratch_directory: Path) -> None:
    short_job = make_tiny_job(scratch_directory).with_settings(
        {"replicas": 2, "training.steps": STEPS}
    )
    settings = {"training.logEvery": 100, "checkpoint.everySeconds": 5, "sync.backend": "gloo"}
    rng = random.Random(1)
    rows: list[list[str]] = []
    with LockstepService(
        short_job.with_unlimited_steps().with_settings(settings),
        make_temporary_directory(scratch_directory),
    ) as service:
        service.wait_for_steps(2)
        survivor, started_at = service.get_worker(0), time.monotonic()
        for round_count in count(1):
            resize_and_kill(service, rng)
            run_short_job(service, short_job.with_name(f"short-{round_count}"))
            service.patch(replicas=1, minReplicas=1)
            service.wait_for_steps(1)
            time.sleep(IDLE_SECONDS)
            minutes = (time.monotonic() - started_at) / 60
            if minutes >= len(rows) * arguments.minutes / 5:
                rows.append(
                    [f"{minutes:.0f}", str(round_count), *format_resource_usage(service.root)]
                )
                rows[-1] += format_resource_usage(survivor)
                log_progress(" | ".join(rows[-1]))
            if minutes >= arguments.minutes:
                break
        final_step = service.suspend()
        logged_steps = [record.step for record in service.output.read_records()]
        if logged_steps != list(range(100, final_step + 1, 100)) or "checkpoint of" in service.log:
            raise HarnessError(f"{service.output.path}: the job has lost or repeated a step")
    resources = ["MiB", "descriptors", "threads"]
    header = [
        "Minute",
        "Rounds",
        *(
            f"{process_name}: {resource}"
            for process_name in ("Service", "Worker")
            for resource in resources
        ),
    ]
    print_table("A round is a job, a kill and two resizes", header, rows)
