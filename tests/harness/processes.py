"""Starts, monitors and kills process trees. It signals only processes that it has started."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self, TypeVar

import psutil

T = TypeVar("T")
Command = Sequence[str | Path]

TIMEOUT_SECONDS = 90.0

# If the harness is killed, PDEATHSIG kills its children, and RLIMIT_CPU bounds any descendant that
# survives.
_RESOURCE_LIMIT_PREFIX = ("setpriv", "--pdeathsig", "KILL", "prlimit", "--cpu=7200")


class HarnessError(Exception):
    """A process failed, timed out or produced an unexpected result."""


class UnavailableError(Exception):
    """A required program or privilege is missing. pytest reports the test as skipped."""


def get_core_count() -> int:
    return len(os.sched_getaffinity(0))


def wait_until(
    probe: Callable[[], T | None],
    description: str,
    timeout: float = TIMEOUT_SECONDS,
    interval: float = 0.02,
) -> T:
    """Calls `probe` every `interval` seconds, and returns its first truthy result."""
    deadline = time.monotonic() + timeout
    while not (value := probe()):
        if time.monotonic() > deadline:
            raise HarnessError(f"timed out after {timeout:.0f} s waiting for {description}")
        time.sleep(interval)
    return value


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def send_signal(process: psutil.Process, signal_number: signal.Signals) -> None:
    """Sends a signal, and ignores a process that has already exited."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process.send_signal(signal_number)


def get_children(process: psutil.Process, recursive: bool = False) -> list[psutil.Process]:
    try:
        return [child for child in process.children(recursive) if is_alive(child)]
    except psutil.NoSuchProcess:
        return []


def run_command(command: Command, timeout: float = 600) -> str:
    """Runs `command` and returns its stdout. Raises HarnessError if its exit status is not 0."""
    completed = subprocess.run(
        command, capture_output=True, text=True, timeout=timeout, check=False
    )
    if completed.returncode != 0:
        command_line = " ".join(map(str, command))
        raise HarnessError(
            f"{command_line} exited with status {completed.returncode}:\n{completed.stderr}"
        )
    return completed.stdout


class ProcessTree:
    """A command and its descendants, all of which are killed when the context exits."""

    def __init__(
        self, command: Command, log_file: Path, environment: Mapping[str, str] | None = None
    ) -> None:
        self._command = command
        self._log_file = log_file
        self._environment = {**os.environ, **(environment or {})}
        self._known_processes: set[psutil.Process] = set()
        log_file.parent.mkdir(parents=True, exist_ok=True)
        log_file.write_text("")
        self.launch()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill_all()

    def launch(self) -> None:
        self.started_at = time.time()
        with self._log_file.open("a") as log:
            self._child = subprocess.Popen(
                [*_RESOURCE_LIMIT_PREFIX, *self._command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._environment,
                start_new_session=True,
            )
        self.root = psutil.Process(self._child.pid)
        self._known_processes.add(self.root)

    @property
    def log(self) -> str:
        return self._log_file.read_text(errors="replace")

    @property
    def exit_status(self) -> int | None:
        return self._child.poll()

    def get_processes(self) -> list[psutil.Process]:
        """Returns the live processes, oldest first, including orphans seen by an earlier call."""
        self._known_processes = set(filter(is_alive, self._known_processes))
        found: set[psutil.Process] = set()
        for process in sorted(self._known_processes, key=psutil.Process.create_time):
            if process not in found:
                found.update([process], get_children(process, recursive=True))
        self._known_processes = found
        return sorted(found, key=lambda process: (process.create_time(), process.pid))

    def get_pss_bytes(self) -> int:
        total = 0
        for process in self.get_processes():
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
        return total

    def make_error(self, description: str) -> HarnessError:
        tail = "\n".join(self.log.splitlines()[-30:])
        return HarnessError(f"{description}; {self._log_file} ends with:\n{tail}")

    def wait_for(
        self,
        probe: Callable[[], T | None],
        description: str,
        timeout: float = TIMEOUT_SECONDS,
        interval: float = 0.02,
    ) -> T:
        """Like wait_until, but fails early once _get_failure_reason returns a reason."""

        def probe_unless_exited() -> T | None:
            failure_reason = self._get_failure_reason()
            if not (value := probe()) and failure_reason:
                raise HarnessError(f"{failure_reason} while waiting for {description}")
            return value

        try:
            return wait_until(probe_unless_exited, description, timeout, interval)
        except HarnessError as error:
            raise self.make_error(str(error)) from None

    def wait(self, timeout: float = TIMEOUT_SECONDS) -> int:
        self.wait_for(lambda: self.exit_status is not None, "the command to exit", timeout)
        return self._child.returncode

    def wait_for_success(self, timeout: float = TIMEOUT_SECONDS) -> None:
        if (status := self.wait(timeout)) != 0:
            raise self.make_error(f"the command exited with status {status}")

    def interrupt(self) -> None:
        """Sends SIGINT to the process group, as a terminal does on Ctrl-C."""
        os.killpg(self._child.pid, signal.SIGINT)

    def kill_root(self) -> None:
        _freeze([self.root])
        self.get_processes()  # Records the descendants before they become orphans.
        self._child.kill()
        self._child.wait()

    def kill_all(self) -> None:
        frozen: list[psutil.Process] = []
        while new_processes := [
            process for process in self.get_processes() if process not in frozen
        ]:
            _freeze(new_processes)
            frozen += new_processes
        for process in frozen:
            send_signal(process, signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, frozen)), "killed processes to exit")
        self._child.wait()

    def _get_failure_reason(self) -> str | None:
        """Returns why an awaited condition can no longer occur, or None."""
        return (
            None
            if self.exit_status is None
            else f"the command exited with status {self.exit_status}"
        )


def _freeze(processes: list[psutil.Process]) -> None:
    """Stops the processes, so that none can fork between being listed and being killed."""
    for process in processes:
        send_signal(process, signal.SIGSTOP)
    wait_until(
        lambda: not any(map(_has_running_thread, processes)),
        "SIGSTOP to take effect",
        interval=0.001,
    )


def _has_running_thread(process: psutil.Process) -> bool:
    try:
        threads = list(Path(f"/proc/{process.pid}/task").iterdir())
    except (FileNotFoundError, ProcessLookupError):
        return False
    for thread in threads:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if (thread / "stat").read_text().rpartition(") ")[2].startswith(("R", "S")):
                return process.is_running()
    return False


def make_temporary_directory(scratch_directory: Path) -> Path:
    return Path(tempfile.mkdtemp(dir=scratch_directory))


def log_progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
