"""The HTTP layer of `lockstep serve`: TLS, rate limits, quotas, metrics and OpenAPI."""

import contextlib
import http.client
import random
import shutil
import ssl
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jobs import make_small_job
from prometheus_fixture import check_metrics
from service_fixture import ServiceFixture, get_http_error
from tests.harness.lockstep_process import LOCKSTEP_BINARY, LOOPBACK, fetch_text, find_free_port
from tests.harness.processes import ProcessTree, UnavailableError, run_command


def make_certificate(directory, name):
    certificate, key = directory / f"{name}.crt", directory / f"{name}.key"
    subject = ["-subj", f"/CN={name}", "-addext", "subjectAltName=DNS:localhost"]
    files = ["-out", certificate, "-keyout", key]
    run_command(["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files])
    return certificate, key


def test_tls_serves_a_job_and_reloads_a_renewed_certificate(tmp_path):
    first, second = make_certificate(tmp_path, "first"), make_certificate(tmp_path, "second")
    served = [shutil.copy(file, tmp_path / f"served{file.suffix}") for file in first]
    port, state = find_free_port(), tmp_path / "state"
    command = [LOCKSTEP_BINARY, "serve", f"--listen={LOOPBACK}:{port}", f"--state={state}"]
    command += [f"--tls-cert={served[0]}", f"--tls-key={served[1]}"]

    def run_client(ca_file, *arguments, url=f"https://localhost:{port}"):
        token = (state / "token").read_text()
        environment = [
            f"LOCKSTEP_URL={url}",
            f"LOCKSTEP_TOKEN={token}",
            f"LOCKSTEP_CA_FILE={ca_file}",
        ]
        return run_command(["env", *environment, LOCKSTEP_BINARY, *arguments])

    with ProcessTree(command, tmp_path / "serve.log") as service:
        service.wait_for(lambda: "Serving" in service.log, "the service")
        run_client(
            first[0], "submit", make_small_job(tmp_path).save(tmp_path), "--upload", "--wait"
        )
        run_client(first[0], "download", "small", "--output", tmp_path / "download")
        assert (tmp_path / "download" / "model.safetensors").exists()

        # The file is larger than the socket buffers, and the reader waits until they are full.
        (model,) = state.glob("jobs/*/*/*/model.safetensors")
        model.write_bytes(random.Random(0).randbytes(20_000_000))
        headers = {"Authorization": f"Bearer {(state / 'token').read_text().strip()}"}
        ssl_context = ssl.create_default_context(cafile=first[0])
        with contextlib.closing(
            http.client.HTTPSConnection("localhost", port, context=ssl_context)
        ) as connection:
            connection.request("GET", "/v1/jobs/small/files/model.safetensors", headers=headers)
            time.sleep(0.3)
            is_complete = connection.getresponse().read() == model.read_bytes()
        assert is_complete
        for ca_file, url in [(second[0], "localhost"), (first[0], LOOPBACK)]:
            with pytest.raises(Exception, match="not trusted, or does not match the host name"):
                run_client(ca_file, "list", url=f"https://{url}:{port}")
        with pytest.raises(Exception, match="is unavailable"):
            run_client(first[0], "list", url=f"http://localhost:{port}")
        for new, old in zip(second, served, strict=True):
            shutil.copy(new, old)
        assert "small" in run_client(second[0], "list")


def test_rate_limit_rejects_a_flood_but_not_health_probes(tmp_path):
    def flood(url):
        with contextlib.closing(
            http.client.HTTPConnection(url.removeprefix("http://"))
        ) as connection:
            for _ in range(20_000):
                connection.request("GET", "/v1/jobs/none", headers=headers)
                with connection.getresponse() as response:
                    response.read()
                    if response.status == 429:
                        return response.headers["Retry-After"]
        return None

    with ServiceFixture(tmp_path) as server, ThreadPoolExecutor() as pool:
        headers = {"Authorization": f"Bearer {server.token}"}
        assert list(pool.map(flood, [server.url] * 2)) == ["1", "1"]
        assert fetch_text(f"{server.url}/readyz") == "ok\n"


def test_uploads_are_limited_by_the_namespace_quota(tmp_path):
    with ServiceFixture(tmp_path, "--namespace-cap=3MB") as server:
        server.request_text("PUT", "/v1/uploads/a/one", bytes(2_000_000))
        status, detail = get_http_error(
            server.request_text, "PUT", "/v1/uploads/b/two", bytes(2_000_000)
        )
        assert (status, "default has a storage quota of 3" in detail) == (507, True)
        server.request_text("PUT", "/v1/uploads/b/two?namespace=other", bytes(2_000_000))
        assert (
            get_http_error(server.request_text, "PUT", "/v1/uploads/b/two?namespace=..", b"x")[0]
            == 422
        )


def test_service_metrics_include_each_job(tmp_path):
    with ServiceFixture(tmp_path) as server:
        server.submit(make_small_job(tmp_path), "--wait", "--namespace=team")
        text = fetch_text((server.state / "metrics-url").read_text().strip())
    assert 'lockstep_job_step{namespace="team",training_job="small"} 30' in text
    assert 'lockstep_service_requests_total{code="201"} 1' in text
    check_metrics(text)


def test_schemathesis_finds_no_failure(tmp_path):
    if not shutil.which("schemathesis"):
        raise UnavailableError("schemathesis is not installed")
    with ServiceFixture(tmp_path) as server:
        server.submit(make_small_job(tmp_path), "--wait")
        # The OpenAPI schema cannot express which files exist or every rule of the spec, so a body
        # that matches the schema can still get a 422.
        (tmp_path / "schemathesis.toml").write_text(
            '[[operations]]\ninclude-method = ["POST", "PATCH"]\n'
            'checks.positive_data_acceptance.expected-statuses = ["2xx", "404", "409", "422"]\n'
        )
        limits = ["--seed=1", "--max-examples=15", "--rate-limit=150/s", "--no-color"]
        command = ["schemathesis", "run", f"{server.url}/openapi.json", "--checks=all", *limits]
        command += [f"--header=Authorization: Bearer {server.token}", "--suppress-health-check=all"]
        with ProcessTree(
            ["env", f"--chdir={tmp_path}", *command], tmp_path / "schemathesis.log"
        ) as run:
            assert run.wait(600) == 0, run.log
