"""Measures the cost of faults and resizes, and the overhead of fault tolerance."""

import argparse
from pathlib import Path

from loadtest.benchmark import describe_machine
from loadtest.recovery import costs, kill_rate, pauses
from tests.harness.processes import UnavailableError

MEASUREMENTS = {
    "kill": pauses.measure_kills,
    "resize": pauses.measure_resizes,
    "freeze": pauses.measure_freezes,
    "cut": pauses.measure_partitions,
    "kill-rate": kill_rate.measure_throughput,
    "balance": costs.measure_balance,
    "reproducible": costs.measure_reproducible,
    "overhead": costs.measure_overhead,
    "busy": costs.measure_busy_machine,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def parse_name(name: str) -> str:
        if name not in MEASUREMENTS:
            raise argparse.ArgumentTypeError(f"got {name!r}; expected one of {list(MEASUREMENTS)}")
        return name

    names = f"any of {', '.join(MEASUREMENTS)}; all by default"
    parser.add_argument("names", nargs="*", type=parse_name, metavar="NAME", help=names)
    parser.add_argument(
        "--trials", type=int, help="faults or rounds, overriding each measurement's default"
    )


def run(arguments: argparse.Namespace, scratch_directory: Path) -> None:
    print(f"On {describe_machine()}")
    trials = [arguments.trials] if arguments.trials else []
    for name in arguments.names or MEASUREMENTS:
        try:
            MEASUREMENTS[name](scratch_directory, *trials)
        except UnavailableError as reason:
            print(f"\n{name} was not measured: {reason}")
