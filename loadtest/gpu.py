"""Compares the step time of Lockstep and PyTorch on one GPU.

All baselines compile concurrently. Then, for each manifest, Lockstep and each baseline are
timed serially, so that only one process uses the GPU at a time. A baseline that fails or times
out is reported in its row. TF32 is disabled on both sides. `--set device=cpu` runs the same code
without a GPU, except for CUDA graph capture.
"""

import argparse
import contextlib
import re
import time
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np

from loadtest import nvidia_smi
from loadtest.benchmark import format_number, print_table
from loadtest.gpu_baseline import BASELINE_NAMES, GpuBaselineProcess, select_baselines
from tests.harness.job import Job, count_gpt2_flops_per_sample, parse_assignments
from tests.harness.lockstep_process import LockstepRun
from tests.harness.processes import (
    HarnessError,
    ProcessTree,
    log_progress,
    make_temporary_directory,
    wait_until,
)
from tests.harness.timing import WARMUP_SECONDS, compute_mean_step_seconds

LOCKSTEP_TIMEOUT_SECONDS = 40
START_FILE_TIMEOUT_SECONDS = 1800
RANDOM_SEQUENCE_COUNT = 2048


def parse_baseline_names(text: str) -> list[str]:
    names = [] if text == "none" else text.split(",")
    for name in names:
        if name not in BASELINE_NAMES:
            expected = ", ".join(BASELINE_NAMES)
            raise argparse.ArgumentTypeError(f"got {name!r}; expected none, or any of {expected}")
    return names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("jobs", type=Path, nargs="+", metavar="JOB.yaml")
    parser.add_argument("--set", action="append", default=[], metavar="PATH=VALUE")
    parser.add_argument(
        "--baselines",
        type=parse_baseline_names,
        default=BASELINE_NAMES,
        metavar="NAME,...",
        help=f"none, or any of {', '.join(BASELINE_NAMES)}; default: all that apply to a manifest",
    )
    parser.add_argument(
        "--compiled-only",
        dest="baselines",
        action="store_const",
        const=["compile", "tuned"],
        help="short for --baselines compile,tuned",
    )
    parser.add_argument(
        "--start-after",
        type=Path,
        metavar="FILE",
        help="compile immediately, but time nothing until FILE exists",
    )
    parser.add_argument(
        "--compile-timeout",
        type=float,
        default=120,
        metavar="SECONDS",
        help="counted from the start, and extended until --start-after's FILE exists; default: 120",
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--seconds", type=float, help="duration of a round; default: 1 for GPT-2, otherwise 0.5"
    )


@dataclass
class Result:
    """The measurements for one row of a table."""

    label: str
    step_seconds: list[float] = field(default_factory=list)
    memory_bytes: int | None = None
    failure: str | None = None

    def record_failure(self, error: HarnessError, process: ProcessTree, phase: str) -> None:
        """Logs `error`, and stores a one-line cause in `failure` for the table."""
        log_progress(f"{self.label}: {error}")
        exceptions = re.findall(r"^[\w.]*(?:Error|Exception|Failed)\b.*", process.log, re.MULTILINE)
        cause = (exceptions or process.log.splitlines() or ["no output"])[-1]
        if process.exit_status is None:
            cause = str(error).partition(";")[0]
        self.failure = f"FAILED {phase}: {cause[:100].replace('|', '/')}"


