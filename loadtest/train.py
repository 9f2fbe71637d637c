"""Compares one manifest on Lockstep, on tuned PyTorch DDP and on a single PyTorch process."""

import argparse
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from loadtest.baseline_process import BaselineConfig, BaselineProcess
from loadtest.benchmark import (
    build_benchmark,
    describe_machine,
    format_number,
    print_table,
    run_interleaved,
)
from tests.harness.job import Job, Json, parse_assignments
from tests.harness.launch import make_torchrun_command
from tests.harness.lockstep_process import LOCKSTEP_BINARY, LockstepRun
from tests.harness.output import OutputDirectory
from tests.harness.processes import (
    ProcessTree,
    get_core_count,
    log_progress,
    make_temporary_directory,
    run_command,
)
from tests.harness.timing import measure_step_seconds

TUNING_SECONDS = 1.0
MEMORY_SECONDS_AFTER_FIRST_STEP = 2.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", type=Path, metavar="JOB.yaml")
    parser.add_argument("--set", action="append", default=[], metavar="PATH=VALUE")
    parser.add_argument("--replicas", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2, help="measurement time per round")
    parser.add_argument("--no-compile", action="store_true", help="skip torch.compile")
    parser.add_argument(
        "--steps-only", action="store_true", help="skip the startup and memory table"
    )


