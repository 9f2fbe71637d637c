"""Results, checkpoints, and a second run in the same output directory."""

import contextlib
import json
import os
import shutil
import signal
from html.parser import HTMLParser
from pathlib import Path
from urllib.error import HTTPError

import numpy as np
import pytest

import oracle
from assertions import (
    assert_matches_fault_free_run,
    read_all_files,
    run_and_interrupt,
    run_expecting_failure,
    run_lockstep,
)
from jobs import make_long_job, make_samples, make_small_job, save_samples, with_initial_weights
from tests.harness.chaos import check_each_step_logged_once
from tests.harness.lockstep_process import LockstepRun, LockstepService, run_to_completion
from tests.harness.processes import wait_until
from tests.harness.weights import MAX_RELATIVE_ERROR


def test_status_and_log_of_a_finished_job(tmp_path):
    output = run_to_completion(make_small_job(tmp_path, {"training.logEvery": 7}), tmp_path)
    records, status = output.read_records(), output.read_status()
    assert [record.step for record in records] == [7, 14, 21, 28, 30]
    assert [record.time for record in records] == sorted(record.time for record in records)
    assert (status["phase"], status["step"], status["totalSteps"]) == ("Succeeded", 30, 30)
    assert status["loss"] == pytest.approx(records[-1].loss)
    assert status["communication"]["operations"] >= 30
    assert status["communication"]["bytes"] > 0
    assert {tensor.dtype for tensor in output.read_weights().values()} == {np.dtype(np.float32)}


@pytest.mark.parametrize(("before", "after"), [(3, 1), (1, 5), (2, 3)])
def test_resume_at_another_worker_count(tmp_path, before, after):
    job = with_initial_weights(make_small_job(tmp_path), tmp_path)
    run_to_completion(job, tmp_path, "--replicas", str(before), "--set", "training.steps=13")
    output = run_to_completion(
        job, tmp_path, "--replicas", str(after), "--set", "sync.backend=gloo"
    )
    assert oracle.train(job).compute_relative_error(output) < MAX_RELATIVE_ERROR
    check_each_step_logged_once(output, 30)
    assert [record.workers for record in output.read_records()] == [before] * 13 + [after] * 17


def test_rerunning_a_finished_job_changes_nothing(tmp_path):
    job = make_small_job(tmp_path)
    output = run_to_completion(job, tmp_path)
    before = (output.model_file.read_bytes(), output.read_records())
    run_to_completion(job, tmp_path)
    assert (output.model_file.read_bytes(), output.read_records()) == before


def test_ctrl_c_checkpoints_and_the_same_command_resumes(tmp_path):
    job = make_long_job(tmp_path)
    output = run_and_interrupt(job, tmp_path)
    status, records = output.read_status(), output.read_records()
    assert status["phase"] == "Suspended"
    assert records[-1].step == status["step"]
    assert f"step-{status['step']:09}-" in output.list_checkpoints()[-1].name
    steps = status["step"] + 50
    run_to_completion(job, tmp_path, "--replicas", "2", "--set", f"training.steps={steps}")
    assert output.read_records()[: len(records)] == records
    assert_matches_fault_free_run(job, steps, output, tmp_path)


def change_learning_rate(job, directory):
    return job.with_settings({"optimizer.learningRate": 0.5}), "spec.optimizer.learningRate"


def change_batch_size(job, directory):
    return job.with_settings({"training.globalBatchSize": 24}), "spec.training.globalBatchSize"


def change_one_input(job, directory):
    inputs, labels = make_samples()
    inputs[50, 10] += 1
    save_samples(directory, inputs, labels)
    return job, "spec.data.train.inputs"


def change_initial_weights(job, directory):
    with_initial_weights(job.with_settings({"model.weights": None, "training.seed": 1}), directory)
    return job, "spec.model.weights"


@pytest.mark.parametrize(
    "change", [change_learning_rate, change_batch_size, change_one_input, change_initial_weights]
)
def test_changed_job_is_rejected_and_nothing_is_overwritten(tmp_path, change):
    job = with_initial_weights(make_small_job(tmp_path), tmp_path)
    output = run_to_completion(job, tmp_path)
    before = read_all_files(output.path)
    changed, field = change(job, tmp_path)
    log = run_expecting_failure(changed, tmp_path, status=2).log
    assert field in log
    assert "--fresh" in log
    assert read_all_files(output.path) == before


def test_the_same_data_at_another_path_resumes(tmp_path):
    output = run_to_completion(make_small_job(tmp_path / "old", {"training.steps": 10}), tmp_path)
    records = output.read_records()
    shutil.rmtree(tmp_path / "old")
    run_to_completion(make_small_job(tmp_path / "new"), tmp_path)
    assert output.read_records()[:10] == records
    check_each_step_logged_once(output, 30)


def test_fresh_archives_the_old_directory(tmp_path):
    job = make_small_job(tmp_path)
    output = run_to_completion(job, tmp_path)
    before = read_all_files(output.path)
    run_to_completion(
        job.with_settings({"training.seed": 1, "training.steps": 5}), tmp_path, "--fresh"
    )
    check_each_step_logged_once(output, 5)
    others = [
        directory
        for directory in tmp_path.iterdir()
        if directory.is_dir() and directory != output.path
    ]
    assert [read_all_files(directory) for directory in others] == [before]


