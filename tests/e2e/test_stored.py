"""Files that an earlier build wrote must open and resume training. Never modify them.

stored/N is a state directory of `lockstep serve` in format version N. Each directory in
stored/outputs-N has a manifest, its data, the output of 10 steps of `lockstep run`, and the model
that the same build produced in an uninterrupted run of 20 steps.
"""

import csv
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from assertions import run_lockstep
from service_fixture import ServiceFixture
from tests.harness.lockstep_process import run_to_completion
from tests.harness.output import OutputDirectory
from tests.harness.weights import MAX_RELATIVE_ERROR, compute_relative_error, read_weights

STORED = Path(__file__).with_name("stored")
VERSIONS = sorted(STORED.glob("[0-9]*"))
OUTPUT_SAMPLES = sorted(STORED.glob("outputs-*/*"))


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def state(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "state")


def test_stored_job_is_listed_and_resumes(state, tmp_path):
    with ServiceFixture(tmp_path) as server:
        assert server.get_status("stored")["phase"] == "Succeeded"
        server.request_json("PATCH", "/v1/jobs/stored", {"spec": {"training": {"steps": 50}}})
        server.wait_for_status(lambda s: (s["phase"], s["step"]) == ("Succeeded", 50), "stored")
    (directory,) = state.glob("jobs/default/stored/*")
    assert "from the checkpoint of step 30" in (directory / "job.log").read_text()
    assert [record.step for record in OutputDirectory(directory).read_records()] == [
        10,
        20,
        30,
        40,
        50,
    ]


def test_stored_model_predicts(state, tmp_path):
    (directory,) = state.glob("jobs/default/stored/*")
    np.save(tmp_path / "black.npy", np.zeros((1, 28, 28), np.uint8))
    completed = run_lockstep(
        "predict", directory, tmp_path / "black.npy", "--output", tmp_path / "p.npy"
    )
    assert completed.returncode == 0, completed.stderr

    weights = OutputDirectory(directory).read_weights()
    hidden = weights["1.bias"] - weights["1.bias"].mean()
    hidden = hidden / np.sqrt(hidden.var() + 1e-5) * weights["2.weight"] + weights["2.bias"]
    exponentials = np.exp(weights["3.weight"] @ hidden + weights["3.bias"])
    assert np.load(tmp_path / "p.npy")[0] == pytest.approx(
        exponentials / exponentials.sum(), abs=1e-5
    )


@pytest.mark.parametrize("sample", OUTPUT_SAMPLES, ids=lambda path: str(path.relative_to(STORED)))
def test_stored_checkpoint_resumes_to_the_expected_weights(sample, tmp_path, monkeypatch):
    directory = shutil.copytree(sample, tmp_path / "sample")
    flags = ["--set", "training.steps=20"]
    if sample.name == "pytorch":
        pytest.importorskip("torch.distributed.fsdp._fully_shard", reason="this PyTorch is too old")
        monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        monkeypatch.setenv("STEP_COUNT", "20")
        flags = []
    stored = OutputDirectory(sample / "output")

    output = run_to_completion(directory / "job.yaml", directory, *flags)

    records = output.read_records()
    assert records[:10] == stored.read_records()
    assert [record.step for record in records] == list(range(1, 21))
    assert "from the checkpoint of step 10" in (output.path / "job.log").read_text()
    expected = read_weights(sample / "expected-step-20.safetensors")
    error = compute_relative_error(
        output.read_weights(), expected=expected, initial=stored.read_weights()
    )
    assert error < MAX_RELATIVE_ERROR


@pytest.mark.parametrize(
    "sample", sorted(STORED.glob("outputs-*/csv*")), ids=lambda path: str(path.relative_to(STORED))
)
def test_stored_csv_model_predicts_the_expected_values(sample):
    completed = run_lockstep("predict", sample / "output", sample / "unseen.csv")
    assert completed.returncode == 0, completed.stderr

    header, *rows = csv.reader(completed.stdout.splitlines())
    expected_text = (sample / "expected-predictions.csv").read_text()
    expected_header, *expected_rows = csv.reader(expected_text.splitlines())
    assert header == expected_header
    assert [row[0] for row in rows] == [row[0] for row in expected_rows]
    probabilities = np.array([row[1:] for row in rows], float)
    expected = np.array([row[1:] for row in expected_rows], float)
    assert probabilities == pytest.approx(expected, abs=1e-5)
