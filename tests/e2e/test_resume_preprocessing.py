"""A job with `resumeFrom` encodes and standardizes its data as the earlier job did."""

import csv
import json
import shutil

import pytest
from safetensors import safe_open

from assertions import run_lockstep
from jobs import make_samples, make_small_job
from test_csv import COLORS, HEADER, format_csv, make_csv_job, make_rows, save_csv
from test_stored import STORED


def run_job(job, output_directory):
    file = job.save(output_directory.parent)
    return run_lockstep("run", file, "--output", output_directory)


def read_preprocessing(output_directory):
    with safe_open(output_directory / "model.safetensors", "numpy") as file:
        metadata = json.loads(file.metadata()["lockstep.model"])
    return metadata["preparation"], metadata.get("table")


@pytest.mark.parametrize("is_finished", [True, False])
def test_other_categories_columns_and_classes_keep_their_stored_indices(tmp_path, is_finished):
    first = make_csv_job(tmp_path, format_csv(make_rows()), {"replicas": 1})
    assert run_job(first, tmp_path / "first").returncode == 0
    expected_preprocessing = read_preprocessing(tmp_path / "first")
    expected = run_lockstep("predict", tmp_path / "first", tmp_path / "table.csv").stdout
    if not is_finished:
        (tmp_path / "first/model.safetensors").unlink()

    rows = [
        [row[0], row[1] + 5, row[2], row[3].replace(COLORS[0], "yellow"), row[4]][::-1]
        for row in make_rows(seed=1)
        if row[4] != "ant"
    ]
    later = first.with_settings(
        {
            "resumeFrom": "first",
            "data.train.csv": str(save_csv(tmp_path, format_csv(rows, HEADER[::-1]), "later.csv")),
            "optimizer.learningRate": 0,
        }
    )
    for step_count in (31, 32):
        completed = run_job(later.with_settings({"training.steps": step_count}), tmp_path / "later")
        assert completed.returncode == 0, completed.stderr
        assert read_preprocessing(tmp_path / "later") == expected_preprocessing
        assert "encoded as all zeros: 'yellow'" in completed.stderr
    assert run_lockstep("predict", tmp_path / "later", tmp_path / "table.csv").stdout == expected


def test_initial_weights_from_an_earlier_job_keep_its_encoding(tmp_path):
    first = make_csv_job(tmp_path, format_csv(make_rows()), {"replicas": 1})
    assert run_job(first, tmp_path / "first").returncode == 0
    rows = [row[::-1] for row in make_rows(seed=1)]
    later = first.with_settings(
        {
            "model.weights": str(tmp_path / "first/model.safetensors"),
            "data.train.csv": str(save_csv(tmp_path, format_csv(rows, HEADER[::-1]), "later.csv")),
        }
    )
    assert run_job(later, tmp_path / "later").returncode == 0
    assert read_preprocessing(tmp_path / "later") == read_preprocessing(tmp_path / "first")


def test_new_classes_and_changed_columns_are_rejected(tmp_path):
    rows = make_rows()
    first = make_csv_job(tmp_path, format_csv(rows), {"replicas": 1})
    assert run_job(first, tmp_path / "first").returncode == 0
    save_csv(tmp_path, format_csv(rows).replace("bee", "moth"))
    settings = {"resumeFrom": "first", "data.columns.ignore": ["id", "weight"]}
    completed = run_job(first.with_settings(settings), tmp_path / "later")
    assert completed.returncode == 2
    assert "'weight' is not a feature in this job, but numeric" in completed.stderr
    assert "not among the model's 3 classes: 'moth'" in completed.stderr
    assert "has changed since the job began" in run_job(first, tmp_path / "first").stderr


def test_arrays_keep_their_stored_standardization(tmp_path):
    settings = {"replicas": 1, "data.standardize": True}
    assert run_job(make_small_job(tmp_path, settings), tmp_path / "first").returncode == 0
    settings |= {"resumeFrom": "first", "training.steps": 31}
    later = make_small_job(tmp_path, settings, make_samples(seed=1))
    assert run_job(later, tmp_path / "later").returncode == 0
    assert read_preprocessing(tmp_path / "later") == read_preprocessing(tmp_path / "first")


def test_encoding_comes_from_the_model_file_of_a_job_without_preprocessing_json(tmp_path):
    directory = shutil.copytree(STORED / "outputs-1/csv-accents", tmp_path / "sample")
    header, *rows = csv.reader((directory / "train.csv").read_text().splitlines())
    file = save_csv(directory, format_csv(rows[3:7], header), "later.csv")
    settings = {"resumeFrom": "output", "training.steps": 11, "optimizer.learningRate": 0}
    flags = [f"--set={key}={value}" for key, value in settings.items()]

    def resume(name, train_file):
        arguments = [*flags, f"--set=data.train.csv={train_file}", "--output", directory / name]
        return run_lockstep("run", directory / "job.yaml", *arguments)

    def predict(name):
        return run_lockstep("predict", directory / name, directory / "unseen.csv").stdout

    expected = predict("output")
    assert resume("later", file).returncode == 0
    assert predict("later") == expected

    (directory / "output/model.safetensors").unlink()
    assert "has not stored how it encoded its data" in resume("rejected", file).stderr
    assert resume("same", directory / "train.csv").returncode == 0
    assert predict("same") == expected
