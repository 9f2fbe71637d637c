"""Reads the GPU's name and used memory from NVML, through nvidia-smi."""

import subprocess
import time

from tests.harness.processes import HarnessError, run_command

_RELEASE_TIMEOUT_SECONDS = 5


def _query_gpus(field: str) -> list[str]:
    """Returns `field` for each GPU, or an empty list if nvidia-smi is missing or fails."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    try:
        return [line.strip() for line in run_command(command, timeout=10).splitlines()]
    except (OSError, HarnessError, subprocess.TimeoutExpired):
        return []


def get_gpu_name() -> str:
    return next(iter(_query_gpus("name")), "unknown GPU")


def get_used_bytes() -> int | None:
    """Returns the used memory of all GPUs. A container often cannot see per-process figures."""
    mebibytes = [int(value) for value in _query_gpus("memory.used") if value.isdigit()]
    return sum(mebibytes) << 20 if mebibytes else None


def measure_released_bytes(used_before_exit: int | None) -> int | None:
    """Returns the GPU memory, including the CUDA context, that killing a process has freed.

    `used_before_exit` is the result of get_used_bytes() before the kill. The driver frees memory
    asynchronously, so this waits until the usage has fallen and is stable. Returns None on timeout
    or if the usage is unknown.
    """
    if used_before_exit is None:
        return None
    deadline = time.monotonic() + _RELEASE_TIMEOUT_SECONDS
    previous = None
    while time.monotonic() < deadline and (used := get_used_bytes()) is not None:
        if used == previous and used < used_before_exit:
            return used_before_exit - used
        previous = used
        time.sleep(0.3)
    return None
