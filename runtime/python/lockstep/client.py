"""A client for the REST API of `lockstep serve`."""

import json
import os
import shutil
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote, urlencode

Job = dict[str, Any]

_CHECKPOINT_PATTERN = "checkpoints/step-*-generation-*"


class ServiceError(Exception):
    """The server returned an error response. `status` is the HTTP status code."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status


class Client:
    """`url` and `token` default to the environment variables LOCKSTEP_URL and LOCKSTEP_TOKEN."""

    def __init__(
        self, url: str | None = None, token: str | None = None, namespace: str = "default"
    ) -> None:
        self._url = (url or os.environ.get("LOCKSTEP_URL", "http://127.0.0.1:7470")).rstrip("/")
        self._token = (token or os.environ.get("LOCKSTEP_TOKEN", "")).strip()
        self._namespace = namespace
        # Like the CLI, the client ignores proxy settings, so that no proxy sees the token.
        ssl_context = ssl.create_default_context(cafile=os.environ.get("LOCKSTEP_CA_FILE"))
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=ssl_context)
        )

    def submit(self, manifest: Mapping[str, Any] | Path) -> Job:
        """Creates a job. Paths in `manifest` refer to the server's file system."""
        body = (
            manifest.read_bytes() if isinstance(manifest, Path) else json.dumps(manifest).encode()
        )
        return self._request_json("/v1/jobs", body)

    def get(self, name: str) -> Job:
        return self._request_json(_get_job_route(name))

    def wait(self, name: str, timeout: float | None = None) -> Job:
        """Polls until the job's phase is Succeeded, Failed or Suspended, and returns the job."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while (job := self.get(name)).get("status", {}).get("phase") in (
            None,
            "Pending",
            "Running",
        ):
            if deadline is not None and time.monotonic() > deadline:
                raise TimeoutError(f"job {name} did not finish within timeout={timeout} s")
            time.sleep(0.2)
        return job

    def download(self, name: str, output_directory: Path) -> list[Path]:
        """Downloads all output files except Lockstep's checkpoints, and returns their paths.

        Raises FileExistsError, before it writes anything, if one of the files exists.
        """
        route = f"{_get_job_route(name)}/files"
        names = [item["name"] for item in self._request_json(route)["items"]]
        files = {
            file_name: output_directory / file_name
            for file_name in names
            if not fnmatchcase(file_name, _CHECKPOINT_PATTERN)
        }
        for file in files.values():
            if not file.resolve().is_relative_to(output_directory.resolve()):
                raise ValueError(f"{file} is outside the directory {output_directory}")
            if file.exists():
                raise FileExistsError(file)
        for file_name, file in files.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            temporary_file = file.with_name(f"{file.name}.partial")
            with (
                self._open(f"{route}/{quote(file_name, safe='')}") as source,
                temporary_file.open("wb") as destination,
            ):
                shutil.copyfileobj(source, destination)
            temporary_file.rename(file)
        return list(files.values())

    def _request_json(self, route: str, body: bytes | None = None) -> Job:
        with self._open(route, body) as response:
            return dict(json.load(response))

    def _open(self, route: str, body: bytes | None = None) -> BinaryIO:
        url = f"{self._url}{route}?{urlencode({'namespace': self._namespace})}"
        request = urllib.request.Request(url, body, {"Content-Type": "application/yaml"})
        request.add_unredirected_header("Authorization", f"Bearer {self._token}")
        try:
            response: BinaryIO = self._opener.open(request, timeout=60)
        except urllib.error.HTTPError as error:
            is_problem = error.headers.get_content_type() == "application/problem+json"
            detail = json.load(error)["detail"] if is_problem else error.reason
            raise ServiceError(error.code, detail) from None
        return response


def _get_job_route(name: str) -> str:
    return f"/v1/jobs/{quote(name, safe='')}"
