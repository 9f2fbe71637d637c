"""Training on CSV, and `lockstep predict`."""

import csv
import io

import numpy as np
import pytest
import torch

import oracle
from assertions import run_expecting_failure, run_lockstep
from jobs import make_layers, make_samples, make_small_job, save_array, with_initial_weights
from tests.harness.job import Job
from tests.harness.lockstep_process import run_to_completion
from tests.harness.torch_job import Model, Samples
from tests.harness.weights import MAX_RELATIVE_ERROR

HEADER = ["id", "length", "weight", "colour", "kind"]
COLORS = ["blue", "green, dark", 'the "red"']
KINDS = ["=1+1", "ant", "bee"]


def make_rows(count=60, seed=0):
    rng = np.random.default_rng(seed)
    rows = []
    for index in range(count):
        kind = int(rng.integers(3))
        length, weight = rng.normal([kind, 1000 - 40 * kind], [0.5, 20]).round(2).tolist()
        rows.append([f"n{index}", length, weight, COLORS[rng.integers(3)], KINDS[kind]])
    return rows


def encode_features(rows):
    return np.array([[row[1], row[2], *(row[3] == c for c in COLORS)] for row in rows], np.float32)


def format_csv(rows, header=HEADER, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return text.getvalue()


def save_csv(directory, text, name="table.csv"):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return directory / name


def make_csv_job(directory, text, settings=None):
    csv_settings = {
        "data.train": {"csv": str(save_csv(directory, text)), "label": "kind"},
        "data.columns": {"ignore": ["id"], "categorical": ["colour"]},
        "data.standardize": True,
        "model.layers": make_layers(9, "tanh", 3),
    }
    return make_small_job(directory, {**csv_settings, **(settings or {})})


def are_weights_equal(first, second):
    return all(np.array_equal(value, second[name]) for name, value in first.items())


def run_predict(output, file):
    completed = run_lockstep("predict", output.path, file)
    assert completed.returncode == 0, completed.stderr
    return list(csv.reader(io.StringIO(completed.stdout)))


def test_csv_trains_and_predicts_like_its_encoded_features_in_pytorch(tmp_path):
    rows, unseen = make_rows(), make_rows(20, seed=1)
    rows[4][1] = ""
    features = encode_features(
        [[np.nan if field == "" else field for field in row] for row in rows]
    )
    features[4, 0] = np.nanmean(features[:, 0])
    mean, stddev = features.mean(axis=0), features.std(axis=0)
    samples = ((features - mean) / stddev, np.array([KINDS.index(row[4]) for row in rows]))
    arrays = make_small_job(
        tmp_path / "arrays", {"model.layers": make_layers(9, "tanh", 3)}, samples
    )
    arrays = with_initial_weights(arrays, tmp_path)

    settings = {"data.columns.missing": "mean", "model.weights": arrays.get("model.weights")}
    output = run_to_completion(
        make_csv_job(tmp_path, format_csv(rows), {"replicas": 3, **settings}), tmp_path
    )
    assert oracle.train(arrays).compute_relative_error(output) < MAX_RELATIVE_ERROR

    unseen[0][3] = "pink"
    reordered = format_csv([row[3:0:-1] for row in unseen], HEADER[3:0:-1])
    header, *predicted = run_predict(output, save_csv(tmp_path, reordered, "unseen.csv"))
    model = Model(arrays, Samples.read(arrays))
    model.load_weights(output.read_weights())
    inputs = torch.from_numpy((encode_features(unseen) - mean) / stddev)
    expected = model.layers(inputs).softmax(dim=1).detach().numpy()
    assert header == ["label", "p_=1+1", "p_ant", "p_bee"]
    assert np.array([row[1:] for row in predicted], float) == pytest.approx(expected, abs=1e-5)
    escaped_labels = ["'=1+1", "ant", "bee"]
    assert [row[0] for row in predicted] == [escaped_labels[i] for i in expected.argmax(axis=1)]


def with_decimal_commas(rows):
    return [[str(c).replace(".", ",") if isinstance(c, float) else c for c in row] for row in rows]


def test_spreadsheet_dialects_give_the_same_weights(tmp_path):
    rows = make_rows()
    clean = format_csv(rows)
    dialects = {
        "bom": "\ufeff" + format_csv(rows, lineterminator="\r\n"),
        "german": "sep=;\n" + format_csv(with_decimal_commas(rows), delimiter=";"),
        "tabs": format_csv(rows, delimiter="\t", lineterminator="\r").rstrip(),
        "quoted": format_csv(with_decimal_commas(rows), quoting=csv.QUOTE_ALL),
        "titled": "Kind,,,,\nas of May,,,,\n\n" + clean.replace("\nn7,", "\n,,,,\n\nn7,") + ",,\n",
        "uppercase": clean.upper(),
        "spaced": clean.replace("\n", " ,\n"),
    }
    expected = run_to_completion(make_csv_job(tmp_path, clean), tmp_path).read_weights()
    for name, text in dialects.items():
        directory = tmp_path / name
        assert are_weights_equal(
            run_to_completion(make_csv_job(directory, text), directory).read_weights(), expected
        ), name


def test_rows_with_missing_values_are_dropped_and_have_empty_predictions(tmp_path):
    rows = make_rows()
    rows_with_missing_values = [
        ["x", "N/A", 1, "mauve", "ant"],
        *rows,
        ["y", 1, 1, "", "bee"],
        ["z", 1, 1, "blue", ""],
    ]
    job = make_csv_job(
        tmp_path / "gaps", format_csv(rows_with_missing_values), {"data.columns.missing": "drop"}
    )
    output = run_to_completion(job, tmp_path / "gaps")
    expected = run_to_completion(make_csv_job(tmp_path, format_csv(rows)), tmp_path).read_weights()
    assert are_weights_equal(output.read_weights(), expected)
    assert "3 rows have an empty field" in (tmp_path / "gaps" / "run.log").read_text()
    rows_with_missing_values[5:5] = [[], [""] * 5]
    labels = [
        row[0]
        for row in run_predict(output, save_csv(tmp_path, format_csv(rows_with_missing_values)))[1:]
    ]
    assert [i for i, label in enumerate(labels) if not label] == [0, 5, 6, len(rows) + 3]
    assert len(labels) == len(rows_with_missing_values)


def test_numeric_labels_stay_distinct_and_na_is_missing(tmp_path):
    labels = ["1.1", "1.10", "7", "7.0", "NA"]
    rows = [[*row[:4], label] for row, label in zip(make_rows(5), labels, strict=True)]
    job = make_csv_job(tmp_path, format_csv(rows), {"data.columns.missing": "drop"})
    header = run_predict(run_to_completion(job, tmp_path), job.get("data.train.csv"))[0]
    assert header == ["label", "p_1.1", "p_1.10", "p_7"]


def test_integer_with_thousands_separator_is_rejected_in_semicolon_csv(tmp_path):
    rows = [["a", "1,5", "850", "blue", "ant"], ["b", "2,5", "1,200", "blue", "bee"]]
    job = make_csv_job(tmp_path, format_csv(rows, delimiter=";"))
    assert "the separator in 1,200" in run_expecting_failure(job, tmp_path, status=2).log


INVALID_CSV_CASES = {
    "text": ("a,1,2,blue,ant\nb,long,2,blue,bee", ["row 3, column 'length'", "categorical"]),
    "empty": ("a,1,,blue,ant", ["row 2, column 'weight'", "data.columns.missing"]),
    "short": ("a,1,2,ant", ["row 2 has 4 fields, but the header has 5"]),
    "open quote": ('a,1,2,"blue,ant\nb,1,2,blue,bee', ["row 2: a quoted field is not terminated"]),
    "stray quote": (
        '"a,1,2,blue,ant\n12" b,1,2,blue,bee',
        ["row 2: a quoted field is not terminated"],
    ),
    "thousands": ('a,1,"1,234",blue,ant', ["1,234 may be a decimal or a thousands separator"]),
    "two decimal separators": ('a,1.5,"2,5",blue,ant', ["one decimal separator"]),
    "too large": ("a,1e60,2,blue,ant", ["'1e60' is not a number"]),
    "no rows": ("", ["no complete row"]),
    "classes": ("a,1,2,blue,ant\nb,1,2,blue,bee", ["2 distinct labels", "3 outputs", "'bee'"]),
}


@pytest.mark.parametrize("name", INVALID_CSV_CASES)
def test_invalid_csv_error_gives_the_location_and_the_fix(tmp_path, name):
    body, expected_text = INVALID_CSV_CASES[name]
    log = run_expecting_failure(
        make_csv_job(tmp_path, format_csv([]) + body), tmp_path, status=2
    ).log
    assert all(word in log for word in expected_text), log


@pytest.mark.parametrize(
    ("settings", "encoding", "expected_text"),
    [
        ({}, "utf-16", "CSV UTF-8"),
        ({}, "latin-1", "CSV UTF-8"),
        ({"data.train.label": "sort"}, "utf-8", "no column 'sort'"),
        (
            {"data.columns.ignore": ["name"]},
            "utf-8",
            "no column 'name'; the columns are 'id' 'length'",
        ),
        ({"data.columns.ignore": "id"}, "utf-8", "spec.data.columns.ignore: must be a list"),
        ({"data.train.inputs": "/x.npy"}, "utf-8", "set inputs and labels, or csv and label"),
        ({"data.validation": {"fraction": 0.999}}, "utf-8", "none for training"),
    ],
)
def test_csv_that_does_not_match_its_manifest_is_rejected(
    tmp_path, settings, encoding, expected_text
):
    text = format_csv(make_rows()).replace("blue", "bleu pâle").encode(encoding)
    assert (
        expected_text
        in run_expecting_failure(make_csv_job(tmp_path, text, settings), tmp_path, status=2).log
    )


@pytest.mark.parametrize(("loss", "outputs"), [("crossEntropy", 2), ("binaryCrossEntropy", 1)])
def test_binary_classifier_reports_auc(tmp_path, loss, outputs):
    rows, unseen = ([[*r[:4], r[4] == "ant"] for r in make_rows(101, seed)] for seed in (0, 1))
    file = save_csv(tmp_path, format_csv(unseen), "unseen.csv")
    settings = {"loss": loss, "model.layers.2.units": outputs, "data.validation.csv": str(file)}
    output = run_to_completion(
        make_csv_job(tmp_path, format_csv(rows), {"replicas": 3, **settings}), tmp_path
    )
    header, *predicted = run_predict(output, file)
    scores = np.array([row[header.index("p_True")] for row in predicted], float)
    is_positive = np.array([row[4] for row in unseen])
    validation = output.read_status()["validation"]
    assert validation["auc"] == pytest.approx(
        (scores[is_positive, None] > scores[~is_positive]).mean()
    )
    is_correct = [row[0] == str(label) for row, label in zip(predicted, is_positive, strict=True)]
    assert validation["accuracy"] == pytest.approx(np.mean(is_correct))


def test_validation_fraction_is_excluded_from_training_and_standardization(tmp_path):
    inputs, targets = make_samples(50, loss="mse", outputs=1)
    settings = {
        "loss": "mse",
        "model.layers": make_layers(1),
        "data.validation": {"fraction": 0.1},
        "data.standardize": True,
    }

    def train(name):
        return run_to_completion(
            make_small_job(tmp_path / name, settings, (inputs, targets)), tmp_path / name
        )

    clean = train("clean")
    # The split is deterministic and must not change between releases.
    validation_indices = [4, 17, 27, 38, 45]
    inputs[validation_indices], targets[validation_indices] = 1e3, 1e3
    corrupted = train("corrupted")
    assert are_weights_equal(corrupted.read_weights(), clean.read_weights())
    assert corrupted.read_status()["validation"]["samples"] == len(validation_indices)
    assert (
        corrupted.read_status()["validation"]["loss"]
        > 1e3
        > clean.read_status()["validation"]["loss"]
    )


def test_predict_takes_arrays_and_writes_npy(tmp_path):
    settings = {"loss": "mse", "data.scale": 0.5, "data.shape": [4, 5]}
    settings["model.layers"] = make_layers(3, "gelu", "flatten", 5)
    job = make_small_job(tmp_path, settings, make_samples(loss="mse"))
    output = run_to_completion(job, tmp_path)
    inputs = make_samples(3000, seed=2)[0]
    file, result = save_array(tmp_path, "unseen", inputs), tmp_path / "result.npy"
    assert run_lockstep("predict", output.model_file, file, "--output", result).returncode == 0
    model = Model(job, Samples.read(job))
    model.load_weights(output.read_weights())
    expected = model.layers(torch.from_numpy(inputs * 0.5).view(-1, 4, 5)).detach().numpy()
    assert np.load(result) == pytest.approx(expected, abs=1e-5)
    assert run_predict(output, file)[0] == [f"value_{i}" for i in range(5)]

    rejections = {
        "followed by the sample shape [4, 5]": [
            output.path,
            save_array(tmp_path, "narrow", inputs[:, :7]),
        ],
        "would overwrite": [output.path, file, "--output", file],
        "no model metadata": [with_initial_weights(job, tmp_path).get("model.weights"), file],
    }
    for expected_text, arguments in rejections.items():
        completed = run_lockstep("predict", *arguments)
        assert (completed.returncode, completed.stdout) == (2, "")
        assert expected_text in completed.stderr


def test_csv_example_learns(tmp_path):
    assert (
        run_to_completion(Job.load_example("loans"), tmp_path).read_status()["validation"]["auc"]
        > 0.8
    )


def test_predict_copies_id_columns_as_text(tmp_path):
    job = make_csv_job(tmp_path, format_csv(make_rows()), {"data.columns.missing": "drop"})
    output = run_to_completion(job, tmp_path)
    ids = ["007", "=1+1", 'Müller, "Jr."', "12345678901234567890"]
    rows = [[id_text, *row[1:]] for id_text, row in zip(ids, make_rows(4), strict=True)]
    rows[0][3], rows[3][1] = "pink", ""
    rows.insert(1, [])
    file = save_csv(tmp_path, format_csv(rows), "unseen.csv")

    completed = run_lockstep("predict", "--id", "ID", output.path, file, "--id", "colour")
    predicted = list(csv.reader(io.StringIO(completed.stdout)))
    assert [row[0] for row in predicted] == ["id", "007", "", "'=1+1", *ids[2:]]
    assert [row[1] for row in predicted[:2]] == ["colour", "pink"]
    assert [row[2:] for row in predicted] == run_predict(output, file)
    assert "encoded as all zeros: 'pink'" in completed.stderr

    for expected_text, flags in {
        "no column 'name'": ["--id", "name"],
        "cannot hold IDs": ["--id", "id", "--output", tmp_path / "p.npy"],
    }.items():
        completed = run_lockstep("predict", output.path, file, *flags)
        assert (completed.returncode, expected_text in completed.stderr) == (2, True)
