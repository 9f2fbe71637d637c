"""A job that cannot run is rejected when it is submitted, before any file is uploaded."""

import re

import numpy as np
import pytest
import yaml

from jobs import make_long_job, make_small_job, save_array
from service_fixture import ServiceFixture
from tests.harness import REPOSITORY
from tests.harness.job import Job


@pytest.mark.parametrize("flags", [[], ["--upload"]], ids=["paths", "upload"])
def test_checkpoints_must_fit_into_the_quota(tmp_path, flags):
    job = make_long_job(tmp_path, {"suspend": True})
    with ServiceFixture(tmp_path, "--namespace-cap=3MB") as server:
        message = server.submit(job, *flags, status=2).stderr
        assert "4 checkpoints of 869.4 kB" in message
        assert "storage quota of 3.0 MB" in message
        assert not list(server.state.glob("*/default/*"))
        server.submit(job.with_settings({"checkpoint.keep": 1}), *flags)


def test_rejected_job_uploads_nothing(tmp_path):
    job = make_small_job(tmp_path, {"suspend": True})
    with ServiceFixture(tmp_path, "--max-workers=2") as server:
        server.submit(job)
        assert "already exists" in server.submit(job, "--upload", status=2).stderr
        large_job = job.with_name("large").with_settings({"replicas": 3})
        assert "--max-workers" in server.submit(large_job, "--upload", status=2).stderr
        assert not (server.state / "uploads").exists()


def test_chart_defaults_hold_gpt2_124m(tmp_path):
    storage = yaml.safe_load((REPOSITORY / "helm/lockstep/values.yaml").read_text())["storage"]
    quota_gib, volume_gib = (
        int(re.fullmatch(r"(\d+)GiB?", storage[key])[1]) for key in ("namespaceCap", "size")
    )
    assert quota_gib < volume_gib
    tokens = save_array(tmp_path, "tokens", np.zeros(5000, np.uint16))
    job = Job.load(REPOSITORY / "loadtest/gpt2-124m.yaml", {"data.train.tokens": tokens})
    with ServiceFixture(tmp_path, "--namespace-cap=1GB") as server:
        message = server.submit(job, "--upload", status=2).stderr
    required_gb = float(re.search(r"needs ([\d.]+) GB of storage for 4 checkpoints", message)[1])
    # The quota also has capacity for the pretrained weights and for a gigabyte of tokens.
    assert 5.9 < required_gb < quota_gib * 2**30 / 1e9 - 1.5
