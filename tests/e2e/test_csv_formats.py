"""CSV values as spreadsheets format them, and the precision of standardization."""

import datetime
import re
import unicodedata

import numpy as np
import pytest

from assertions import run_lockstep
from jobs import make_layers, make_samples, make_small_job, save_array
from test_csv import (
    HEADER,
    are_weights_equal,
    format_csv,
    make_csv_job,
    make_rows,
    run_predict,
    save_csv,
)
from tests.harness.lockstep_process import run_to_completion

UNIX_TIME = 1_700_000_000


def train_on_csv(directory, text, settings=None):
    job = make_csv_job(directory, text, {"replicas": 1, **(settings or {})})
    return run_to_completion(job, directory)


def test_unicode_case_and_normalization_give_the_same_model(tmp_path):
    header = ["id", "durée", *HEADER[2:]]
    cities, labels = ["Évry", "Zürich", "Örebro"], ["résilié", "actif", "échu"]
    rows = [[*row[:3], cities[i % 3], labels[i // 20]] for i, row in enumerate(make_rows())]
    spellings = [str.upper, str.lower, lambda text: unicodedata.normalize("NFD", text)]
    respelled_rows = [
        [*row[:3], *map(spellings[i // 3 % 3], row[3:])] for i, row in enumerate(rows)
    ]
    clean = format_csv(rows, header)
    respelled = format_csv(respelled_rows, map(spellings[2], map(str.upper, header)))

    output = train_on_csv(tmp_path, clean)
    assert are_weights_equal(
        train_on_csv(tmp_path / "respelled", respelled).read_weights(), output.read_weights()
    )
    assert run_predict(output, save_csv(tmp_path, respelled, "respelled.csv")) == run_predict(
        output, tmp_path / "table.csv"
    )


def test_formatted_values_give_the_same_model_as_plain_numbers(tmp_path):
    header = [*HEADER, "price", "rate", "active", "opened"]
    plain, formatted = [], []
    for index, row in enumerate(make_rows()):
        price, day = round(row[2] * index, 2), 19_700 + 3 * index
        date = datetime.date(1970, 1, 1) + datetime.timedelta(day)
        plain.append([*row, price, index / 100, index % 2, day])
        formatted.append(
            [*row, f"${price:,}", f"{index}%", ["FALSE", "TRUE"][index % 2], f"{date:%m/%d/%Y}"]
        )
    expected = train_on_csv(tmp_path / "plain", format_csv(plain, header))
    output = train_on_csv(tmp_path, format_csv(formatted, header))
    assert are_weights_equal(output.read_weights(), expected.read_weights())

    # 01/11/2024 is ambiguous, so prediction must use the date format of the training file.
    assert formatted[11][-1] == "01/11/2024"
    assert run_predict(
        output, save_csv(tmp_path, format_csv(formatted[11:12], header), "formatted.csv")
    ) == run_predict(expected, save_csv(tmp_path, format_csv(plain[11:12], header), "plain.csv"))


def test_one_message_names_every_error_with_its_fix(tmp_path):
    rows = [[*row, f"01/0{i % 9 + 1}/2024"] for i, row in enumerate(make_rows())]
    rows[5][1], rows[8][2] = "about 2", ""
    job = make_csv_job(tmp_path, format_csv(rows, [*HEADER, "opened"]), {"data.columns": {}})
    completed = run_lockstep("validate", job.save(tmp_path))
    assert completed.returncode == 2
    expected_advice = {
        "'id'": "data.columns.ignore",
        "'length'": "correct or clear",
        "'weight'": "data.columns.missing",
        "'colour'": "data.columns.categorical",
        "'opened'": "YYYY-MM-DD",
    }
    for line, (column, advice) in zip(
        re.split(r"\[\d\]", completed.stderr)[1:], expected_advice.items(), strict=True
    ):
        assert column in line
        assert advice in line
        assert ("categorical" in line) == (column == "'colour'")


def test_csv_timestamps_are_standardized_in_double_precision(tmp_path):
    def train_and_predict(name, start):
        rows = [[row[0], start + i, *row[2:]] for i, row in enumerate(make_rows())]
        rows[0][1] = ""
        text, directory = format_csv(rows), tmp_path / name
        settings = {
            "data.columns.missing": "mean",
            "data.validation.csv": str(directory / "table.csv"),
        }
        output = train_on_csv(directory, text, settings)
        predicted = run_predict(output, directory / "table.csv")[1:]
        return [output.read_status()["validation"]["loss"], *(float(row[1]) for row in predicted)]

    expected = train_and_predict("relative", 0)
    assert train_and_predict("absolute", UNIX_TIME) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_array_timestamps_are_standardized_in_double_precision(tmp_path, dtype):
    inputs, labels = make_samples()

    def train_and_predict(name, start):
        times, directory = ((10 * inputs).round().astype(dtype) + start), tmp_path / name
        settings = {"replicas": 1, "data.standardize": True, "model.layers": make_layers(5)}
        output = run_to_completion(make_small_job(directory, settings, (times, labels)), directory)
        predicted = run_predict(output, save_array(directory, "times", times))[1:]
        return [float(row[1]) for row in predicted]

    expected = train_and_predict("relative", 0)
    assert train_and_predict("absolute", UNIX_TIME) == pytest.approx(expected, abs=1e-4)
