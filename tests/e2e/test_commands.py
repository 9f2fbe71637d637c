"""The `validate` and `bench` commands, and usage errors."""

import json
import re

import pytest

from assertions import run_lockstep
from jobs import make_small_job
from tests.harness import REPOSITORY
from tests.harness.job import Job
from tests.harness.torch_job import Model, Samples

MANIFESTS = sorted(
    [*REPOSITORY.glob("examples/fashion-*.yaml"), *REPOSITORY.glob("loadtest/jobs/*.yaml")]
)


@pytest.mark.parametrize("manifest", MANIFESTS, ids=lambda file: file.stem)
def test_validate_counts_the_parameters_as_pytorch_does(manifest):
    completed = run_lockstep("validate", manifest)
    assert completed.returncode == 0, completed.stderr
    job = Job.load(manifest)
    count = sum(tensor.numel() for tensor in Model(job, Samples.read(job)).parameters())
    assert str(count) in completed.stdout.replace(",", "")


def test_validate_prints_shapes_and_memory(tmp_path):
    text = run_lockstep("validate", make_small_job(tmp_path).save(tmp_path)).stdout
    assert re.search(r"linear.*\b33\b.*\n.*tanh.*\b33\b.*\n.*linear.*\b5\b", text)
    assert "memory" in text.lower()


def test_validate_reports_a_misspelled_field(tmp_path):
    completed = run_lockstep(
        "validate", make_small_job(tmp_path, {"data.shufle": True}).save(tmp_path)
    )
    assert completed.returncode == 2
    assert "spec.data.shufle" in completed.stderr
    assert "shuffle" in completed.stderr


@pytest.mark.parametrize("flags", [[], ["--shared"]], ids=["private", "shared"])
def test_bench_times_each_size(backend, flags):
    options = ["--workers", 3, "--backend", backend, "--floats", "1,100003", "--json", *flags]
    completed = run_lockstep("bench", "allreduce", *options)
    assert completed.returncode == 0, completed.stderr
    results = json.loads(completed.stdout)
    assert [result["floats"] for result in results] == [1, 100003]
    assert all(result["microseconds"] > 0 for result in results)


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["rnu"],
        ["run"],
        ["run", MANIFESTS[0], "--replicas", "none"],
        ["bench", "allreduce", "--workers", "0"],
        ["bench", "allreduce", "--backend", "unknown"],
    ],
    ids=lambda arguments: " ".join(getattr(word, "name", word) for word in arguments),
)
def test_bad_usage(arguments):
    completed = run_lockstep(*arguments)
    assert completed.returncode == 2
    assert completed.stderr


@pytest.mark.parametrize("command", [("run", "job.yaml"), ("predict", "a", "b"), ("download", "a")])
def test_a_uri_is_rejected_as_the_output(command):
    completed = run_lockstep(*command, "--output", "s3://bucket/results")
    assert completed.returncode == 2
    assert "--output: 's3://bucket/results' is a URI" in completed.stderr
