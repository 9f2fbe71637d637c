"""Measures the pause that one fault or resize causes, from the timestamps in metrics.jsonl."""

import signal
import time
from collections.abc import Callable
from itertools import pairwise, product
from pathlib import Path
from statistics import median

import psutil

from loadtest.benchmark import format_number, print_table
from tests.harness.job import Job
from tests.harness.lockstep_process import BACKENDS, LockstepService
from tests.harness.network import SERVICE_ADDRESS, PodNetwork, Undo, pod_network
from tests.harness.processes import make_temporary_directory, send_signal

WORKER_COUNT = 3

# Injects a fault, given the target worker and one of its peers. Returns a function that undoes the
# fault, or None if there is nothing to undo.
FaultFunction = Callable[[psutil.Process, psutil.Process], Undo | None]


def make_timed_job(name: str, backend: str) -> Job:
    settings = {"replicas": WORKER_COUNT, "sync.backend": backend, "training.logEvery": 1}
    return Job.load_example(name).with_unlimited_steps().with_settings(settings)


def measure_pauses(
    service: LockstepService, inject_fault: FaultFunction, trials: int
) -> list[float]:
    """Returns the seconds from each fault to the first step of the re-formed process group.

    The target rank rotates between trials.
    """
    injections = []
    stable_record = service.wait_for_steps(WORKER_COUNT)
    for trial in range(trials):
        target, other = (
            service.get_worker(trial % WORKER_COUNT),
            service.get_worker((trial + 1) % WORKER_COUNT),
        )
        injections.append((time.time(), stable_record.generation))
        restore = inject_fault(target, other)
        service.wait_for_steps(after_generation=stable_record.generation)
        if restore:
            restore()
        stable_record = service.wait_for_steps(WORKER_COUNT)
    records = service.output.read_records()
    return [
        next(record.time for record in records if record.generation > generation) - injected_at
        for injected_at, generation in injections
    ]


def make_row(label: str, seconds: list[float]) -> list[str]:
    return [
        label,
        str(len(seconds)),
        format_number(1e3 * median(seconds)),
        format_number(1e3 * max(seconds)),
    ]


def print_pauses(title: str, rows: list[list[str]]) -> None:
    print_table(title, ["", "Trials", "Median, ms", "Worst, ms"], rows)


def measure_on_each_backend(
    title: str, inject_fault: FaultFunction, scratch_directory: Path, trials: int
) -> None:
    rows = []
    for backend in BACKENDS:
        with LockstepService(
            make_timed_job("fashion-mlp", backend), make_temporary_directory(scratch_directory)
        ) as service:
            rows.append(make_row(backend, measure_pauses(service, inject_fault, trials)))
    print_pauses(f"{title} to the next step, fashion-mlp, {WORKER_COUNT} workers", rows)


def measure_kills(scratch_directory: Path, trials: int = 50) -> None:
    measure_on_each_backend(
        "kill -9 of a worker", lambda target, _: target.kill(), scratch_directory, trials
    )


def measure_freezes(scratch_directory: Path, trials: int = 3) -> None:
    def freeze(target: psutil.Process, _: psutil.Process) -> Undo:
        send_signal(target, signal.SIGSTOP)
        return lambda: send_signal(target, signal.SIGCONT)

    measure_on_each_backend("SIGSTOP of a worker", freeze, scratch_directory, trials)


def make_link_faults(network: PodNetwork) -> dict[str, FaultFunction]:
    return {
        "from all hosts": lambda target, _: network.isolate(target),
        "from one peer, one way": network.drop_packets,
    }


def measure_partitions(scratch_directory: Path, trials: int = 3) -> None:
    job = make_timed_job("fashion-mlp", "gloo")
    directory = make_temporary_directory(scratch_directory)
    with (
        pod_network(directory) as network,
        LockstepService(job, directory, SERVICE_ADDRESS, network.pod_wrapper) as service,
    ):
        rows = [
            make_row(label, measure_pauses(service, inject_fault, trials))
            for label, inject_fault in make_link_faults(network).items()
        ]
    print_pauses(
        f"A network partition, to the next step, fashion-mlp, {WORKER_COUNT} workers", rows
    )


def measure_resizes(scratch_directory: Path, trials: int = 10) -> None:
    rows = []
    for name, backend in product(("fashion-mlp", "fashion-wide"), BACKENDS):
        with LockstepService(
            make_timed_job(name, backend), make_temporary_directory(scratch_directory)
        ) as service:
            service.wait_for_steps(WORKER_COUNT)
            for replicas in [WORKER_COUNT + 1, WORKER_COUNT] * trials:
                service.patch(replicas=replicas)
                service.wait_for_steps(replicas)
            steps = list(pairwise(service.output.read_records()))
        gaps = {
            "a worker joins": [b.time - a.time for a, b in steps if b.workers > a.workers],
            "a worker leaves": [b.time - a.time for a, b in steps if b.workers < a.workers],
            "any other step": [b.time - a.time for a, b in steps if b.workers == a.workers],
        }
        rows += [
            make_row(f"{name}, {backend}, {event}", seconds) for event, seconds in gaps.items()
        ]
    print_pauses(
        f"From one step to the next, between {WORKER_COUNT} and {WORKER_COUNT + 1} workers", rows
    )
