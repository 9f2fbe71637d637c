"""Injects random faults into one job, and checks that the trained model is unchanged.

The seed determines the faults, their order and their durations. Their targets also depend on
timing.
"""

import argparse
import random
from collections import Counter
from pathlib import Path

from loadtest.benchmark import print_table
from tests.harness.chaos import ChaosTest, make_reproducible_mlp, make_tanh_mlp
from tests.harness.export_chaos import run_export_chaos
from tests.harness.lockstep_process import BACKENDS
from tests.harness.processes import log_progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument(
        "--backend", choices=BACKENDS, help="default: shm, or gloo with --namespaces"
    )
    parser.add_argument(
        "--namespaces",
        action="store_true",
        help="run each pod in its own network namespace, and inject partitions; requires root",
    )
    parser.add_argument(
        "--tanh",
        action="store_true",
        help="a tanh MLP without `reproducible`, checked by relative error",
    )
    parser.add_argument(
        "--after-training",
        action="store_true",
        help="a PyTorch script, with faults between lockstep.torch.train and its export of a file",
    )


def print_counts(title: str, counts: Counter[str]) -> None:
    rows = [[name, str(count)] for name, count in counts.most_common()]
    print_table(title, ["Fault", "Count"], rows)


def run(arguments: argparse.Namespace, scratch_directory: Path) -> None:
    log_progress(f"seed {arguments.seed}")
    title = f"Seed {arguments.seed}, {arguments.faults} faults"
    if arguments.after_training:
        counts = run_export_chaos(scratch_directory, arguments.seed, arguments.faults)
        print_counts(f"{title} after training: the export equals the trained model", counts)
        return
    if arguments.namespaces and arguments.backend == "shm":
        raise SystemExit("--backend shm cannot be combined with --namespaces; use --backend gloo")
    backend = arguments.backend or ("gloo" if arguments.namespaces else "shm")
    job = make_tanh_mlp() if arguments.tanh else make_reproducible_mlp()
    job = job.with_settings({"sync.backend": backend})
    chaos = ChaosTest(job, arguments.seed, arguments.faults, arguments.namespaces)
    summary = chaos.run(scratch_directory)
    counts = Counter(fault.name for burst in chaos.generate_bursts() for fault, _ in burst)
    print_counts(f"{title} on {backend}: {summary}", counts)
