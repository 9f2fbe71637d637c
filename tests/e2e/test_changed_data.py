"""A job trains only on the data that it validated at startup, even if the files change later."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from assertions import assert_matches_fault_free_run, finish_and_verify_job
from jobs import CLASS_COUNT, make_long_job
from tests.harness.lockstep_process import LockstepRun, LockstepService, run_to_completion


def overwrite_labels(file):
    labels = np.load(file)
    with file.open("r+b") as stream:
        stream.seek(-labels.nbytes, os.SEEK_END)
        stream.write(((labels + 1) % CLASS_COUNT).tobytes())


@pytest.mark.parametrize(
    "change",
    [overwrite_labels, lambda file: os.truncate(file, file.stat().st_size - 8)],
    ids=["overwritten", "truncated"],
)
def test_changed_file_fails_the_job_before_a_step_uses_it(tmp_path, change):
    job = make_long_job(tmp_path, {"replicas": 2, "checkpoint.everySeconds": 0.05})
    file = Path(job.get("data.train.labels"))
    content = file.read_bytes()
    with LockstepRun(job, tmp_path) as run:
        run.wait_for_steps(2)
        change(file)
        assert run.wait() == 1
    condition = run.output.read_status()["conditions"][0]
    assert (condition["reason"], str(file) in condition["message"]) == ("InputRejected", True)
    file.write_bytes(content)
    steps = run.output.read_last_record().step + 10
    output = run_to_completion(job, tmp_path, "--set", f"training.steps={steps}")
    assert_matches_fault_free_run(job, steps, output, tmp_path)


def test_file_that_is_touched_or_replaced_by_a_rename_does_not_stop_the_job(tmp_path):
    job = make_long_job(tmp_path, {"replicas": 1})
    file, moved = Path(job.get("data.train.labels")), tmp_path / "moved.npy"
    with LockstepService(job, tmp_path) as service:
        service.wait_for_steps()
        file.touch()
        file.rename(moved)
        overwrite_labels(shutil.copy(moved, file))
        service.wait_for_steps()
        moved.rename(file)
        finish_and_verify_job(service, job, tmp_path)