class Comparison:
    """Lockstep and its baselines on one manifest. The constructor starts the baselines."""

    def __init__(
        self,
        job: Job,
        arguments: argparse.Namespace,
        scratch_directory: Path,
        stack: contextlib.ExitStack,
    ) -> None:
        self.job = job
        self.lockstep = Result("Lockstep")
        self._scratch_directory = scratch_directory
        self._gpt2 = job.get("model.gpt2")
        self._round_count: int = arguments.rounds
        self._seconds: float = arguments.seconds or (1 if self._gpt2 else 0.5)
        self._flops = count_gpt2_flops_per_sample(self._gpt2) * job.batch_size if self._gpt2 else 0
        self._baselines: list[tuple[Result, GpuBaselineProcess]] = []
        for baseline in select_baselines(job, arguments.baselines):
            directory = make_temporary_directory(scratch_directory)
            process = GpuBaselineProcess(job, baseline, directory, self._seconds)
            self._baselines.append((Result(baseline.label), stack.enter_context(process)))

    def wait_for_compilation(self, deadline: float) -> None:
        for result, process in self._baselines:
            try:
                response = process.wait_for_response(max(0, deadline - time.monotonic()))
            except HarnessError as error:
                result.record_failure(error, process, "to compile")
                if process.exit_status is None:
                    result.failure = "FAILED to compile within --compile-timeout"
                process.kill_all()
                continue
            self._flops = response["flops"]
            seconds = response["ready_at"] - process.started_at
            log_progress(f"{self.job.name}, {result.label}: ready after {seconds:.0f} s")

    def time_lockstep(self) -> None:
        """Times all rounds in one run, because starting a large model takes longer than a round."""
        used_bytes = None
        with LockstepRun(self.job, make_temporary_directory(self._scratch_directory)) as run:
            try:
                self.lockstep.step_seconds = self._time_rounds(run)
                used_bytes = nvidia_smi.get_used_bytes() if self._gpt2 else None
            except HarnessError as error:
                self.lockstep.record_failure(error, run, "to run")
        self.lockstep.memory_bytes = nvidia_smi.measure_released_bytes(used_bytes)

    def _time_rounds(self, run: LockstepRun) -> list[float]:
        # The checkpoint of step 0 is written in the background, and slows the first steps.
        run.wait_for(
            lambda: run.output.read_last_record() and run.output.list_checkpoints(),
            "the first step and the first checkpoint",
            LOCKSTEP_TIMEOUT_SECONDS,
        )
        begin = time.time() + WARMUP_SECONDS
        boundaries = [begin + index * self._seconds for index in range(self._round_count + 1)]
        time.sleep(boundaries[-1] - time.time())
        run.wait_for_record(
            lambda record: record.time >= boundaries[-1],
            "the end of the measurement",
            LOCKSTEP_TIMEOUT_SECONDS,
        )
        records = run.output.read_records()
        return [compute_mean_step_seconds(records, *window) for window in pairwise(boundaries)]

    def time_baselines(self) -> None:
        """Alternates the order between rounds, so that thermal drift favors no baseline."""
        for index in range(self._round_count):
            for result, process in self._baselines[:: -1 if index % 2 else 1]:
                if result.failure:
                    continue
                try:
                    response = process.run_round()
                except HarnessError as error:
                    result.record_failure(error, process, "to run")
                    process.kill_all()
                    continue
                result.step_seconds.append(response["seconds"])
                if index == self._round_count - 1:
                    process.kill_all()
                    result.memory_bytes = nvidia_smi.measure_released_bytes(response["used_bytes"])

    def print_results(self, device_name: str) -> None:
        header = ["", "µs per step", "Range", "TFLOP/s"]
        header += ["Tokens/s", "Peak GPU memory, GB"] if self._gpt2 else []
        rows = []
        for result in [self.lockstep, *(result for result, _ in self._baselines)]:
            cells = (
                [""] * (len(header) - 1) if result.failure else self._format_measurements(result)
            )
            rows.append([result.label, *cells, result.failure or self._format_speedup(result)])
        precision = self.job.get("training.precision", "fp32")
        title = f"{self.job.name}, {precision}, batch {self.job.batch_size}, on {device_name}"
        print_table(title, [*header, "Lockstep is"], rows)

    def _format_measurements(self, result: Result) -> list[str]:
        times = result.step_seconds
        cells = [
            format_number(1e6 * median(times)),
            f"{format_number(1e6 * min(times))} to {format_number(1e6 * max(times))}",
            format_number(self._flops / median(times) / 1e12) if self._flops else "n/a",
        ]
        if self._gpt2:
            cells.append(format_number(self.job.batch_size * self._gpt2["context"] / median(times)))
            cells.append(format_number(result.memory_bytes / 1e9) if result.memory_bytes else "n/a")
        return cells

    def _format_speedup(self, result: Result) -> str:
        if result is self.lockstep or self.lockstep.failure:
            return ""
        speedup = median(result.step_seconds) / median(self.lockstep.step_seconds)
        best = min(median(other.step_seconds) for other, _ in self._baselines if not other.failure)
        suffix = " (fastest baseline)" if median(result.step_seconds) == best else ""
        return f"{speedup:.2f}x as fast{suffix}"


def with_random_tokens_if_missing(job: Job, scratch_directory: Path) -> Job:
    """Replaces a missing token file with random tokens that have the Zipf distribution of text."""
    file = job.get("data.train.tokens")
    if not file or Path(file).exists():
        return job
    log_progress(f"{file} does not exist, so {job.name} trains on random tokens")
    sizes = job.get("model.gpt2")
    frequencies = 1 / (np.arange(sizes["vocabulary"]) + 3)
    count = max(RANDOM_SEQUENCE_COUNT, job.batch_size) // job.batch_size * job.batch_size
    tokens = np.random.default_rng(0).choice(
        sizes["vocabulary"], count * sizes["context"] + 1, p=frequencies / frequencies.sum()
    )
    file = make_temporary_directory(scratch_directory) / "tokens.npy"
    np.save(file, tokens.astype(np.int32))
    return job.with_settings({"data.train.tokens": str(file)})


def run(arguments: argparse.Namespace, scratch_directory: Path) -> None:
    settings = {"device": "cuda", "replicas": 1, **parse_assignments(arguments.set)}
    jobs = [Job.load(file, settings).with_unlimited_steps() for file in arguments.jobs]
    jobs = [with_random_tokens_if_missing(job, scratch_directory) for job in jobs]
    device_name = f"one {nvidia_smi.get_gpu_name()}" if settings["device"] == "cuda" else "the CPU"
    with contextlib.ExitStack() as stack:
        deadline = time.monotonic() + arguments.compile_timeout
        comparisons = [Comparison(job, arguments, scratch_directory, stack) for job in jobs]
        if file := arguments.start_after:
            wait_until(file.exists, f"{file} to exist", START_FILE_TIMEOUT_SECONDS, interval=0.1)
        for comparison in comparisons:
            comparison.wait_for_compilation(deadline)
        for comparison in comparisons:
            comparison.time_lockstep()
            comparison.time_baselines()
            comparison.print_results(device_name)
    if names := [comparison.job.name for comparison in comparisons if comparison.lockstep.failure]:
        raise HarnessError(f"Lockstep failed on {', '.join(names)}")
