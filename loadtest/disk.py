"""Injects SIGKILL or ENOSPC at each write to the database, to an upload or to a checkpoint.

`lockstep serve` restarts after each fault. An accepted job must still exist, log each step once,
and produce the same model as a fault-free run.
"""

import argparse
from pathlib import Path

from loadtest.benchmark import print_table
from tests.harness.disk_faults import inject_disk_faults


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--every", type=int, default=1, help="inject a fault only at every Nth write"
    )


def run(arguments: argparse.Namespace, scratch_directory: Path) -> None:
    print_table(
        "No data was lost",
        ["Fault", "Writes tested"],
        list(inject_disk_faults(scratch_directory, arguments.every)),
    )
