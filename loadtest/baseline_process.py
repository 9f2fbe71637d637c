"""Starts a module of loadtest.baselines in a subprocess."""

import dataclasses
import functools
import importlib.metadata
import json
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.harness import REPOSITORY
from tests.harness.job import Json
from tests.harness.processes import Command, ProcessTree, UnavailableError

# Gives a baseline transparent huge pages, as Lockstep has, and stops glibc from returning large
# buffers to the kernel only to page-fault them in again.
FAST_MALLOC = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"
    f":glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 32}"
}


@dataclass(frozen=True)
class BaselineConfig:
    compiled: bool = False
    batch_scheduling: bool = False  # Selects Linux's SCHED_BATCH policy.

    def __str__(self) -> str:
        mode = "torch.compile" if self.compiled else "eager"
        return mode + (", chrt -b 0" if self.batch_scheduling else "")


@functools.cache
def require_recent_pytorch() -> None:
    version = importlib.metadata.version("torch")
    if tuple(map(int, version.split(".")[:2])) < (2, 4):
        raise UnavailableError(
            f"PyTorch {version} has no fused optimizers for the CPU, so it is not a fair baseline; "
            "set LOCKSTEP_PYTHON to a Python with 2.4 or later"
        )


class BaselineProcess(ProcessTree):
    """Runs a module of loadtest.baselines, which reads request.json and writes response.json."""

    def __init__(
        self,
        module: str,
        directory: Path,
        request: Json,
        *,
        launcher: Command = (sys.executable,),
        threads: int = 1,
        default_malloc: bool = False,
        extra_environment: Mapping[str, str] | None = None,
    ) -> None:
        require_recent_pytorch()
        self._directory = directory
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "request.json").write_text(json.dumps(request, default=dataclasses.asdict))
        environment = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(REPOSITORY), os.getenv("PYTHONPATH")])),
            "OMP_NUM_THREADS": str(threads),
            "GLOO_SOCKET_IFNAME": "lo",
            # A pool of compile workers would compete with the processes being timed.
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            **({} if default_malloc else FAST_MALLOC),
            **(extra_environment or {}),
        }
        command = [*launcher, "-m", f"loadtest.baselines.{module}", directory]
        super().__init__(command, directory / "baseline.log", environment)

    def wait_for_response(self, timeout: float = 900, interval: float = 0.25) -> Any:
        file = self._directory / "response.json"
        self.wait_for(file.exists, "the baseline's response", timeout, interval)
        return json.loads(file.read_text())
