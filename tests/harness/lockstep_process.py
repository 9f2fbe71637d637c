"""Drives `lockstep run` and `lockstep serve` through their public interfaces."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from tests.harness import REPOSITORY
from tests.harness.job import Job, Json
from tests.harness.output import OutputDirectory, StepRecord
from tests.harness.processes import TIMEOUT_SECONDS, Command, ProcessTree, get_children

LOCKSTEP_BINARY = Path(os.environ.get("LOCKSTEP_BINARY", REPOSITORY / "build" / "bin" / "lockstep"))
LOOPBACK = "127.0.0.1"
BACKENDS = ("shm", "gloo")

# All URLs are local to the harness, so proxy environment variables are ignored.
_DIRECT_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch_text(request: str | urllib.request.Request) -> str:
    with _DIRECT_OPENER.open(request, timeout=30) as response:
        return str(response.read().decode())


def find_free_port(address: str = LOOPBACK) -> int:
    """Returns a free port below the ephemeral range, which no outgoing connection can take."""
    first_ephemeral = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    # Each process starts in its own block of ports, so that concurrent test runs do not collide.
    for port in range(first_ephemeral - 1 - os.getpid() % 1024 * 16, 1024, -1):
        with socket.socket() as test_socket, contextlib.suppress(OSError):
            test_socket.bind((address, port))
            return port
    raise OSError(f"no port is free on {address}")


class JobProcessTree(ProcessTree):
    """The processes and the output directory of one job."""

    output: OutputDirectory

    def get_pods(self) -> list[psutil.Process]:
        candidates = []
        for process in self.get_processes():
            with contextlib.suppress(psutil.Error):
                if process.name() == "lockstep-pod":
                    candidates.append(process)
        # Between fork and exec, a worker still has the process name of its pod.
        workers = {worker for pod in candidates for worker in get_children(pod)}
        return [pod for pod in candidates if pod not in workers]

    def get_workers(self) -> list[psutil.Process]:
        """Returns all worker processes, including those that have not joined training yet."""
        return [worker for pod in self.get_pods() for worker in get_children(pod)]

    def get_worker(self, rank: int) -> psutil.Process:
        def find_worker() -> psutil.Process | None:
            pids = [
                w["pid"] for w in self.output.read_status().get("workers", []) if w["rank"] == rank
            ]
            return next((process for process in self.get_processes() if process.pid in pids), None)

        return self.wait_for(find_worker, f"a worker of rank {rank}")

    def get_metrics_urls(self) -> set[str]:
        workers = self.wait_for(
            lambda: self.output.read_status().get("workers"), "a list of workers"
        )
        return {worker["metricsUrl"] for worker in workers}

    def wait_for_record(
        self,
        predicate: Callable[[StepRecord], bool],
        description: str,
        timeout: float = TIMEOUT_SECONDS,
    ) -> StepRecord:
        def probe() -> StepRecord | None:
            record = self.output.read_last_record()
            return record if record and predicate(record) else None

        return self.wait_for(probe, description, timeout, interval=0.05)

    def wait_for_steps(self, workers: int | None = None, after_generation: int = -1) -> StepRecord:
        """Waits for a step that completes after this call, and for status.json to reach it."""
        now = time.time()
        step = self.wait_for_record(
            lambda record: (
                record.time > now
                and record.generation > after_generation
                and workers in (None, record.workers)
            ),
            f"a step of {workers or 'any'} workers after generation {after_generation}",
        )
        self.wait_for(
            lambda: self.output.read_status().get("step", 0) >= step.step,
            "status.json to reach that step",
        )
        return step

    def wait_for_phase(self, phase: str, timeout: float = TIMEOUT_SECONDS) -> Json:
        def probe() -> Json | None:
            status = self.output.read_status()
            return status if status.get("phase") == phase else None

        return self.wait_for(probe, f"the phase {phase}", timeout)


class LockstepRun(JobProcessTree):
    """Runs `lockstep run`, with the manifest, the log and the output under `directory`."""

    def __init__(self, job: Job | Path, directory: Path, *flags: str, prefix: Command = ()) -> None:
        manifest = job.save(directory) if isinstance(job, Job) else job
        self.output = OutputDirectory(directory / "output")
        command = [*prefix, LOCKSTEP_BINARY, "run", manifest, "--output", self.output.path, *flags]
        super().__init__(command, directory / "run.log")


def run_to_completion(
    job: Job | Path, directory: Path, *flags: str, timeout: float = TIMEOUT_SECONDS
) -> OutputDirectory:
    with LockstepRun(job, directory, *flags) as run:
        run.wait_for_success(timeout)
        return run.output


class LockstepService(JobProcessTree):
    """Runs `lockstep serve` and submits `job`. More jobs can be submitted with request()."""

    def __init__(
        self,
        job: Job,
        directory: Path,
        address: str = LOOPBACK,
        pod_wrapper: Path | None = None,
        flags: Command = (),
    ) -> None:
        self._job = job
        self._state = directory / "state"
        listen = f"{address}:{find_free_port(address)}"
        self.url = f"http://{listen}"
        command = [LOCKSTEP_BINARY, "serve", "--listen", listen, "--state", self._state, *flags]
        command += ["--plain-http"] if address != LOOPBACK else []
        command += ["--pod-wrapper", pod_wrapper] if pod_wrapper else []
        super().__init__(command, directory / "serve.log")
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self._wait_until_ready()
            uid = self.request("POST", "/v1/jobs", job.manifest)["metadata"]["uid"]
            on_failure.pop_all()
        self.output = OutputDirectory(self._state / "jobs" / "default" / job.name / uid)

    @property
    def token(self) -> str:
        return (self._state / "token").read_text().strip()

    def get_outputs(self, name: str) -> list[OutputDirectory]:
        return [OutputDirectory(path) for path in (self._state / "jobs/default" / name).iterdir()]

    def request(self, method: str, route: str, body: Json | None = None) -> Json:
        """Sends an authenticated request. Raises urllib's HTTPError for a 4xx or 5xx response."""
        content_type = "merge-patch+json" if method == "PATCH" else "json"
        headers = {
            "Authorization": f"Bearer {self.token}",
            "Content-Type": f"application/{content_type}",
        }
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + route, data, headers, method=method)
        return dict(json.loads(fetch_text(request)))

    def patch(self, **spec: Any) -> Json:
        return self.request("PATCH", f"/v1/jobs/{self._job.name}", {"spec": spec})

    def ensure_running(self) -> None:
        """Restarts `lockstep serve` if it has exited."""
        if self.exit_status is not None:
            self.launch()
            self._wait_until_ready()

    def suspend(self) -> int:
        """Suspends the job, and returns its last completed step."""
        self.patch(suspend=True)
        self.wait_for_phase("Suspended")
        self.wait_for(lambda: not self.get_pods(), "the pods of a suspended job to exit")
        return int(self.output.read_status()["step"])

    def finish_job(self, extra_step_count: int = 100) -> int:
        """Lets the job succeed after `extra_step_count` more steps, and returns its final step."""
        # The job is suspended first, so that it cannot pass the new limit while that is being set.
        final_step = self.suspend() + extra_step_count
        self.patch(suspend=False, training={"steps": final_step})
        self.wait_for_phase("Succeeded")
        return final_step

    def _wait_until_ready(self) -> None:
        def is_ready() -> bool:
            with contextlib.suppress(OSError):
                fetch_text(f"{self.url}/readyz")
                return True
            return False

        self.wait_for(is_ready, "the service to listen")

    def _get_failure_reason(self) -> str | None:
        status = self.output.read_status() if hasattr(self, "output") else {}
        if status.get("phase") == "Failed":
            return f"the job failed with {status.get('conditions')}"
        return super()._get_failure_reason()
