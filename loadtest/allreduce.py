"""Times all-reduce on Lockstep, on Open MPI and on PyTorch's Gloo backend.

All use the same method. Before each call, the buffer is filled and the ranks pass a barrier;
neither is timed. The result is the median duration of the call on rank 0.
"""

import argparse
import json
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from statistics import median

from loadtest.baseline_process import FAST_MALLOC, BaselineProcess
from loadtest.benchmark import (
    build_benchmark,
    describe_machine,
    format_number,
    print_table,
    run_interleaved,
)
from tests.harness.job import Json
from tests.harness.launch import make_torchrun_command
from tests.harness.lockstep_process import LOCKSTEP_BINARY
from tests.harness.processes import (
    get_core_count,
    log_progress,
    make_temporary_directory,
    run_command,
)

Microseconds = dict[int, float]  # Maps a buffer's float count to its all-reduce time.
Timer = Callable[[list[int]], Microseconds]

SIZES = [100, 1_000, 10_000, 100_000, 1_000_000, 6_500_000, 26_000_000]

# The values of Open MPI's coll_tuned_allreduce_algorithm parameter.
MPI_ALGORITHMS = {
    "default": 0,
    "recursive doubling": 3,
    "ring": 4,
    "segmented ring": 5,
    "Rabenseifner": 6,
}
MPI_COPY_MECHANISMS = ("cma", "none")

COMPARISONS = [
    ("Lockstep shm", "Open MPI"),
    ("Lockstep shm, shared buffers", "Open MPI"),
    ("Lockstep Gloo", "PyTorch Gloo"),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--floats", type=parse_sizes, default=SIZES, metavar="N,...")
    parser.add_argument("--rounds", type=int, default=3)


def parse_sizes(text: str) -> list[int]:
    return [int(size) for size in text.split(",")]


def index_by_size(results: Iterable[Json]) -> Microseconds:
    return {result["floats"]: result["microseconds"] for result in results}


def time_lockstep(worker_count: int, flags: list[str], sizes: list[int]) -> Microseconds:
    options = [
        "--workers",
        str(worker_count),
        "--floats",
        ",".join(map(str, sizes)),
        "--json",
        *flags,
    ]
    return index_by_size(json.loads(run_command([LOCKSTEP_BINARY, "bench", "allreduce", *options])))


def make_mpirun_command(worker_count: int, algorithm: int, copy_mechanism: str) -> list[str]:
    parameters = {
        "pml": "ob1",
        "btl": "self,vader",
        "btl_vader_single_copy_mechanism": copy_mechanism,
        "coll_tuned_use_dynamic_rules": int(algorithm != 0),
        "coll_tuned_allreduce_algorithm": algorithm,
    }
    command = ["mpirun", "--allow-run-as-root", "--use-hwthread-cpus", "-n", str(worker_count)]
    command += (
        ["--bind-to", "hwthread"] if worker_count <= get_core_count() else ["--oversubscribe"]
    )
    for name, setting in FAST_MALLOC.items():
        command += ["-x", f"{name}={setting}"]
    for name, value in parameters.items():
        command += ["--mca", name, str(value)]
    return command


def time_mpi(program: Path, launcher: list[str], sizes: list[int]) -> Microseconds:
    return index_by_size(json.loads(run_command([*launcher, program, *map(str, sizes)])))


def time_pytorch(
    scratch_directory: Path, worker_count: int, batch_scheduling: bool, sizes: list[int]
) -> Microseconds:
    request = {"floats": sizes, "batch_scheduling": batch_scheduling}
    with BaselineProcess(
        "allreduce",
        make_temporary_directory(scratch_directory),
        request,
        launcher=make_torchrun_command(worker_count),
    ) as baseline:
        return index_by_size(baseline.wait_for_response())


def tune_baseline(
    baseline: str, variants: dict[str, Timer], sizes: list[int]
) -> Callable[[], Microseconds]:
    """Finds the fastest variant for each size, and returns a function that times those variants."""
    log_progress(f"tuning {baseline}")
    timings = {name: timer(sizes) for name, timer in variants.items()}
    sizes_by_variant: dict[str, list[int]] = {}
    for size in sizes:
        _, fastest = min((times[size], name) for name, times in timings.items())
        sizes_by_variant.setdefault(fastest, []).append(size)
    for name, best_sizes in sizes_by_variant.items():
        log_progress(f"  {name}: {best_sizes}")
    return lambda: {
        size: time
        for name, best_sizes in sizes_by_variant.items()
        for size, time in variants[name](best_sizes).items()
    }


def compare_all_reduce(
    worker_count: int, sizes: list[int], round_count: int, scratch_directory: Path
) -> dict[str, Microseconds]:
    program = build_benchmark("mpi_allreduce", scratch_directory, "mpicxx")
    mpi: dict[str, Timer] = {
        f"{name}, single copy: {mechanism}": partial(
            time_mpi, program, make_mpirun_command(worker_count, algorithm, mechanism)
        )
        for name, algorithm in MPI_ALGORITHMS.items()
        for mechanism in MPI_COPY_MECHANISMS
    }
    pytorch: dict[str, Timer] = {
        "stock": partial(time_pytorch, scratch_directory, worker_count, False),
        "chrt -b 0": partial(time_pytorch, scratch_directory, worker_count, True),
    }
    lockstep_timer = partial(time_lockstep, worker_count, sizes=sizes)
    rounds: dict[str, list[Microseconds]] = run_interleaved(
        {
            "Lockstep shm": partial(lockstep_timer, ["--backend", "shm"]),
            "Open MPI": tune_baseline("Open MPI", mpi, sizes),
            "Lockstep shm, shared buffers": partial(
                lockstep_timer, ["--backend", "shm", "--shared"]
            ),
            "Lockstep Gloo": partial(lockstep_timer, ["--backend", "gloo"]),
            "PyTorch Gloo": tune_baseline("PyTorch", pytorch, sizes),
        },
        round_count,
    )
    times = {
        name: [median(result[size] for result in results) for size in sizes]
        for name, results in rounds.items()
    }
    rows = [[name, *map(format_number, values)] for name, values in times.items()]
    for name, baseline in COMPARISONS:
        ratios = (
            baseline_time / time
            for baseline_time, time in zip(times[baseline], times[name], strict=True)
        )
        rows.append([f"{baseline} / {name}", *(f"{ratio:.2f}x" for ratio in ratios)])
    print_table(
        f"All-reduce of fp32, microseconds, {worker_count} workers, on {describe_machine()}",
        ["Floats", *(f"{size:,}" for size in sizes)],
        rows,
    )
    return {name: dict(zip(sizes, values, strict=True)) for name, values in times.items()}


def run(arguments: argparse.Namespace, scratch_directory: Path) -> None:
    compare_all_reduce(arguments.workers, arguments.floats, arguments.rounds, scratch_directory)
