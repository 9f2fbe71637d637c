"""Measures throughput under periodic kills: Lockstep, torchrun with checkpoints, and torchft."""

from __future__ import annotations

import contextlib
import importlib.util
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median

from loadtest.baseline_process import BaselineProcess
from loadtest.benchmark import format_number, print_table
from loadtest.recovery.pauses import WORKER_COUNT, make_timed_job
from tests.harness.job import Job
from tests.harness.launch import make_torchrun_command
from tests.harness.lockstep_process import LOOPBACK, LockstepRun, find_free_port
from tests.harness.output import OutputDirectory, StepRecord
from tests.harness.processes import (
    ProcessTree,
    get_children,
    log_progress,
    make_temporary_directory,
)

SECONDS_BETWEEN_KILLS = 5.0
FAULT_FREE_SECONDS = 10.0

# Writing a checkpoint takes as long as about two steps, so this interval adds 2% overhead. After a
# kill, 50 steps are repeated on average.
TORCHRUN_CHECKPOINT_EVERY_STEPS = 100
# torchft detects a dead replica by heartbeat timeout, so use the shortest timeout at which it runs
# reliably.
TORCHFT_HEARTBEAT_MS = 25
TORCHFT_TIMEOUT_MS = 100


@dataclass(frozen=True)
class SystemUnderTest:
    processes: ProcessTree
    output: OutputDirectory
    kill: Callable[[int], None]
    keeps_global_batch: bool = True  # If False, a step with fewer workers has fewer samples.


@contextlib.contextmanager
def start_lockstep(job: Job, directory: Path) -> Iterator[SystemUnderTest]:
    with LockstepRun(job, directory) as run:
        yield SystemUnderTest(run, run.output, lambda rank: run.get_worker(rank).kill())


@contextlib.contextmanager
def start_torchrun(job: Job, directory: Path) -> Iterator[SystemUnderTest]:
    request = {"manifest": job.manifest, "checkpoint_every_steps": TORCHRUN_CHECKPOINT_EVERY_STEPS}
    launcher = make_torchrun_command(WORKER_COUNT, "--max-restarts=1000", "--monitor-interval=0.02")
    with BaselineProcess("checkpointed_ddp", directory, request, launcher=launcher) as agent:

        def kill(rank: int) -> None:
            workers = agent.wait_for(lambda: get_children(agent.root), "torchrun's workers")
            workers[rank % len(workers)].kill()

        yield SystemUnderTest(agent, OutputDirectory(directory), kill)


@contextlib.contextmanager
def start_torchft(job: Job, directory: Path) -> Iterator[SystemUnderTest]:
    address = f"{LOOPBACK}:{find_free_port()}"
    command = [
        f"{sysconfig.get_path('scripts')}/torchft_lighthouse",
        f"--bind={address}",
        "--min_replicas=1",
        "--quorum_tick_ms=5",
        f"--join_timeout_ms={TORCHFT_TIMEOUT_MS}",
        f"--heartbeat_timeout_ms={TORCHFT_TIMEOUT_MS}",
    ]
    request = {
        "manifest": job.manifest,
        "output": str(directory),
        "lighthouse": f"http://{address}",
        "heartbeat_ms": TORCHFT_HEARTBEAT_MS,
    }
    with contextlib.ExitStack() as stack:
        lighthouse = stack.enter_context(
            ProcessTree(command, directory / "lighthouse.log", {"RUST_LOG": "error"})
        )
        replicas = [
            stack.enter_context(
                BaselineProcess("torchft_replica", directory / f"{i}", {**request, "index": i})
            )
            for i in range(WORKER_COUNT)
        ]

        def kill(rank: int) -> None:
            replicas[rank].root.kill()
            replicas[rank].kill_all()
            replicas[rank].launch()

        yield SystemUnderTest(
            lighthouse, OutputDirectory(directory), kill, keeps_global_batch=False
        )