def test_directory_in_use_is_rejected(tmp_path):
    job = make_long_job(tmp_path)
    with LockstepRun(job, tmp_path) as first:
        generation = first.wait_for_steps(3).generation
        (tmp_path / "second").mkdir()
        (tmp_path / "second" / "output").symlink_to(first.output.path)
        run_expecting_failure(job, tmp_path / "second", status=2)
        assert first.wait_for_steps(3).generation == generation


def test_checkpoints_start_at_step_0(tmp_path):
    with LockstepRun(make_long_job(tmp_path), tmp_path) as run:
        first = run.wait_for(run.output.list_checkpoints, "a checkpoint")[0]
    assert first.name.startswith("step-000000000-")


def test_only_the_newest_checkpoints_are_kept(tmp_path):
    job = make_long_job(tmp_path, {"checkpoint": {"everySeconds": 0.05, "keep": 2}})
    seen = set()
    with LockstepRun(job, tmp_path) as run:
        run.wait_for(
            lambda: seen.update(run.output.list_checkpoints()) or len(seen) > 4, "checkpoints"
        )
        run.interrupt()
        run.wait()
    kept = run.output.list_checkpoints()
    assert kept == sorted({*seen, *kept})[-2:]


def flip_bit(content):
    return content[:-100] + bytes([content[-100] ^ 1]) + content[-99:]


