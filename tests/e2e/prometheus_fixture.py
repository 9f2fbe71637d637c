"""Runs a real Prometheus server and promtool."""

import contextlib
import json
import shutil
import subprocess
from urllib.parse import urlencode

from tests.harness.lockstep_process import LOOPBACK, fetch_text, find_free_port
from tests.harness.processes import ProcessTree, UnavailableError


def _require_program(program):
    if not shutil.which(program):
        raise UnavailableError(f"{program} is not installed")
    return program


def check_metrics(text):
    command = [_require_program("promtool"), "check", "metrics"]
    completed = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert completed.returncode == 0, completed.stdout + completed.stderr


class Prometheus(ProcessTree):
    def __init__(self, directory, config, program="prometheus"):
        intervals = {"global": {"scrape_interval": "500ms", "evaluation_interval": "1s"}}
        (directory / "prometheus.yaml").write_text(json.dumps({**config, **intervals}))
        self.address = f"{LOOPBACK}:{find_free_port()}"
        command = [
            _require_program(program),
            f"--config.file={directory}/prometheus.yaml",
            f"--storage.tsdb.path={directory}/prometheus",
            f"--web.listen-address={self.address}",
        ]
        super().__init__(command, directory / "prometheus.log")

    def query(self, expression):
        """Returns the result of an instant query, which is empty until Prometheus is ready."""
        with contextlib.suppress(OSError):
            url = f"http://{self.address}/api/v1/query?{urlencode({'query': expression})}"
            return json.loads(fetch_text(url))["data"]["result"]
        return []