def find_torchft_error() -> str | None:
    if not importlib.util.find_spec("torchft"):
        return "install it with: pip install torchft 'opentelemetry-sdk==1.39.*'"
    probe = [sys.executable, "-c", "import torchft"]
    completed = subprocess.run(probe, capture_output=True, text=True, check=False)
    return completed.stderr.splitlines()[-1] if completed.returncode != 0 else None


def remove_replayed_steps(records: list[StepRecord]) -> list[StepRecord]:
    """Removes the steps that were repeated after a rollback to a checkpoint."""
    kept = records[:1]
    for record in records:
        if record.step > kept[-1].step:
            kept.append(record)
    return kept


def find_longest_gap(times: list[float], begin: float, end: float) -> float:
    """Returns the longest interval without a new step that starts between `begin` and `end`."""
    edges = [begin, *(timestamp for timestamp in times if timestamp > begin)]
    return max(b - a for a, b in pairwise(edges) if a < end)


def measure_under_kills(system: SystemUnderTest, kills: int) -> list[str]:
    """Kills workers between two fault-free periods, and returns a table row."""

    def run_fault_free() -> tuple[float, float]:
        now = time.time()
        system.processes.wait_for(
            lambda: (
                (r := system.output.read_last_record())
                and r.time > now
                and r.workers == WORKER_COUNT
            ),
            "steps with all workers",
            interval=0.1,
        )
        begin = time.time() + 1
        time.sleep(1 + FAULT_FREE_SECONDS)
        return begin, begin + FAULT_FREE_SECONDS

    before = run_fault_free()
    killed_at = []
    for kill in range(kills):
        system.kill(kill % WORKER_COUNT)
        killed_at.append(time.time())
        time.sleep(SECONDS_BETWEEN_KILLS)
    kill_period = (killed_at[0], time.time())
    after = run_fault_free()
    system.processes.wait_for(
        lambda: (last := system.output.read_last_record()) and last.time > after[1],
        "the last steps",
    )
    steps = remove_replayed_steps(system.output.read_records())

    def compute_throughput(begin: float, end: float) -> float:
        period_records = [record for record in steps if begin <= record.time < end]
        batches = sum(
            1 if system.keeps_global_batch else r.workers / WORKER_COUNT for r in period_records
        )
        return batches / (end - begin)

    fault_free_rate = (compute_throughput(*before) + compute_throughput(*after)) / 2
    rate = compute_throughput(*kill_period)
    times = [record.time for record in steps]
    stalls = [
        min(find_longest_gap(times, timestamp, timestamp + 1), SECONDS_BETWEEN_KILLS)
        for timestamp in killed_at
    ]
    lost_seconds = (1 - rate / fault_free_rate) * (kill_period[1] - kill_period[0]) / kills
    values = (fault_free_rate, rate, 1e3 * lost_seconds, 1e3 * median(stalls))
    return [
        *map(format_number, values[:2]),
        f"{rate / fault_free_rate:.0%}",
        *map(format_number, values[2:]),
    ]


def measure_throughput(scratch_directory: Path, trials: int = 6) -> None:
    job = make_timed_job("fashion-mlp", "auto")
    systems = {
        "Lockstep, shm": (start_lockstep, job),
        "Lockstep, Gloo": (start_lockstep, make_timed_job("fashion-mlp", "gloo")),
        "torchrun": (start_torchrun, job),
    }
    if not (torchft_error := find_torchft_error()):
        systems["torchft"] = (start_torchft, job)
    rows = []
    for name, (start, system_job) in systems.items():
        log_progress(f"killing workers of {name}")
        with start(system_job, make_temporary_directory(scratch_directory)) as system:
            rows.append([name, *measure_under_kills(system, trials)])
    print_table(
        f"{trials} kills, one every {SECONDS_BETWEEN_KILLS:.0f} s, fashion-mlp, "
        f"{WORKER_COUNT} workers",
        ["", "Batches/s, fault-free", "With kills", "Ratio", "Lost per kill, ms", "Stall, ms"],
        rows,
    )
    if torchft_error:
        print(f"\ntorchft was not measured: {torchft_error}")
