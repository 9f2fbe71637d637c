"""`lockstep bench step`, which lists the GPU calls of a step without needing a GPU."""

import json
import re

import numpy as np
import pytest

from assertions import run_lockstep
from jobs import make_command_job, save_array
from tests.harness import REPOSITORY
from tests.harness.job import Job, count_gpt2_flops_per_sample


@pytest.fixture
def gpt2_job(tmp_path):
    tokens = save_array(tmp_path, "tokens", np.arange(20_000) % 50257)
    settings = {"device": "cuda", "data.train.tokens": tokens}
    return Job.load(REPOSITORY / "loadtest/gpt2-124m.yaml", settings)


def read_report(job, directory):
    completed = run_lockstep("bench", "step", job.save(directory), "--json")
    assert completed.returncode == 0, completed.stderr
    return json.loads(completed.stdout)


def test_gpt2_124m_stays_within_its_memory_and_traffic_limits(tmp_path, gpt2_job):
    validation = run_lockstep("validate", gpt2_job.save(tmp_path)).stdout
    assert float(re.search(r"GPU memory: +([\d.]+) GB", validation)[1]) <= 10
    rows = read_report(gpt2_job, tmp_path)
    assert sum(row["bytes"] for row in rows if not row["isLibraryCall"]) <= 24e9


def test_flops_match_the_model_and_attention_is_fused(tmp_path, gpt2_job):
    rows = read_report(gpt2_job, tmp_path)
    expected = count_gpt2_flops_per_sample(gpt2_job.get("model.gpt2")) * gpt2_job.batch_size
    # The padded vocabulary and the recomputed attention scores add about 1%.
    assert expected < sum(row["flops"] for row in rows) < 1.02 * expected
    counts = {row["name"]: row["count"] for row in rows}
    assert counts["cuDNN attentionForward"] == counts["cuDNN attentionBackward"] == 12
    assert counts["optimizer"] == 1


def test_report_covers_the_micro_batches_of_one_worker(tmp_path, gpt2_job):
    job = gpt2_job.with_settings({"replicas": 2, "training.microBatchSize": 4})
    (row,) = (row for row in read_report(job, tmp_path) if row["name"] == "cuDNN attentionForward")
    assert (row["shape"], row["count"]) == ("4x12x1024x64", 24)


def test_table_names_each_call_of_a_convolutional_network(tmp_path):
    text = run_lockstep("bench", "step", Job.load_example("fashion-resnet").save(tmp_path)).stdout
    for name in ("cuDNN convWgrad", "batchNormSums", "smallGemms", "Library calls"):
        assert name in text


def test_report_with_more_workers_than_samples_covers_one_sample(tmp_path, gpt2_job):
    job = gpt2_job.with_settings({"replicas": 32, "training.microBatchSize": 1})
    assert read_report(job, tmp_path)[0]["shape"] == "1x1024"


def test_a_command_job_is_rejected(tmp_path):
    completed = run_lockstep("bench", "step", make_command_job(["true"]).save(tmp_path))
    assert completed.returncode == 2
    assert "only a built-in model can be profiled" in completed.stderr
