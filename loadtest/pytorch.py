"""Times PyTorch scripts with and without Lockstep's launcher, backend and elastic training loop."""

import argparse
import itertools
import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from loadtest.allreduce import SIZES, index_by_size
from loadtest.baseline_process import FAST_MALLOC, BaselineConfig, BaselineProcess
from loadtest.benchmark import describe_machine, format_number, print_table, run_interleaved
from tests.harness.job import Job, Json
from tests.harness.launch import make_torchrun_command
from tests.harness.lockstep_process import LOCKSTEP_BINARY, LockstepRun
from tests.harness.processes import Command, make_temporary_directory, run_command
from tests.harness.timing import measure_step_seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kills", type=int, default=5)


def make_command_job(command: list[str], replicas: int = 2) -> Job:
    spec = {"replicas": replicas, "minReplicas": 1, "command": command}
    return Job({**Job.load_example("fashion-mlp").manifest, "spec": spec})


def run_baseline(module: str, scratch_directory: Path, request: Json) -> Any:
    with BaselineProcess(
        module,
        make_temporary_directory(scratch_directory),
        request,
        launcher=make_torchrun_command(2),
    ) as baseline:
        return baseline.wait_for_response()


def compare_all_reduce(scratch_directory: Path, rounds: int) -> None:
    def time_backend(backend: str) -> dict[int, float]:
        request = {"floats": SIZES, "batch_scheduling": backend == "gloo", "backend": backend}
        return index_by_size(run_baseline("allreduce", scratch_directory, request))

    results = run_interleaved(
        {name: partial(time_backend, name) for name in ("lockstep", "gloo")}, rounds
    )
    lockstep_times, gloo_times = (
        [median(item[size] for item in variant) for size in SIZES] for variant in results.values()
    )
    print_table(
        f"dist.all_reduce of fp32, microseconds, on {describe_machine()}",
        ["Floats", *(f"{size:,}" for size in SIZES)],
        [
            ["lockstep", *map(format_number, lockstep_times)],
            ["gloo, chrt -b 0", *map(format_number, gloo_times)],
            [
                "Ratio",
                *(f"{b / a:.1f}x" for a, b in zip(lockstep_times, gloo_times, strict=True)),
            ],
        ],
    )


def make_elastic_loop_job(job: Job, scratch_directory: Path, replicas: int) -> Job:
    directory = make_temporary_directory(scratch_directory)
    (directory / "request.json").write_text(json.dumps({"manifest": job.manifest}))
    variables = [f"{name}={value}" for name, value in FAST_MALLOC.items()]
    module = [sys.executable, "-m", "loadtest.baselines.elastic_loop", str(directory)]
    return make_command_job(["env", *variables, *module], replicas)


def compare_steps(job: Job, scratch_directory: Path, rounds: int) -> None:
    def time_ddp(batch_scheduling: bool = False, **options: object) -> float:
        configs = [BaselineConfig(batch_scheduling=batch_scheduling)]
        request = {"manifest": job.manifest, "configs": configs, "seconds": 2, **options}
        return float(run_baseline("cpu_steps", scratch_directory, request)["seconds"][0])

    trials: dict[str, Callable[[], float]] = {
        "DDP on Gloo, chrt -b 0": partial(time_ddp, batch_scheduling=True),
        "DDP on Lockstep's backend": partial(time_ddp, backend="lockstep"),
        "lockstep.torch.train": partial(
            measure_step_seconds,
            make_elastic_loop_job(job, scratch_directory, 2),
            scratch_directory,
            2,
        ),
        "No all-reduce": partial(time_ddp, skip_all_reduce=True),
    }
    rows = [
        [name, format_number(1e3 * median(times))]
        for name, times in run_interleaved(trials, rounds).items()
    ]
    print_table(f"{job.name}, two workers", ["", "ms per step"], rows)


def time_kills(job: Job, scratch_directory: Path, kills: int) -> None:
    pauses = []
    with LockstepRun(
        make_elastic_loop_job(job, scratch_directory, 3),
        make_temporary_directory(scratch_directory),
    ) as run:
        for rank in itertools.islice(itertools.cycle(range(3)), kills):
            generation = run.wait_for_steps(3).generation
            target = run.get_worker(rank)
            killed_at = time.time()
            target.kill()
            run.wait_for_steps(after_generation=generation)
            first_record = next(
                item for item in run.output.read_records() if item.generation > generation
            )
            pauses.append(1e3 * (first_record.time - killed_at))
    row = [
        "From kill -9 to the next step",
        format_number(median(pauses)),
        format_number(max(pauses)),
    ]
    print_table(
        f"lockstep.torch.train, three workers, {kills} kills", ["ms", "Median", "Worst"], [row]
    )


def compare_launches(scratch_directory: Path, rounds: int) -> None:
    script = scratch_directory / "first_line.py"
    script.write_text("import time; print('at', time.time())")
    manifest = make_command_job([sys.executable, str(script)]).save(scratch_directory)

    def time_launch(with_torchrun: bool) -> float:
        command: Command = [
            LOCKSTEP_BINARY,
            "run",
            manifest,
            "--output",
            make_temporary_directory(scratch_directory),
        ]
        started_at = time.time()
        lines = run_command([*make_torchrun_command(2), script] if with_torchrun else command)
        return max(float(part.split()[0]) for part in lines.split("at ")[1:]) - started_at

    times = run_interleaved(
        {variant: partial(time_launch, variant) for variant in (False, True)}, rounds
    )
    lockstep_seconds, torchrun_seconds = (median(times) for times in times.values())
    row = [
        format_number(lockstep_seconds),
        format_number(torchrun_seconds),
        f"{torchrun_seconds / lockstep_seconds:.0f}x",
    ]
    print_table(
        "From the launch to the script's first line, s", ["Lockstep", "torchrun", ""], [row]
    )


def run(arguments: argparse.Namespace, scratch_directory: Path) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    job = Job.load_example("fashion-mlp").with_unlimited_steps()
    compare_launches(scratch_directory, arguments.rounds)
    compare_all_reduce(scratch_directory, arguments.rounds)
    compare_steps(job, scratch_directory, arguments.rounds)
    time_kills(job, scratch_directory, arguments.kills)
