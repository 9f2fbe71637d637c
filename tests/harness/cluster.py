"""Installs and drives the Helm chart on the test cluster. Run it under scripts/with-cluster."""

from __future__ import annotations

import base64
import json
import os
import ssl
import subprocess
import time
import urllib.request
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from tests.harness import REPOSITORY
from tests.harness.job import Job, Json
from tests.harness.lockstep_process import LOCKSTEP_BINARY
from tests.harness.output import OutputDirectory
from tests.harness.processes import HarnessError, run_command, wait_until

CHART = REPOSITORY / "helm" / "lockstep"
OPERATOR_NAMESPACE = "lockstep"
URL = f"https://lockstep.{OPERATOR_NAMESPACE}.svc:7470"
IMAGE = "localhost/lockstep:test"
TIMEOUT_SECONDS = 180.0


def kubectl(*arguments: str, manifest: Json | None = None) -> str:
    text = json.dumps(manifest) if manifest else ""
    command = ["kubectl", *arguments, *(["--filename=-"] if manifest else [])]
    completed = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    if completed.returncode != 0:
        raise HarnessError(f"{' '.join(command)}: {completed.stderr}")
    return completed.stdout


def kubectl_get(*arguments: str) -> Json:
    return dict(json.loads(kubectl("get", *arguments, "--output=json")))


def install_chart(*flags: str | Path) -> None:
    repository, tag = IMAGE.split(":")
    image = f"--set=image.repository={repository},image.tag={tag}"
    run_command(
        ["helm", "upgrade", "--install", "lockstep", CHART, "-n", OPERATOR_NAMESPACE, image, *flags]
    )


def make_persistent_volume(name: str, access_modes: list[str], claim_ref: Json) -> Path:
    """Creates a hostPath volume that both nodes share, and returns its directory.

    The test cluster has no StorageClass.
    """
    directory = Path(os.environ["CLUSTER_VOLUMES"]) / f"{claim_ref['namespace']}-{name}"
    directory.mkdir(parents=True)
    directory.chmod(0o777)
    spec = {
        "capacity": {"storage": "10Gi"},
        "accessModes": access_modes,
        "hostPath": {"path": str(directory)},
        "claimRef": claim_ref,
    }
    header = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": directory.name}}
    kubectl("create", manifest={**header, "spec": spec})
    return directory


def wait_for_operator_pod() -> Json:
    """Waits for an operator pod that is ready and not terminating, and returns it."""

    def find_ready_pod() -> Json | None:
        for pod in kubectl_get(
            "pods", "-n", OPERATOR_NAMESPACE, "-l", "app.kubernetes.io/name=lockstep"
        )["items"]:
            containers = pod["status"].get("containerStatuses", [{}])
            if containers[0].get("ready") and "deletionTimestamp" not in pod["metadata"]:
                return dict(pod)
        return None

    return wait_until(find_ready_pod, "the operator", TIMEOUT_SECONDS, interval=0.3)


def restart_operator() -> None:
    """Deletes the operator's pod, and waits until its replacement is ready."""
    kubectl("delete", "pod", "-n", OPERATOR_NAMESPACE, wait_for_operator_pod()["metadata"]["name"])
    wait_for_operator_pod()


def install_operator(scratch_directory: Path) -> Namespace:
    """Installs the chart with only the image set, and returns its namespace."""
    namespace = Namespace(OPERATOR_NAMESPACE, scratch_directory)
    make_persistent_volume(
        "state", ["ReadWriteOnce"], {"namespace": OPERATOR_NAMESPACE, "name": "lockstep"}
    )
    install_chart()
    namespace.wait_for_service()
    return namespace


