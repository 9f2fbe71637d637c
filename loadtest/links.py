"""Compares Lockstep and PyTorch on the time to 87% accuracy on fashion-mlp over slow links.

Accuracy does not depend on the link. Each variant therefore first finds, on an unlimited link, the
shortest cosine learning-rate schedule that reaches the target accuracy. Its step time is then
measured on each rate-limited link.
"""

import argparse
import math
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from loadtest.baseline_process import BaselineProcess
from loadtest.benchmark import describe_machine, format_number, print_table
from loadtest.quality import VARIANTS, train_and_get_status
from tests.harness.job import Job, Json
from tests.harness.lockstep_process import LockstepService
from tests.harness.network import SERVICE_ADDRESS, PodNetwork, pod_network
from tests.harness.processes import log_progress, make_temporary_directory
from tests.harness.timing import measure_running_job

TARGET_ACCURACY = 0.87
STEPS_PER_EPOCH = 938
EPOCHS = (1.5, 2, 2.5, 3, 4, 6, 8, 12)
LINKS = {"100 Mbit/s": "100mbit", "1 Gbit/s": "1gbit"}
LOCKSTEP_VARIANTS = {
    **VARIANTS,
    "localSgd, int8": VARIANTS["localSgd"] | VARIANTS["int8"],
    "localSgd every 32, int8": VARIANTS["localSgd"] | VARIANTS["int8"] | {"sync.every": 32},
}
PYTORCH_VARIANTS: dict[str, Json] = {
    "DDP": {},
    "DDP, fp16 hook": {"hook": "fp16"},
    "DDP, PowerSGD hook": {"hook": "powerSgd"},
    "post-local SGD every 8": {"every": 8},
    "post-local SGD every 32": {"every": 32},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=1.5, help="measurement time on each link")


def find_steps_to_target(train_and_validate: Callable[[int], float]) -> float:
    step_counts = (round(epochs * STEPS_PER_EPOCH) for epochs in EPOCHS)
    return next(
        (steps for steps in step_counts if train_and_validate(steps) >= TARGET_ACCURACY), math.inf
    )


def measure_lockstep_accuracy(job: Job, scratch_directory: Path, steps: int) -> float:
    status = train_and_get_status(job.with_settings({"training.steps": steps}), scratch_directory)
    return float(status["validation"]["accuracy"])


def measure_lockstep_step_seconds(
    job: Job, scratch_directory: Path, wrapper: Path, seconds: float
) -> float:
    with LockstepService(
        job.with_unlimited_steps(),
        make_temporary_directory(scratch_directory),
        SERVICE_ADDRESS,
        wrapper,
    ) as service:
        return measure_running_job(service, seconds)


def run_pytorch(job: Job, scratch_directory: Path, wrapper: Path, request: Json) -> Json:
    # `wrapper` runs a rank in a network namespace whose IP address it derives from LOCKSTEP_POD.
    # The shell's PID ($$) makes that value differ between launches.
    rank_command = f'LOCKSTEP_POD=$((100 + $r + 2 * ($$ % 10000))) RANK=$r "{wrapper}" "$0" "$@"'
    script = (
        "export WORLD_SIZE=2 TORCHELASTIC_RESTART_COUNT=0 GLOO_SOCKET_IFNAME=eth0; "
        f"for r in 0 1; do {rank_command} & done; wait"
    )
    launcher = ["sh", "-c", script, sys.executable]
    request = {"manifest": job.manifest, **request}
    with BaselineProcess(
        "compressed_ddp", make_temporary_directory(scratch_directory), request, launcher=launcher
    ) as baseline:
        return dict(baseline.wait_for_response())


def compare_codecs(network: PodNetwork, scratch_directory: Path, seconds: float) -> None:
    job = Job.load_example("fashion-mlp")
    wrappers = [network.make_rate_limited_wrapper(rate) for rate in LINKS.values()]
    rows = []

    def add_row(name: str, steps: float, step_seconds: list[float]) -> None:
        rows.append(
            [
                name,
                str(steps),
                *(format_number(steps * seconds_per_step) for seconds_per_step in step_seconds),
            ]
        )
        log_progress(" | ".join(rows[-1]))

    for name, settings in LOCKSTEP_VARIANTS.items():
        variant_job = job.with_settings(settings)
        steps = find_steps_to_target(
            partial(measure_lockstep_accuracy, variant_job, scratch_directory)
        )
        add_row(
            name,
            steps,
            [
                measure_lockstep_step_seconds(variant_job, scratch_directory, wrapper, seconds)
                for wrapper in wrappers
            ],
        )
    for name, variant in PYTORCH_VARIANTS.items():
        steps = run_pytorch(job, scratch_directory, network.pod_wrapper, variant)["steps"]
        timings = [
            run_pytorch(job, scratch_directory, wrapper, {**variant, "seconds": seconds})
            for wrapper in wrappers
        ]
        add_row(f"PyTorch {name}", steps, [timing["seconds"] for timing in timings])
    print_table(
        f"Seconds to {TARGET_ACCURACY:.0%}, on {describe_machine()}", ["", "Steps", *LINKS], rows
    )


def compare_hierarchical(network: PodNetwork, scratch_directory: Path, seconds: float) -> None:
    job = Job.load_example("fashion-mlp").with_settings({"workersPerPod": 2})
    rows = []
    for strategy in ("allReduce", "hierarchical"):
        variant_job = job.with_settings({"sync.strategy": strategy})
        wrappers = map(network.make_rate_limited_wrapper, LINKS.values())
        times = (
            measure_lockstep_step_seconds(variant_job, scratch_directory, wrapper, seconds)
            for wrapper in wrappers
        )
        rows.append([strategy, *(format_number(1e3 * time) for time in times)])
    print_table("Two hosts of two workers, ms per step", ["", *LINKS], rows)


def run(arguments: argparse.Namespace, scratch_directory: Path) -> None:
    with pod_network(scratch_directory) as network:
        compare_hierarchical(network, scratch_directory, arguments.seconds)
        compare_codecs(network, scratch_directory, arguments.seconds)
