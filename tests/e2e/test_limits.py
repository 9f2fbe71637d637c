"""Documented input limits, checked under memory and CPU limits, and recovery from failed writes."""

import gzip
import io
import struct
import subprocess

import numpy as np
import pytest

from jobs import make_small_job
from tests.harness.disk_faults import inject_disk_faults
from tests.harness.lockstep_process import LOCKSTEP_BINARY

RESOURCE_LIMITS = ["prlimit", f"--data={512 << 20}", "--cpu=20"]


def run_validate(manifest):
    command = [*RESOURCE_LIMITS, LOCKSTEP_BINARY, "validate", manifest]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def make_npy_header(shape):
    header = io.BytesIO()
    np.lib.format.write_array_header_2_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    return header.getvalue()


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(28)
)


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("#" * 1_000_001, "the limit of 1.0 MB"),
        ("[" * 400_000 + "]" * 400_000, "nest"),
        (ALIAS_BOMB, "100000"),
    ],
    ids=["bytes", "nesting", "aliases"],
)
def test_manifest_over_a_limit_is_rejected(tmp_path, text, expected_text):
    (tmp_path / "job.yaml").write_text(text)
    completed = run_validate(tmp_path / "job.yaml")
    assert completed.returncode == 2
    assert expected_text in completed.stderr


def make_csv(rows):
    return "\n".join(rows).encode()


LIMIT_CASES = {
    "dimensions": ("data.train.inputs", lambda: make_npy_header((1,) * 33), "dimensions"),
    "values": ("data.train.inputs", lambda: gzip.compress(make_npy_header((1 << 62, 9))), "large"),
    "header": ("model.weights", lambda: struct.pack("<Q", 1 << 40) + b"{}", "safetensors"),
    "nesting": ("model.weights", lambda: struct.pack("<Q", 10**7) + b"[" * 10**7, "safetensors"),
    "columns": (
        "data.train.csv",
        lambda: make_csv(["y,kind" + ",x" * 10**7]),
        "more than 1000000 fields",
    ),
    "title": ("data.train.csv", lambda: make_csv(["title"] * 10**7 + ["y,kind"]), "no column 'y'"),
    "categories": (
        "data.train.csv",
        lambda: make_csv(["y,kind", *(f"{n % 2},k{n}" for n in range(10**6))]),
        "10000",
    ),
}


@pytest.mark.parametrize(
    ("field", "content", "expected_text"), LIMIT_CASES.values(), ids=LIMIT_CASES
)
def test_file_over_a_limit_is_rejected(tmp_path, field, content, expected_text):
    (tmp_path / "file").write_bytes(content())
    csv_settings = {"data": {"train": {"label": "y"}, "columns": {"categorical": ["kind"]}}}
    settings = {**(csv_settings if field.endswith("csv") else {}), field: str(tmp_path / "file")}
    completed = run_validate(make_small_job(tmp_path, settings).save(tmp_path))
    assert completed.returncode == 2
    assert expected_text in completed.stderr


@pytest.mark.parametrize(
    ("settings", "expected_text"),
    [
        ({"replicas": 4096, "workersPerPod": 5}, "the limit is 16384"),
        ({"model.layers[0].units": 10**9}, "too large for memory"),
    ],
    ids=["workers", "model"],
)
def test_job_over_a_limit_is_rejected(tmp_path, settings, expected_text):
    completed = run_validate(make_small_job(tmp_path, settings).save(tmp_path))
    assert completed.returncode == 2
    assert expected_text in completed.stderr


def test_kill_or_full_disk_at_sampled_writes_loses_no_data(tmp_path):
    write_counts = dict(inject_disk_faults(tmp_path, every=17))
    assert all(int(count) >= 3 for count in write_counts.values())
