"""Invalid input fails the job immediately, with an error that names the file or field."""

import gzip
import subprocess
from pathlib import Path

import numpy as np
import pytest
import yaml

from assertions import format_conditions, run_expecting_failure
from jobs import (
    CLASS_COUNT,
    SAMPLE_COUNT,
    make_layers,
    make_long_job,
    make_samples,
    make_small_job,
    save_array,
    save_samples,
    with_initial_weights,
)
from tests.harness.lockstep_process import run_to_completion
from tests.harness.processes import UnavailableError
from tests.harness.weights import read_weights

REJECTED_BEFORE_START = 2
FAILED_IN_WORKERS = 1


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="this machine has a GPU")
def test_cuda_without_a_gpu_names_what_is_missing(tmp_path):
    log = run_expecting_failure(
        make_small_job(tmp_path, {"device": "cuda"}), tmp_path, status=REJECTED_BEFORE_START
    ).log
    assert "needs an NVIDIA driver" in log or "built without CUDA" in log


def assert_rejected(job, directory, status, *fragments, flags=()):
    run = run_expecting_failure(job, directory, *flags, status=status)
    for fragment in fragments:
        assert fragment in run.log
    assert not run.output.model_file.exists()
    if status == FAILED_IN_WORKERS:
        assert run.output.read_status()["phase"] == "Failed"
        assert fragments[0] in format_conditions(run.output.read_status())
    else:
        assert not run.output.list_checkpoints()
    return run


@pytest.mark.parametrize(
    ("settings", "fragments"),
    [
        ({"optimizer.learningRat": 0.1}, ["spec.optimizer.learningRat", "learningRate"]),
        ({"replica": 2}, ["spec.replica", "replicas"]),
        ({"model.layers.1.type": "tahn"}, ["spec.model.layers[1].type", "tanh"]),
        ({"model.layers.0.units": 0}, ["spec.model.layers[0].units"]),
        ({"training.globalBatchSize": None}, ["globalBatchSize"]),
        ({"training.globalBatchSize": "many"}, ["spec.training.globalBatchSize"]),
        ({"training.steps": None}, ["epochs", "steps"]),
        ({"minReplicas": 3}, ["spec.minReplicas"]),
        ({"data.shape": [3, 7]}, ["shape"]),
        ({"training.reproducible": True}, ["spec.training.microBatchSize", "reproducible"]),
        ({"model.layers": make_layers(10**6, 10**6, CLASS_COUNT)}, ["memory"]),
    ],
    ids=str,
)
def test_bad_field(tmp_path, settings, fragments):
    assert_rejected(make_small_job(tmp_path, settings), tmp_path, REJECTED_BEFORE_START, *fragments)


def test_misspelled_setting_on_the_command_line(tmp_path):
    flags = ("--set", "sync.backnd=gloo")
    assert_rejected(
        make_small_job(tmp_path), tmp_path, REJECTED_BEFORE_START, "backnd", "backend", flags=flags
    )


@pytest.mark.parametrize("text", [None, "", "spec: [unclosed", "- a list"])
def test_invalid_manifest_file(tmp_path, text):
    if text is not None:
        (tmp_path / "job.yaml").write_text(text)
    assert_rejected(tmp_path / "job.yaml", tmp_path, REJECTED_BEFORE_START, "job.yaml")


@pytest.mark.parametrize("field", ["data.train.inputs", "data.train.labels", "model.weights"])
def test_missing_file(tmp_path, field):
    job = make_small_job(tmp_path, {field: str(tmp_path / "absent.bin")})
    assert_rejected(job, tmp_path, REJECTED_BEFORE_START, "absent.bin", "No such file")


@pytest.mark.parametrize("kept_bytes", [0, 20, -4])
@pytest.mark.parametrize("field", ["data.train.inputs", "model.weights"])
def test_truncated_file(tmp_path, field, kept_bytes):
    job = with_initial_weights(make_small_job(tmp_path), tmp_path)
    file = Path(job.get(field))
    file.write_bytes(file.read_bytes()[:kept_bytes])
    assert_rejected(job, tmp_path, REJECTED_BEFORE_START, file.name)