class Namespace:
    """A namespace that enforces the `restricted` Pod Security profile.

    Its service account `user` has the `edit` role.
    """

    def __init__(self, name: str, scratch_directory: Path) -> None:
        self.name, self.scratch_directory = name, scratch_directory
        kubectl("create", "namespace", name)
        kubectl("label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
        self.kubectl("create", "serviceaccount", "user")
        account = f"--serviceaccount={name}:user"
        self.kubectl("create", "rolebinding", "user", "--clusterrole=edit", account)
        self.token = self.kubectl("create", "token", "user", "--duration=3h").strip()
        # The API server rejects pods until a controller creates the `default` service account.
        wait_until(lambda: "default" in self.kubectl("get", "serviceaccounts"), "an account")

    def kubectl(self, *arguments: str, manifest: Json | None = None) -> str:
        return kubectl("--namespace", self.name, *arguments, manifest=manifest)

    def apply(self, job: Job) -> None:
        self.kubectl("apply", manifest=job.manifest)

    def patch(self, name: str, **spec: Any) -> None:
        self.kubectl("patch", "tj", name, "--type=merge", "--patch", json.dumps({"spec": spec}))

    def make_pvc(self, name: str, mode: str) -> Path:
        directory = make_persistent_volume(name, [mode], {"namespace": self.name, "name": name})
        spec = {"accessModes": [mode], "resources": {"requests": {"storage": "1Gi"}}}
        header = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}}
        self.kubectl("create", manifest={**header, "spec": spec})
        return directory

    def get_resource(self, name: str) -> Json:
        return kubectl_get("tj", name, "-n", self.name)

    def get_pods(self, name: str) -> list[Json]:
        """Returns the pods of the job `name`, except for terminating ones."""
        selector = self.get_resource(name).get("status", {}).get("selector", "none")
        pods = kubectl_get("pods", "-n", self.name, "-l", selector)["items"]
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]

    def wait_for(self, name: str, predicate: Callable[[Json], object]) -> Json:
        """Waits for a status that satisfies `predicate` and reflects the latest spec."""
        last_status: Json = {}

        def probe() -> Json | None:
            nonlocal last_status
            resource = self.get_resource(name)
            last_status = resource.get("status", {})
            is_current = last_status.get("observedGeneration") == resource["metadata"]["generation"]
            return last_status if is_current and predicate(last_status) else None

        try:
            return wait_until(probe, f"a status of {name}", TIMEOUT_SECONDS, interval=0.3)
        except HarnessError as error:
            raise HarnessError(f"{error}; the last status was {last_status}") from None

    def wait_until_finished(self, name: str) -> Json:
        return self.wait_for(name, lambda status: status["phase"] in ("Succeeded", "Failed"))

    def wait_for_steps(self, name: str, workers: int) -> Json:
        """Waits until `workers` workers complete a step with no membership change meanwhile."""

        def get_status() -> Json:
            return dict(json.loads(self.request("GET", f"/v1/jobs/{name}"))["status"])

        def is_training(last_status: Json) -> bool:
            reasons = [condition["reason"] for condition in last_status["conditions"]]
            return len(last_status["workers"]) == workers and "Training" in reasons

        def probe_progress() -> Json | None:
            try:
                before = get_status()
                time.sleep(0.5)
                after = get_status()
            except OSError:  # The Service can still route to an operator pod that has just exited.
                return None
            # A restarted operator lists each worker only after its first heartbeat.
            if not (is_training(before) and is_training(after)):
                return None
            is_same_generation = after["generation"] == before["generation"]
            return after if is_same_generation and after["step"] > before["step"] else None

        self.wait_for_service()
        return wait_until(probe_progress, f"a step of {workers} workers of {name}", TIMEOUT_SECONDS)

    @cached_property
    def ca_file(self) -> Path:
        file = self.scratch_directory / "ca.crt"
        file.write_bytes(
            base64.b64decode(
                kubectl_get("secret", "lockstep-tls", "-n", OPERATOR_NAMESPACE)["data"]["ca.crt"]
            )
        )
        return file

    def request(
        self, method: str, route: str, body: bytes | None = None, token: str = "", timeout: int = 60
    ) -> bytes:
        """Sends a request to the REST API. Raises urllib's HTTPError for a 4xx or 5xx response."""
        url = f"{URL}{route}{'&' if '?' in route else '?'}namespace={self.name}"
        headers = {"Authorization": f"Bearer {token or self.token}"}
        ssl_context = ssl.create_default_context(cafile=self.ca_file)
        request = urllib.request.Request(url, body, headers, method=method)
        with urllib.request.urlopen(request, timeout=timeout, context=ssl_context) as response:
            return bytes(response.read())

    def wait_for_service(self) -> None:
        def probe_service() -> bytes | None:
            try:
                return self.request("GET", "/v1/jobs?limit=1", timeout=2)
            except OSError:
                return None

        wait_until(probe_service, "the service", TIMEOUT_SECONDS, interval=0.3)

    def run_cli(self, *arguments: str | Path) -> str:
        environment = [f"LOCKSTEP_URL={URL}", f"LOCKSTEP_CA_FILE={self.ca_file}"]
        command = ["env", *environment, f"LOCKSTEP_TOKEN={self.token}", str(LOCKSTEP_BINARY)]
        return run_command([*command, *arguments, "--namespace", self.name], TIMEOUT_SECONDS)

    def download(self, name: str) -> OutputDirectory:
        directory = self.scratch_directory / "downloads" / self.name / name
        self.run_cli("download", name, "--output", directory, "--force")
        return OutputDirectory(directory)
