"""At the same worker count, a resumed job equals an uninterrupted one with any sync settings."""

import numpy as np
import pytest

from jobs import CLASS_COUNT, make_layers, make_small_job
from tests.harness.chaos import check_each_step_logged_once
from tests.harness.lockstep_process import LockstepRun, LockstepService, run_to_completion


def make_sync_job(directory, strategy, method, settings=None):
    sync = {"strategy": strategy, "compression": {"method": method, "minBytes": 1000}}
    if strategy in ("localSgd", "diloco"):
        sync["every"] = 4
    layers = make_layers(67, "tanh", 41, "tanh", CLASS_COUNT)
    return make_small_job(directory, {"model.layers": layers, "sync": sync, **(settings or {})})


def assert_equals_uninterrupted_run(job, steps, output, directory):
    expected = run_to_completion(
        job.with_settings({"training.steps": steps}), directory / "expected"
    )
    check_each_step_logged_once(output, steps)
    np.testing.assert_equal(output.read_weights(), expected.read_weights())
    losses = [[record.loss for record in run.read_records()] for run in (output, expected)]
    assert losses[0] == losses[1]


@pytest.mark.parametrize(
    ("strategy", "method", "settings"),
    [
        ("allReduce", "powerSgd", {"replicas": 3, "sync.backend": "gloo"}),
        ("allReduce", "topK", {"replicas": 5, "pipelineStages": 2}),
        ("async", "randomK", {}),
        ("localSgd", "randomK", {}),
        ("diloco", "powerSgd", {}),
    ],
    ids=str,
)
def test_extended_job_equals_an_uninterrupted_one(tmp_path, strategy, method, settings):
    job = make_sync_job(tmp_path, strategy, method, settings)
    # localSgd and diloco synchronize every 4 steps, so the runs to steps 5 and 7 both end between
    # the synchronizations at steps 4 and 8.
    for steps in (5, 7, 14):
        output = run_to_completion(job, tmp_path, "--set", f"training.steps={steps}")
    assert_equals_uninterrupted_run(job, 14, output, tmp_path)


def test_partial_round_changes_neither_a_rerun_nor_a_resume_at_another_worker_count(tmp_path):
    job = make_sync_job(tmp_path, "diloco", "topK", {"training.steps": 6})
    model = run_to_completion(job, tmp_path).model_file.read_bytes()
    assert run_to_completion(job, tmp_path).model_file.read_bytes() == model
    output = run_to_completion(job, tmp_path, "--replicas", "3", "--set", "training.steps=12")
    check_each_step_logged_once(output, 12)


@pytest.mark.parametrize(("strategy", "method"), [("async", "powerSgd"), ("localSgd", "topK")])
def test_reconfigured_and_suspended_job_equals_an_uninterrupted_one(tmp_path, strategy, method):
    job = make_sync_job(tmp_path, strategy, method)
    with LockstepService(job.with_unlimited_steps(), tmp_path) as service:
        generation = service.wait_for_steps(2).generation
        service.patch(checkpoint={"keep": 2})
        service.wait_for_steps(2, after_generation=generation)
        steps = service.finish_job(10)
    assert_equals_uninterrupted_run(job, steps, service.output, tmp_path)


@pytest.mark.parametrize(("strategy", "method"), [("allReduce", "randomK"), ("diloco", "none")])
def test_periodic_checkpoint_resumes_exactly(tmp_path, strategy, method):
    job = make_sync_job(tmp_path, strategy, method, {"checkpoint.everySeconds": 0.05})
    with LockstepRun(job.with_unlimited_steps(), tmp_path) as run:
        run.wait_for(lambda: len(run.output.list_checkpoints()) > 1, "a periodic checkpoint")
        run.kill_all()
    steps = run.output.read_last_record().step + 10
    output = run_to_completion(job, tmp_path, "--set", f"training.steps={steps}")
    assert_equals_uninterrupted_run(job, steps, output, tmp_path)