def test_truncated_gzip_file(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(SAMPLE_COUNT, 4096), dtype=np.uint8)
    content = bytes([0, 0, 8, 2]) + np.array(pixels.shape, ">u4").tobytes() + pixels.tobytes()
    (tmp_path / "pixels.gz").write_bytes(gzip.compress(content)[:-1000])
    job = make_small_job(tmp_path, {"data.train.inputs": str(tmp_path / "pixels.gz")})
    assert_rejected(job, tmp_path, FAILED_IN_WORKERS, "pixels.gz")


@pytest.mark.parametrize("split", ["train", "validation"])
@pytest.mark.parametrize(("value", "fragment"), [(np.nan, "NaN"), (np.inf, "inf")])
def test_non_finite_input(tmp_path, split, value, fragment):
    inputs, labels = make_samples()
    inputs[41, 7] = value
    job = make_small_job(tmp_path, {f"data.{split}": save_samples(tmp_path, inputs, labels, "bad")})
    run = assert_rejected(job, tmp_path, FAILED_IN_WORKERS, "bad-inputs.npy", "sample 41", fragment)
    assert not run.output.read_records()


@pytest.mark.parametrize("label", [CLASS_COUNT, -1])
def test_label_out_of_range(tmp_path, label):
    inputs, labels = make_samples()
    labels[17] = label
    job = make_small_job(tmp_path, samples=(inputs, labels))
    assert_rejected(
        job, tmp_path, FAILED_IN_WORKERS, "train-labels.npy", "sample 17", "out of range"
    )


def test_input_and_label_counts_differ(tmp_path):
    short = save_array(tmp_path, "short", make_samples(SAMPLE_COUNT - 1)[1])
    job = make_small_job(tmp_path, {"data.train.labels": short})
    assert_rejected(
        job,
        tmp_path,
        REJECTED_BEFORE_START,
        "short.npy",
        f" {SAMPLE_COUNT}",
        f" {SAMPLE_COUNT - 1}",
    )


def test_weights_of_the_wrong_shape(tmp_path):
    job = with_initial_weights(make_small_job(tmp_path), tmp_path).with_settings(
        {"model.layers.0.units": 34}
    )
    assert_rejected(
        job, tmp_path, REJECTED_BEFORE_START, "start.safetensors", "0.weight", "33", "34"
    )


def test_disk_that_cannot_hold_the_checkpoints(tmp_path):
    # The mount exists only in the command's mount namespace.
    (disk := tmp_path / "output").mkdir()
    script = 'mount -t tmpfs -o size=256k small "$0" && exec "$@"'
    on_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, disk]
    if subprocess.run([*on_small_disk, "true"], check=False).returncode != 0:
        raise UnavailableError("cannot mount a tmpfs in a user namespace")
    run = run_expecting_failure(
        make_long_job(tmp_path), tmp_path, status=REJECTED_BEFORE_START, prefix=on_small_disk
    )
    assert "of storage for 4 checkpoints" in run.log
    assert str(disk) in run.log


def test_non_finite_loss_fails_the_job_and_keeps_a_finite_checkpoint(tmp_path, backend):
    inputs, targets = make_samples(loss="mse")
    # The square of this target overflows. It is in one worker's local batch of step 3.
    targets[50] = 1e30
    settings = {"replicas": 3, "loss": "mse", "sync.backend": backend}
    job = make_small_job(tmp_path, settings, (inputs, targets))
    run = assert_rejected(job, tmp_path, FAILED_IN_WORKERS, "step 3", "finite")
    assert run.output.read_status()["generation"] == 1
    assert [record.step for record in run.output.read_records()] == [1, 2]
    state = read_weights(run.output.list_checkpoints()[-1])
    assert all(np.isfinite(tensor).all() for tensor in state.values())


def test_manifest_with_bom_crlf_comments_and_relative_paths(tmp_path):
    job = make_small_job(tmp_path, {"optimizer.learningRate": 0.001})
    relative = job.with_settings({"data.train.inputs": "../train-inputs.npy"})
    text = yaml.safe_dump(relative.manifest).replace("0.001", "1e-3  # The usual rate.")
    (file := tmp_path / "my jobs" / "job.yaml").parent.mkdir()
    file.write_bytes(f"# Größe\n---\n{text}".replace("\n", "\r\n").encode("utf-8-sig"))
    as_saved, plain = (
        run_to_completion(file, tmp_path / "as saved"),
        run_to_completion(job, tmp_path / "plain"),
    )
    assert as_saved.model_file.read_bytes() == plain.model_file.read_bytes()
