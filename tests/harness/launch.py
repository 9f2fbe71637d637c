"""Builds torchrun command lines, and compiles single-file C++ programs."""

import shutil
import sys
from pathlib import Path

from tests.harness.lockstep_process import LOOPBACK, find_free_port
from tests.harness.processes import Command, UnavailableError, run_command


def make_torchrun_command(worker_count: int, *flags: str) -> Command:
    rendezvous_flags = [f"--master-addr={LOOPBACK}", f"--master-port={find_free_port()}"]
    launcher = [sys.executable, "-m", "torch.distributed.run"]
    return [*launcher, f"--nproc-per-node={worker_count}", *rendezvous_flags, *flags]


def compile_cpp(source: Path, directory: Path, compiler: str, *flags: str) -> Path:
    if not shutil.which(compiler):
        raise UnavailableError(f"{compiler} is not installed")
    program = directory / source.stem
    run_command([compiler, "-std=c++23", "-O2", source, "-o", program, *flags])
    return program
