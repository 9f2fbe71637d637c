"""Compares the C++ library and all-reduce with Open MPI and PyTorch, and plots the results."""

import argparse
import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from loadtest import allreduce
from loadtest.baseline_process import BaselineProcess
from loadtest.benchmark import (
    build_benchmark,
    describe_machine,
    format_number,
    print_table,
    run_interleaved,
)
from loadtest.pytorch import make_command_job
from tests.harness import REPOSITORY
from tests.harness.launch import make_torchrun_command
from tests.harness.lockstep_process import LOCKSTEP_BINARY, LockstepRun, find_free_port
from tests.harness.processes import make_temporary_directory, run_command

Measurements = list[tuple[str, int, float]]  # Each is (name, size, value).
Curves = dict[str, dict[int, float]]  # Microseconds, indexed by system and then by size.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plots", type=Path, default=Path("runs/suite.svg"), metavar="FILE")


def parse_results(text: str) -> Measurements:
    matches = re.findall(r"^(?:\[rank 0\] )?([\w -]+),(\d+),(\S+)$", text, re.MULTILINE)
    return [(name, int(size), float(value)) for name, size, value in matches]


def time_lockstep(program: Path, scratch_directory: Path) -> Measurements:
    job = make_command_job(["env", f"SPARE_PORT={find_free_port()}", str(program)])
    with LockstepRun(job, make_temporary_directory(scratch_directory)) as run:
        run.wait_for_success()
        return parse_results(run.log)


def time_pytorch(scratch_directory: Path) -> Measurements:
    with BaselineProcess(
        "library",
        make_temporary_directory(scratch_directory),
        {},
        launcher=make_torchrun_command(2),
    ) as baseline:
        return list(baseline.wait_for_response())


def time_library(scratch_directory: Path, rounds: int) -> dict[str, Curves]:
    libraries = LOCKSTEP_BINARY.parents[1] / "lib"
    flags = [f"-I{REPOSITORY}/runtime/library/include", f"-L{libraries}", "-llockstep"]
    lockstep_program = build_benchmark(
        "library", scratch_directory, "c++", *flags, f"-Wl,-rpath,{libraries}"
    )
    # These flags give MPI its best speed. The program runs only on the machine that builds it.
    mpi_program = build_benchmark(
        "mpi_library", scratch_directory, "mpicxx", "-O3", "-march=native"
    )

    def time_mpi() -> Measurements:
        mechanisms = allreduce.MPI_COPY_MECHANISMS
        runs = [
            parse_results(
                run_command([*allreduce.make_mpirun_command(2, 0, mechanism), mpi_program])
            )
            for mechanism in mechanisms
        ]
        return [min(measurements) for measurements in zip(*runs, strict=True)]

    trials: dict[str, Callable[[], Measurements]] = {
        "Lockstep": partial(time_lockstep, lockstep_program, scratch_directory),
        "Open MPI": time_mpi,
        "PyTorch Gloo": partial(time_pytorch, scratch_directory),
    }
    results: dict[str, Curves] = defaultdict(lambda: defaultdict(dict))
    for system, runs in run_interleaved(trials, rounds).items():
        for measurements in zip(*runs, strict=True):
            name, size, _ = measurements[0]
            results[name][system][size] = median(value for _, _, value in measurements)
    rows = [
        [
            name,
            f"{size:,}",
            *(format_number(curves[system][size]) if system in curves else "" for system in trials),
        ]
        for name, curves in results.items()
        for size in curves["Lockstep"]
    ]
    print_table(
        f"Microseconds, with two ranks, on {describe_machine()}", ["", "Size", *trials], rows
    )
    return results


def plot_results(results: dict[str, Curves], file: Path) -> None:
    from matplotlib.figure import Figure  # Imported here, since no other command needs it.

    plotted = {
        name: curves for name, curves in results.items() if len(next(iter(curves.values()))) > 1
    }
    figure = Figure(figsize=(4 * len(plotted), 4), layout="constrained")
    for axes, (name, curves) in zip(
        figure.subplots(ncols=len(plotted)), plotted.items(), strict=True
    ):
        for system, curve in curves.items():
            axes.loglog(list(curve), list(curve.values()), marker="o", label=system)
        axes.set(title=name, xlabel="floats", ylabel="microseconds")
        axes.legend()
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file)


def run(arguments: argparse.Namespace, scratch_directory: Path) -> None:
    results = time_library(scratch_directory, arguments.rounds)
    results["all-reduce"] = allreduce.compare_all_reduce(
        2, allreduce.SIZES, arguments.rounds, scratch_directory
    )
    plot_results(results, arguments.plots)
    print(f"\nThe plots are in {arguments.plots}")
