"""The command line: python -m loadtest COMMAND."""

import argparse
import contextlib
import importlib
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests.harness.lockstep_process import LOCKSTEP_BINARY
from tests.harness.network import network_namespace
from tests.harness.processes import HarnessError, UnavailableError, log_progress

BENCHMARKS = ("suite", "train", "gpu", "allreduce", "pytorch", "quality", "links", "recovery")
LOAD_TESTS = ("control", "scale", "soak", "chaos", "disk")
COMMANDS = {name: importlib.import_module(f"loadtest.{name}") for name in BENCHMARKS + LOAD_TESTS}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m loadtest")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        summary = str(module.__doc__).splitlines()[0].replace("%", "%%")  # argparse expands %.
        module.add_arguments(commands.add_parser(name, help=summary, description=module.__doc__))
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    if not LOCKSTEP_BINARY.exists():
        log_progress(f"{LOCKSTEP_BINARY} is missing: build it, or set LOCKSTEP_BINARY")
        return 2
    # Raise KeyboardInterrupt on SIGTERM, so that the context managers kill their child processes.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    scratch_directory = Path(tempfile.mkdtemp(prefix="lockstep-loadtest-"))
    status = 0
    try:
        with contextlib.ExitStack() as stack:
            # The baselines listen on all interfaces, so run in a loopback-only network namespace
            # if possible.
            with contextlib.suppress(UnavailableError):
                stack.enter_context(network_namespace())
            COMMANDS[arguments.command].run(arguments, scratch_directory)
    except HarnessError as error:
        log_progress(f"{error}\nThe files of this run are kept in {scratch_directory}")
        return 1
    except (UnavailableError, FileNotFoundError) as error:
        log_progress(str(error))
        status = 2
    except KeyboardInterrupt:
        status = 130
    shutil.rmtree(scratch_directory)
    return status


if __name__ == "__main__":
    sys.exit(main())
