"""Limits one process to a fraction of a core with a cgroup, like a container's CPU limit."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from tests.harness.processes import UnavailableError

_ROOT = Path("/sys/fs/cgroup")


@contextlib.contextmanager
def cpu_quota(
    process: psutil.Process, core_fraction: float, period_ms: float = 100
) -> Iterator[None]:
    period_us = round(period_ms * 1000)
    quota_us = round(core_fraction * period_us)
    if (_ROOT / "cpu" / "cpu.cfs_quota_us").exists():
        hierarchy, controller = _ROOT / "cpu", "cpu"
        limits = {"cpu.cfs_period_us": f"{period_us}", "cpu.cfs_quota_us": f"{quota_us}"}
    else:
        hierarchy, controller = _ROOT, ""
        limits = {"cpu.max": f"{quota_us} {period_us}"}
    original_group = hierarchy / _get_cgroup(process, controller)
    # In cgroup v2, a cgroup that contains processes cannot enable controllers for its children.
    group = (original_group if controller else hierarchy) / f"lockstep-loadtest-{os.getpid()}"
    with contextlib.ExitStack() as cleanup:
        try:
            group.mkdir()
            cleanup.callback(group.rmdir)
            for name, value in limits.items():
                (group / name).write_text(value)
            _move_to_cgroup(process, group)
        except OSError as error:
            raise UnavailableError(f"cannot create a cgroup with a CPU quota: {error}") from None
        cleanup.callback(_move_to_cgroup, process, original_group)
        yield


def _get_cgroup(process: psutil.Process, controller: str) -> str:
    for line in Path(f"/proc/{process.pid}/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            return group.lstrip("/")
    raise UnavailableError(f"/proc/{process.pid}/cgroup lists no CPU controller")


def _move_to_cgroup(process: psutil.Process, group: Path) -> None:
    with contextlib.suppress(ProcessLookupError):
        (group / "cgroup.procs").write_text(str(process.pid))
