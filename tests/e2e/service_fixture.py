"""Runs `lockstep serve`, and drives its jobs through the CLI or the REST API."""

import contextlib
import json
import os
import subprocess
import urllib.request
from urllib.error import HTTPError

import pytest

from tests.harness.lockstep_process import (
    LOCKSTEP_BINARY,
    LOOPBACK,
    JobProcessTree,
    fetch_text,
    find_free_port,
)
from tests.harness.processes import TIMEOUT_SECONDS


def get_http_error(request, *arguments, **keywords):
    """Calls `request`, which must fail, and returns the HTTP status and the problem's detail."""
    with pytest.raises(HTTPError) as caught:
        request(*arguments, **keywords)
    with caught.value as response:
        assert response.headers["Content-Type"] == "application/problem+json"
        return response.code, json.load(response)["detail"]


class ServiceFixture(JobProcessTree):
    def __init__(self, directory, *flags, state=None):
        self.directory, self.state = directory, state or directory / "state"
        listen = f"{LOOPBACK}:{find_free_port()}"
        self.url = f"http://{listen}"
        command = [LOCKSTEP_BINARY, "serve", "--listen", listen, "--state", self.state, *flags]
        super().__init__(command, directory / "serve.log")
        self._wait_until_ready()

    def restart(self):
        self.kill_root()
        self.launch()
        self._wait_until_ready()

    def _wait_until_ready(self):
        def probe_readiness():
            with contextlib.suppress(OSError):
                return fetch_text(f"{self.url}/readyz")

        self.wait_for(probe_readiness, "the service to listen")
        self.token = (self.state / "token").read_text().strip()

    def run_cli(self, *arguments, status=0, token=None):
        result = subprocess.run(
            [LOCKSTEP_BINARY, *map(str, arguments)],
            env={**os.environ, "LOCKSTEP_URL": self.url, "LOCKSTEP_TOKEN": token or self.token},
            cwd=self.directory,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
            check=False,
        )
        assert result.returncode == status, result.stderr
        return result

    def submit(self, job, *flags, status=0):
        return self.run_cli("submit", job.save(self.directory), *flags, status=status)

    def request_text(self, method, route, data=None):
        headers = {"Authorization": f"Bearer {self.token}"}
        return fetch_text(urllib.request.Request(self.url + route, data, headers, method=method))

    def request_json(self, method, route, body=None):
        return json.loads(self.request_text(method, route, body and json.dumps(body).encode()))

    def get_status(self, name="small"):
        return self.request_json("GET", f"/v1/jobs/{name}")["status"]

    def wait_for_status(self, predicate, name="small"):
        def probe():
            status = self.get_status(name)
            return status if predicate(status) else None

        return self.wait_for(probe, f"a status of {name}", interval=0.05)

    def wait_until_phase(self, phase, name="small"):
        return self.wait_for_status(lambda status: status["phase"] == phase, name)

    def wait_until_training(self, workers, name="small"):
        step = self.wait_for_status(lambda s: len(s["workers"]) == workers, name)["step"]
        return self.wait_for_status(lambda status: status["step"] > step, name)
