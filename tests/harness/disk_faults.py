"""Injects SIGKILL or ENOSPC at each write of the database, an upload and a checkpoint.

`lockstep serve` is restarted after each fault. An accepted job must still exist, log each step
once, and produce the model of a fault-free run.
"""

import contextlib
import os
import struct
import subprocess
from collections.abc import Iterable
from pathlib import Path

from tests.harness.chaos import check_each_step_logged_once
from tests.harness.launch import compile_cpp
from tests.harness.lockstep_process import LOCKSTEP_BINARY, LOOPBACK, fetch_text, find_free_port
from tests.harness.output import OutputDirectory
from tests.harness.processes import (
    TIMEOUT_SECONDS,
    HarnessError,
    ProcessTree,
    make_temporary_directory,
    wait_until,
)
from tests.harness.tiny_job import STEPS, make_tiny_job

# An extended glob (FNM_EXTMATCH) of the files whose writes can fail.
PATH_PATTERN = "*/@(jobs.db|drafts|uploads|.staging|checkpoints|?(.)job.json)*"
FAULT_STATE = struct.Struct("qqq")  # The layout of FaultState in native/faulty_disk.cpp.
FAULTS = {"SIGKILL": True, "ENOSPC": False}  # The value is `uses_sigkill`.


class DiskFaultTrial:
    def __init__(
        self, scratch_directory: Path, library: Path, fault_at: int, uses_sigkill: bool
    ) -> None:
        directory = make_temporary_directory(scratch_directory)
        self._state, self._fault_state_file, self._fault_at = (
            directory / "state",
            directory / "fault-state",
            fault_at,
        )
        self._manifest = make_tiny_job(directory).save(directory)
        self._fault_state_file.write_bytes(FAULT_STATE.pack(0, fault_at, uses_sigkill))
        self._url = f"http://{LOOPBACK}:{find_free_port()}"
        self.service = ProcessTree(
            [
                LOCKSTEP_BINARY,
                "serve",
                "--state",
                self._state,
                "--listen",
                self._url.partition("//")[2],
            ],
            directory / "serve.log",
            {
                "LD_PRELOAD": str(library),
                "FAULTY_STATE": str(self._fault_state_file),
                "FAULTY_PATHS": PATH_PATTERN,
                "LOCKSTEP_INHERIT_ENV": "FAULTY_*",
            },
        )

    @property
    def write_count(self) -> int:
        return int(FAULT_STATE.unpack(self._fault_state_file.read_bytes())[0])

    def _has_injected_fault(self) -> bool:
        return 0 < self._fault_at <= self.write_count

    def _is_ready(self) -> bool:
        with contextlib.suppress(OSError):
            return bool(fetch_text(f"{self._url}/readyz"))
        return False

    def _try_command(self, *arguments: str | Path) -> bool:
        token = (self._state / "token").read_text().strip()
        environment = {**os.environ, "LOCKSTEP_URL": self._url, "LOCKSTEP_TOKEN": token}
        completed = subprocess.run(
            [LOCKSTEP_BINARY, *arguments],
            env=environment,
            capture_output=True,
            timeout=TIMEOUT_SECONDS,
            check=False,
        )
        return completed.returncode == 0

    def _find_output_in_phase(self, *phases: str) -> OutputDirectory | None:
        outputs = map(OutputDirectory, self._state.glob("jobs/default/first/*"))
        return next(
            (output for output in outputs if output.read_status().get("phase") in phases), None
        )

    def run(self) -> bytes:
        """Runs the job through the fault and a restart, and returns the bytes of its model."""
        submit = ("submit", self._manifest, "--upload")
        wait_until(lambda: self._is_ready() or self.service.exit_status is not None, "the service")
        was_accepted = self._is_ready() and self._try_command(*submit)
        wait_until(
            lambda: self._has_injected_fault() or self._find_output_in_phase("Succeeded"),
            "the fault",
        )
        with contextlib.suppress(HarnessError):  # Let the service react to the fault.
            wait_until(
                lambda: self._find_output_in_phase("Succeeded", "Failed"),
                "the job to finish",
                timeout=0.2,
            )

        # Records the pods, so that they are killed even once orphaned.
        self.service.get_processes()
        self.service.kill_root()
        with self._fault_state_file.open("r+b") as file:
            file.write(FAULT_STATE.pack(self.write_count, 0, False))
        self.service.launch()
        self.service.wait_for(self._is_ready, "the service to start again")
        if not self._try_command("status", "first") and (
            was_accepted or not self._try_command(*submit)
        ):
            raise self.service.make_error("the job is lost, or cannot be submitted again")
        for attempt in range(2):
            # A spec update restarts a failed job.
            self._try_command("scale", "first", str(1 + attempt))
            with contextlib.suppress(HarnessError):
                wait_until(
                    lambda: self._find_output_in_phase("Succeeded"), "the job to succeed", timeout=2
                )
        output = self.service.wait_for(
            lambda: self._find_output_in_phase("Succeeded"), "the job to succeed"
        )
        check_each_step_logged_once(output, STEPS)
        if any(output.path.glob("checkpoints/*.damaged")):
            raise self.service.make_error("a corrupt checkpoint was published")
        return (output.path / "model.safetensors").read_bytes()


def inject_disk_faults(scratch_directory: Path, every: int) -> Iterable[list[str]]:
    source = Path(__file__).parent / "native" / "faulty_disk.cpp"
    library = compile_cpp(source, scratch_directory, "c++", "-shared", "-fPIC", "-static-libstdc++")
    with (fault_free := DiskFaultTrial(scratch_directory, library, 0, uses_sigkill=False)).service:
        expected = fault_free.run()
    write_indices = range(1, fault_free.write_count + 1, every)
    for fault, uses_sigkill in FAULTS.items():
        for write_index in write_indices:
            trial = DiskFaultTrial(scratch_directory, library, write_index, uses_sigkill)
            with trial.service:
                if trial.run() != expected:
                    raise trial.service.make_error(
                        f"{fault} at write {write_index} has changed the model"
                    )
        yield [fault, str(len(write_indices))]
