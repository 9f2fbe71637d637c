"""Measures fault-free step times: load balancing, reproducibility, monitoring and CPU overload."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

from loadtest.benchmark import format_number, print_table, run_interleaved
from tests.harness.cpu_quota import cpu_quota
from tests.harness.job import Job
from tests.harness.lockstep_process import (
    JobProcessTree,
    LockstepRun,
    fetch_text,
    run_to_completion,
)
from tests.harness.processes import (
    TIMEOUT_SECONDS,
    HarnessError,
    get_core_count,
    make_temporary_directory,
)
from tests.harness.timing import measure_running_job, measure_step_seconds, with_step_duration

Trial = Callable[[], float]

JOBS = ("fashion-mlp", "fashion-wide")
STRAGGLER_CORE_FRACTION = 0.25
# These are much shorter than the defaults of 60 s and 15 s, so that a short run includes a
# checkpoint and a scrape.
CHECKPOINT_EVERY_SECONDS = 5
SCRAPE_EVERY_SECONDS = 1
LONG_STEP_SECONDS = 30


def compare_pair(label: str, first: Trial, second: Trial, rounds: int) -> list[str]:
    """Returns a table row. The ratio is taken within each round, which cancels timing drift."""
    first_times, second_times = run_interleaved({1: first, 2: second}, rounds).values()
    ratios = [a / b for a, b in zip(first_times, second_times, strict=True)]
    times = (format_number(1e3 * median(side)) for side in (first_times, second_times))
    return [label, *times, f"{median(ratios):.3f}", f"{min(ratios):.3f} to {max(ratios):.3f}"]


def print_pairs(title: str, first: str, second: str, rows: list[list[str]]) -> None:
    print_table(f"{title}, ms per step", ["", first, second, "Ratio", "Range"], rows)


def measure_balance(scratch_directory: Path, trials: int = 3) -> None:
    def time_with_straggler(balance: bool, period_ms: float) -> float:
        settings = {"sync.balance": balance, "training.logEvery": 1}
        job = Job.load_example("fashion-wide").with_unlimited_steps().with_settings(settings)
        with (
            LockstepRun(job, make_temporary_directory(scratch_directory)) as run,
            cpu_quota(run.get_worker(1), STRAGGLER_CORE_FRACTION, period_ms),
        ):
            return measure_running_job(run, seconds=5, warmup_seconds=5)

    rows = [
        compare_pair(
            f"CFS period of {period_ms} ms",
            partial(time_with_straggler, False, period_ms),
            partial(time_with_straggler, True, period_ms),
            trials,
        )
        for period_ms in (100, 10)  # The default CFS period, and one much shorter than a step.
    ]
    title = f"fashion-wide, one of two workers limited to {STRAGGLER_CORE_FRACTION} cores"
    print_pairs(title, "Equal local batches", "balance", rows)


def measure_reproducible(scratch_directory: Path, trials: int = 5) -> None:
    rows = []
    for job in map(Job.load_example, JOBS):
        settings = {"training.reproducible": True, "training.microBatchSize": job.batch_size // 4}
        reproducible = partial(
            measure_step_seconds, job.with_settings(settings), scratch_directory, 2
        )
        rows.append(
            compare_pair(
                job.name,
                reproducible,
                partial(measure_step_seconds, job, scratch_directory, 2),
                trials,
            )
        )
    print_pairs("Two workers, four micro-batches a step", "reproducible", "Default", rows)


@contextlib.contextmanager
def periodic_scrapes(processes: JobProcessTree) -> Iterator[None]:
    urls = processes.get_metrics_urls()
    stop = threading.Event()

    def scrape() -> None:
        while not stop.wait(SCRAPE_EVERY_SECONDS):
            for url in urls:
                fetch_text(url)

    with ThreadPoolExecutor() as pool:
        scraper = pool.submit(scrape)
        try:
            yield
        finally:
            stop.set()
        scraper.result()


@contextlib.contextmanager
def coordinator_stopped(processes: JobProcessTree) -> Iterator[None]:
    """Sends SIGSTOP to the coordinator. Heartbeats then stop, as each waits for a response."""
    processes.root.suspend()
    yield
    processes.root.resume()


def measure_overhead(scratch_directory: Path, trials: int = 7) -> None:
    def time_job(job: Job, with_monitoring: bool) -> float:
        job = job.with_settings(
            {"checkpoint.everySeconds": CHECKPOINT_EVERY_SECONDS if with_monitoring else 1e9}
        )
        with LockstepRun(
            job.with_unlimited_steps(), make_temporary_directory(scratch_directory)
        ) as run:
            context = periodic_scrapes if with_monitoring else coordinator_stopped
            return measure_running_job(run, CHECKPOINT_EVERY_SECONDS, context=context)

    print_pairs(
        f"Heartbeats, a checkpoint every {CHECKPOINT_EVERY_SECONDS} s and a scrape every "
        f"{SCRAPE_EVERY_SECONDS} s, against none of them",
        "With",
        "Without",
        [
            compare_pair(
                job.name, partial(time_job, job, True), partial(time_job, job, False), trials
            )
            for job in map(Job.load_example, JOBS)
        ],
    )


def measure_longest_step(job: Job, scratch_directory: Path) -> float:
    """Returns the longest step time of `job`. Raises if its process group is ever re-formed."""
    job = job.with_settings({"training.logEvery": 1})
    timeout = TIMEOUT_SECONDS + 4 * LONG_STEP_SECONDS
    output = run_to_completion(job, make_temporary_directory(scratch_directory), timeout=timeout)
    if (groups := output.read_generations()) != {(1, job.worker_count)}:
        raise HarnessError(f"expected one generation; got (generation, workers) {sorted(groups)}")
    return max(b.time - a.time for a, b in pairwise(output.read_records()))


def measure_busy_machine(scratch_directory: Path, trials: int = 1) -> None:
    wide = Job.load_example("fashion-wide")
    oversubscribed = {
        "replicas": 4 * get_core_count(),
        "training.globalBatchSize": 2048,
        "training.epochs": 2,
    }
    jobs = {
        f"{4 * get_core_count()} workers on {get_core_count()} cores": wide.with_settings(
            oversubscribed
        ),
        f"steps of about {LONG_STEP_SECONDS} s": with_step_duration(
            wide, scratch_directory, LONG_STEP_SECONDS
        ),
    }
    print_table(
        "fashion-wide on a busy machine: no worker was evicted",
        ["", "Longest step, s"],
        [
            [
                label,
                format_number(
                    max(measure_longest_step(job, scratch_directory) for _ in range(trials))
                ),
            ]
            for label, job in jobs.items()
        ],
    )