def truncate(content):
    return content[: len(content) // 2]


@pytest.mark.parametrize("corrupt", [flip_bit, truncate])
def test_corrupt_checkpoint_is_skipped(tmp_path, corrupt):
    job = make_long_job(tmp_path)
    run_to_completion(job, tmp_path, "--set", "training.steps=20")
    output = run_to_completion(job, tmp_path, "--set", "training.steps=40")
    first_twenty = output.read_records()[:20]
    newest = output.list_checkpoints()[-1]
    newest.write_bytes(corrupt(newest.read_bytes()))
    with LockstepRun(job, tmp_path, "--set", "training.steps=60") as run:
        run.wait_for_success()
    assert newest.name in run.log
    assert output.read_records()[:20] == first_twenty
    assert_matches_fault_free_run(job, 60, output, tmp_path)


def get_failure(output):
    condition = output.read_status()["conditions"][0]
    return condition["reason"], condition["message"]


@pytest.mark.parametrize(
    "destroy",
    [lambda file: file.write_bytes(flip_bit(file.read_bytes())), Path.unlink],
    ids=["corrupt", "deleted"],
)
def test_job_without_a_valid_checkpoint_does_not_start_from_step_0(tmp_path, destroy):
    job = make_small_job(tmp_path)
    output = run_to_completion(job, tmp_path, "--set", "training.steps=10")
    output.model_file.unlink()
    records = output.read_records()
    for checkpoint in output.list_checkpoints():
        destroy(checkpoint)
    for _ in range(2):
        run_expecting_failure(job, tmp_path, status=1)
        reason, message = get_failure(output)
        assert (reason, "--fresh" in message) == ("DataLoss", True)
        assert (output.read_records(), output.list_checkpoints()) == (records, [])
    check_each_step_logged_once(run_to_completion(job, tmp_path, "--fresh"), 30)


def test_unreadable_checkpoints_are_kept_and_the_job_resumes_once_they_are_readable(tmp_path):
    job = make_small_job(tmp_path)
    output = run_to_completion(job, tmp_path, "--set", "training.steps=10")
    checkpoints = output.list_checkpoints()
    for checkpoint in checkpoints:
        checkpoint.chmod(0)
    drop_capabilities = ("setpriv", "--bounding-set=-dac_override,-dac_read_search")
    prefix = drop_capabilities if os.geteuid() == 0 else ()
    run = run_expecting_failure(job, tmp_path, status=1, prefix=prefix)
    assert "Permission denied" in run.log
    assert output.list_checkpoints() == checkpoints
    for checkpoint in checkpoints:
        checkpoint.chmod(0o600)
    check_each_step_logged_once(run_to_completion(job, tmp_path), 30)


def test_job_that_cannot_write_its_first_checkpoint_reports_that_and_starts_again(tmp_path):
    job = make_long_job(tmp_path, {"replicas": 1, "training.steps": 20})
    # The limit allows the gradient's shared-memory file, but not a checkpoint.
    limit_file_size = ["prlimit", "--fsize=700000"]
    run = run_expecting_failure(job, tmp_path, status=1, prefix=limit_file_size)
    reason, message = get_failure(run.output)
    assert (reason, "File too large" in message) == ("ResourceExhausted", True)
    assert_matches_fault_free_run(job, 20, run_to_completion(job, tmp_path), tmp_path)


def test_job_that_passes_its_lowered_step_count_does_not_succeed(tmp_path):
    job = make_long_job(tmp_path, {"replicas": 1, "sync.heartbeatTimeoutSeconds": 60})
    with LockstepService(job, tmp_path) as service:

        def try_to_end_at_the_reported_step():
            with contextlib.suppress(HTTPError):  # status.json may lag behind the job's step.
                return service.patch(training={"steps": service.output.read_status()["step"]})

        service.wait_for_steps()
        worker = service.get_worker(0)
        worker.suspend()
        service.wait_for(try_to_end_at_the_reported_step, "the patch to be accepted")
        worker.resume()
        wait_until(lambda: service.output.read_status()["phase"] != "Running", "the job to end")
        status = service.output.read_status()
        assert (status["phase"], service.output.model_file.exists()) == ("Failed", False)
        assert f"set steps to at least {status['step']} " in get_failure(service.output)[1]
        service.patch(training={"steps": status["step"]})
        wait_until(lambda: service.output.read_status()["phase"] == "Succeeded", "success")
    assert_matches_fault_free_run(job, status["step"], service.output, tmp_path)


def test_extended_job_has_no_model_until_it_finishes(tmp_path):
    job = make_long_job(tmp_path, {"replicas": 1})
    output = run_to_completion(job, tmp_path, "--set", "training.steps=10")
    model, previous = output.model_file.read_bytes(), output.path / "previous-model.safetensors"
    step = run_and_interrupt(job, tmp_path).read_status()["step"]
    assert not output.model_file.exists()
    assert previous.read_bytes() == model
    run_to_completion(job, tmp_path, "--set", f"training.steps={step}")
    assert (output.model_file.exists(), previous.exists()) == (True, False)


class ReportParser(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.references = set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.references += [value for name, value in attributes if name in ("src", "href")]


def test_report_is_self_contained_and_shows_a_failure(tmp_path):
    with LockstepRun(make_long_job(tmp_path), tmp_path) as run:
        generation = run.wait_for_steps(3).generation
        run.get_worker(1).kill()
        run.wait_for_steps(3, after_generation=generation)
        run.interrupt()
        run.wait()
    text = (run.output.path / "report.html").read_text()
    page = ReportParser(text)
    assert "svg" in page.tags
    assert all(reference.startswith(("#", "data:")) for reference in page.references)
    for word in ("loss", "samples", "data", "compute", "wait", "update", "kill"):
        assert word in text.lower()


def test_model_without_checkpoints_is_not_overwritten(tmp_path):
    job = make_small_job(tmp_path)
    output = run_to_completion(job, tmp_path)
    shutil.rmtree(output.path / "checkpoints")
    before = read_all_files(output.path)
    assert "--fresh" in run_expecting_failure(job, tmp_path, status=2).log
    assert read_all_files(output.path) == before


def test_resume_tolerates_an_edited_log_and_keeps_the_micro_batch_size(tmp_path):
    job = make_small_job(tmp_path)
    output = run_to_completion(job, tmp_path, "--set", "training.steps=10")
    with (output.path / "metrics.jsonl").open("a") as log:
        log.write("\n")
    run_to_completion(job, tmp_path, "--replicas", "1")
    assert len((output.path / "metrics.jsonl").read_text().split()) == 30
    stored = json.loads((output.path / "job.json").read_text())
    assert stored["job"]["spec"]["training"]["microBatchSize"] == 12


def test_job_survives_sighup_under_nohup_and_deleted_checkpoints(tmp_path):
    with LockstepRun(make_long_job(tmp_path), tmp_path, prefix=["nohup"]) as run:
        run.wait_for(run.output.list_checkpoints, "the first checkpoint")
        shutil.rmtree(run.output.path / "checkpoints")
        run.get_pods()[0].parent().send_signal(signal.SIGHUP)
        step = run.wait_for_steps().step
        run.interrupt()
        assert run.wait() == 130, run.log
        assert run.log.count("stopping") == 1
        assert run.output.list_checkpoints()[-1].name >= f"step-{step:09}"


def test_resume_from_continues_from_a_sibling_directory(tmp_path):
    def run(name, settings):
        job = make_small_job(tmp_path, {"replicas": 1, **settings})
        return run_lockstep("run", job.save(tmp_path), "--output", tmp_path / "runs" / name)

    assert run("first", {}).returncode == 0
    assert run("uninterrupted", {"training.steps": 40}).returncode == 0
    resumed_settings = {"resumeFrom": "first", "training.steps": 40}
    assert "checkpoint of step 30" in run("later", resumed_settings).stderr
    models = [
        (tmp_path / "runs" / name / "model.safetensors") for name in ("later", "uninterrupted")
    ]
    assert models[0].read_bytes() == models[1].read_bytes()

    for settings, expected_text in [
        ({"resumeFrom": "absent"}, "no job with this name has results"),
        ({"model.layers[0].units": 7}, "differs in spec.model.layers"),
        ({"optimizer": {"type": "sgd"}}, "differs in spec.optimizer"),
        ({"training.steps": 10}, "latest checkpoint is at step 30"),
    ]:
        rejected = run("rejected", {**resumed_settings, **settings})
        assert (rejected.returncode, expected_text in rejected.stderr) == (2, True), rejected.stderr
