"""Fits a cost model to real workers on rate-limited links, validates it, and extrapolates.

Each worker runs in its own network namespace. All workers share this machine's cores, so the model
sums their CPU time. The extrapolation to a cluster assumes one core per worker, and omits the Linux
kernel's time for emulating the links.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from math import log2
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

import numpy as np

from loadtest.benchmark import describe_machine, format_number, print_table
from tests.harness.job import Job
from tests.harness.lockstep_process import LockstepService
from tests.harness.network import SERVICE_ADDRESS, PodNetwork, pod_network
from tests.harness.processes import get_core_count, log_progress, make_temporary_directory
from tests.harness.timing import measure_running_job

if TYPE_CHECKING:
    from torch import Tensor

INPUT_SIZE, CLASS_COUNT = 256, 10
KILL_COUNT = 5


@dataclass(frozen=True)
class Case:
    workers: int
    megabits: float  # The link bandwidth, in Mbit/s.
    units: int  # The width of each of the two hidden layers.
    samples: int  # The local batch size.
    is_local: bool = True  # If True, all workers share this machine's cores.

    @property
    def parameters(self) -> int:
        return (INPUT_SIZE + 1 + self.units + 1 + CLASS_COUNT) * self.units + CLASS_COUNT

    def get_transfer_seconds(self, byte_count: float) -> float:
        return 8 * byte_count / (1e6 * self.megabits)

    @property
    def workers_per_core(self) -> float:
        """The number of workers that share one core."""
        return max(1, self.workers / get_core_count()) if self.is_local else 1

    def predict_step_seconds(self, factors: Tensor) -> Tensor:
        # The fitted factors scale the transfer time, the CPU time per ring hop, the compute time
        # per parameter and sample, and the Linux kernel's time per byte sent.
        bandwidth, latency, compute, kernel = factors.unbind()
        hops = 2 * (self.workers - 1)
        sent_bytes = 4 * self.parameters * hops / self.workers
        transfer_seconds = bandwidth * self.get_transfer_seconds(sent_bytes)
        cpu_seconds = self.workers_per_core * (
            1e-5 * latency * hops + 1e-8 * kernel * sent_bytes * self.is_local
        )
        # Transfer and CPU time overlap, but not fully when they are similar: use a smooth maximum.
        all_reduce_seconds: Tensor = (transfer_seconds**3 + cpu_seconds**3) ** (1 / 3)
        return (
            all_reduce_seconds
            + 1e-10 * compute * self.workers_per_core * self.parameters * self.samples
        )

    def predict_rendezvous_seconds(self, factors: Tensor) -> Tensor:
        fixed, per_peer = factors.unbind()
        peers = min(self.workers - 2, 2 * log2(self.workers - 1) - 1)
        return 1e-2 * fixed + 1e-3 * per_peer * peers * self.workers_per_core


FIT_CASES = [
    *(Case(2, 1000, 512, 1024), Case(3, 50, 128, 64), Case(4, 200, 512, 256)),
    *(Case(8, 1000, 128, 16), Case(8, 50, 256, 512), Case(16, 200, 128, 64)),
    *(Case(16, 1000, 512, 32), Case(24, 1000, 64, 16), Case(32, 50, 256, 64)),
]
HELD_OUT_CASES = [
    *(Case(3, 100, 320, 128), Case(5, 300, 448, 512), Case(10, 80, 160, 96)),
    *(Case(20, 500, 320, 200), Case(32, 150, 224, 48)),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=2, help="measurement time per case")
    parser.add_argument("--megabits", type=float, default=10_000, help="projected link bandwidth")
    parser.add_argument("--latency-us", type=float, default=50, help="projected one-way latency")
    parser.add_argument("--units", type=int, default=4096, help="projected hidden-layer width")
    parser.add_argument("--hours-to-failure", type=float, default=720, help="MTBF of one worker")


def make_case_job(case: Case, scratch_directory: Path) -> Job:
    hidden = [{"type": "linear", "units": case.units}, {"type": "tanh"}]
    return Job.load_example("fashion-mlp").with_settings(
        {
            "replicas": case.workers,
            "model.layers": [*hidden, *hidden, {"type": "linear", "units": CLASS_COUNT}],
            "data": {
                "train": {
                    name: str(scratch_directory / f"{name}.npy") for name in ("inputs", "labels")
                }
            },
            "training": {"steps": 10**9, "globalBatchSize": case.samples * case.workers},
            "training.logEvery": 1,
            "sync.overlap": False,
        }
    )


def measure_pause_after_kill(service: LockstepService, workers: int) -> float:
    """Kills a worker, and returns the seconds until the first step of the re-formed group."""
    before = service.wait_for_steps(workers).generation
    target = service.get_worker(workers // 2)
    killed_at = time.time()
    target.kill()
    service.wait_for_record(lambda record: record.generation > before, "a new generation")
    return (
        next(record.time for record in service.output.read_records() if record.generation > before)
        - killed_at
    )


def measure_case(
    case: Case, network: PodNetwork, scratch_directory: Path, seconds: float
) -> tuple[float, float]:
    wrapper = network.make_rate_limited_wrapper(f"{case.megabits:.0f}mbit")
    with LockstepService(
        make_case_job(case, scratch_directory),
        make_temporary_directory(scratch_directory),
        SERVICE_ADDRESS,
        wrapper,
    ) as service:
        service.wait_for_steps(case.workers)
        step = measure_running_job(service, seconds)
        kills = range(KILL_COUNT if case.workers > 2 else 0)
        pauses = [measure_pause_after_kill(service, case.workers) for _ in kills]
    log_progress(f"{case}: a step of {format_number(1e3 * step)} ms, and pauses of {pauses}")
    return step, median(pauses) if pauses else np.nan


def fit_factors(count: int, compute_errors: Callable[[Tensor], list[Tensor]]) -> Tensor:
    """Returns `count` positive factors that minimize the sum of the squared errors."""
    import torch  # Imported here: see loadtest.baselines for why this process avoids PyTorch.

    logarithms = torch.zeros(count, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Adam([logarithms], lr=0.02)
    for _ in range(1500):
        optimizer.zero_grad()
        torch.stack(compute_errors(logarithms.exp())).square().sum().backward()
        optimizer.step()
    log_progress(f"factors: {logarithms.exp().tolist()}")
    return logarithms.detach().exp()


def run(arguments: argparse.Namespace, scratch_directory: Path) -> None:
    rng = np.random.default_rng(0)
    np.save(
        scratch_directory / "inputs.npy", rng.normal(size=(1 << 14, INPUT_SIZE)).astype(np.float32)
    )
    np.save(scratch_directory / "labels.npy", rng.integers(CLASS_COUNT, size=1 << 14))
    measured = {}
    for case in FIT_CASES + HELD_OUT_CASES:
        with pod_network(scratch_directory) as network:
            measured[case] = measure_case(case, network, scratch_directory, arguments.seconds)
    step_factors = fit_factors(
        4, lambda f: [(c.predict_step_seconds(f) / measured[c][0]).log() for c in FIT_CASES]
    )

    def predict_pause(case: Case, factors: Tensor) -> Tensor:
        return case.predict_rendezvous_seconds(factors) + case.predict_step_seconds(step_factors)

    cases_with_kills = [case for case in FIT_CASES if case.workers > 2]
    pause_factors = fit_factors(
        2, lambda f: [(predict_pause(c, f) / measured[c][1]).log() for c in cases_with_kills]
    )

    rows = []
    for case in HELD_OUT_CASES:
        step = float(case.predict_step_seconds(step_factors))
        predicted = (step, float(predict_pause(case, pause_factors)))
        rows.append([str(case.workers), f"{case.megabits:.0f}", f"{case.parameters:,}"])
        for model, actual in zip(predicted, measured[case], strict=True):
            rows[-1] += [format_number(1e3 * actual), f"{model / actual - 1:+.0%}"]
    header = ["Workers", "Mbit/s", "Parameters", "Step, ms", "Model", "Pause, ms", "Model"]
    print_table(f"Runs that the model was not fitted to, on {describe_machine()}", header, rows)

    rows = []
    for workers in (8, 64, 256, 1024):
        case = Case(workers, arguments.megabits, arguments.units, 64, is_local=False)
        step = (
            float(case.predict_step_seconds(step_factors))
            + 2e-6 * (workers - 1) * arguments.latency_us
        )
        # A failure costs two rendezvous, one step, and the transfer of the weights and Adam's two
        # moments to the replacement.
        lost_seconds = 2 * float(case.predict_rendezvous_seconds(pause_factors)) + step
        lost_seconds += case.get_transfer_seconds(12 * case.parameters)
        goodput = 1 - lost_seconds * workers / (3600 * arguments.hours_to_failure)
        rows.append(
            [str(workers), format_number(1e3 * step), format_number(lost_seconds), f"{goodput:.3%}"]
        )
    header = ["Workers", "Step, ms", "Lost for a failure, s", "Goodput"]
    print_table(f"A projection, for {case.parameters:,} parameters", header, rows)