def get_threads_per_worker(job: Job) -> int:
    return max(1, get_core_count() // job.worker_count)


@dataclass(frozen=True)
class PyTorchBaseline:
    job: Job
    scratch_directory: Path
    distributed: bool

    def time_steps(self, configs: list[BaselineConfig], seconds: float) -> Json:
        with BaselineProcess(
            "cpu_steps",
            make_temporary_directory(self.scratch_directory),
            {"manifest": self.job.manifest, "configs": configs, "seconds": seconds},
            launcher=make_torchrun_command(self.job.worker_count)
            if self.distributed
            else [sys.executable],
            threads=get_threads_per_worker(self.job) if self.distributed else get_core_count(),
        ) as baseline:
            return dict(baseline.wait_for_response())

    def tune(self, may_compile: bool) -> tuple[BaselineConfig, float]:
        """Returns the fastest config, and the GEMM FLOPs of a step."""
        configs = [
            BaselineConfig(compiled, batch_scheduling)
            for compiled in {False, may_compile}
            for batch_scheduling in {False, self.distributed}
        ]
        response = self.time_steps(configs, TUNING_SECONDS)
        times = dict(zip(configs, response["seconds"], strict=True))
        for config, seconds in times.items():
            log_progress(
                f"  {'DDP' if self.distributed else 'one process'}, {config}: "
                f"{format_number(1e3 * seconds)} ms"
            )
        return min(times, key=times.__getitem__), response["flops"]

    def measure_step_seconds(self, config: BaselineConfig, seconds: float) -> float:
        return float(self.time_steps([config], seconds)["seconds"][0])


def compare_steps(job: Job, scratch_directory: Path, arguments: argparse.Namespace) -> None:
    program = build_benchmark("sgemm_rate", scratch_directory, "c++", "-ldnnl")
    sgemm_command = ["env", f"OMP_NUM_THREADS={get_core_count()}", str(program)]
    ddp, single_process = (
        PyTorchBaseline(job, scratch_directory, distributed=True),
        PyTorchBaseline(job, scratch_directory, distributed=False),
    )
    log_progress("tuning PyTorch")
    ddp_config, flops = ddp.tune(not arguments.no_compile)
    single_process_config, _ = single_process.tune(not arguments.no_compile)
    seconds = arguments.seconds
    times: dict[str, list[float]] = run_interleaved(
        {
            "Lockstep": partial(measure_step_seconds, job, scratch_directory, seconds),
            "GEMM limit": lambda: flops / float(run_command(sgemm_command)),
            f"PyTorch DDP ({ddp_config})": partial(ddp.measure_step_seconds, ddp_config, seconds),
            f"One PyTorch process ({single_process_config})": (
                partial(single_process.measure_step_seconds, single_process_config, seconds)
            ),
        },
        arguments.rounds,
    )
    lockstep_seconds, limit = median(times["Lockstep"]), median(times["GEMM limit"])
    print_table(
        f"{job.name}, {job.worker_count} workers, batch {job.batch_size}, on {describe_machine()}",
        ["", "ms per step", "Range", "Lockstep is"],
        [
            [
                name,
                format_number(1e3 * median(values)),
                f"{format_number(1e3 * min(values))} to {format_number(1e3 * max(values))}",
                {
                    "Lockstep": "",
                    "GEMM limit": f"at {limit / lockstep_seconds:.0%} of "
                    f"{flops / limit / 1e9:.0f} GFLOP/s",
                }.get(name, f"{median(values) / lockstep_seconds:.2f}x as fast"),
            ]
            for name, values in times.items()
        ],
    )


def start_training(
    job: Job, scratch_directory: Path, with_torchrun: bool
) -> tuple[ProcessTree, OutputDirectory]:
    """Starts the job.

    PyTorch runs eagerly, with the data in the file's dtype, which gives it the fastest startup and
    the lowest memory use.
    """
    directory = make_temporary_directory(scratch_directory)
    if not with_torchrun:
        run = LockstepRun(job.with_settings({"training.logEvery": 1}), directory)
        return run, run.output
    baseline = BaselineProcess(
        "checkpointed_ddp",
        directory,
        {"manifest": job.manifest},
        launcher=make_torchrun_command(job.worker_count),
        threads=get_threads_per_worker(job),
        default_malloc=True,
    )
    return baseline, OutputDirectory(directory)


def measure_seconds_to_first_step(job: Job, scratch_directory: Path, with_torchrun: bool) -> float:
    processes, output = start_training(job, scratch_directory, with_torchrun)
    with processes:
        processes.wait_for(output.read_last_record, "the first step", interval=0.1)
        return output.read_records()[0].time - processes.started_at


def measure_peak_pss_mib(job: Job, scratch_directory: Path, with_torchrun: bool) -> float:
    processes, output = start_training(job, scratch_directory, with_torchrun)
    readings = []

    def has_run_long_enough() -> bool:
        readings.append(processes.get_pss_bytes())
        if not (last := output.read_last_record()) or last.step < 3:
            return False
        return time.time() > output.read_records()[0].time + MEMORY_SECONDS_AFTER_FIRST_STEP

    with processes:
        processes.wait_for(has_run_long_enough, "the first steps")
    return max(readings) / 2**20


def compare_startup_and_memory(job: Job, scratch_directory: Path, rounds: int) -> None:
    log_progress("measuring startup time and memory")
    torchrun_options = (False, True)
    startup_times = run_interleaved(
        {
            s: partial(measure_seconds_to_first_step, job, scratch_directory, s)
            for s in torchrun_options
        },
        rounds,
    )
    results = {
        "Command to first step, s": [
            median(startup_times[with_torchrun]) for with_torchrun in torchrun_options
        ],
        "Peak PSS of all processes, MiB": [
            measure_peak_pss_mib(job, scratch_directory, with_torchrun)
            for with_torchrun in torchrun_options
        ],
    }
    print_table(
        "Startup and memory",
        ["", "Lockstep", "torchrun", "torchrun / Lockstep"],
        [
            [name, format_number(a), format_number(b), f"{b / a:.2f}x"]
            for name, (a, b) in results.items()
        ],
    )


def run(arguments: argparse.Namespace, scratch_directory: Path) -> None:
    settings = parse_assignments(arguments.set)
    if arguments.replicas:
        settings["replicas"] = arguments.replicas
    job = Job.load(arguments.job, settings).with_unlimited_steps()
    run_command([LOCKSTEP_BINARY, "validate", job.save(scratch_directory)])
    compare_steps(job, scratch_directory, arguments)
    if not arguments.steps_only:
        compare_startup_and_memory(job, scratch_directory, arguments.rounds)
