"""The elastic training loop, on models whose state is more than dense fp32 weights."""

import json
import sys
from pathlib import Path

import pytest
import torch

from assertions import format_conditions, run_expecting_failure
from jobs import make_command_job
from programs import batch_statistics
from tests.harness.chaos import check_each_step_logged_once
from tests.harness.lockstep_process import run_to_completion

pytest.importorskip("torch.distributed.fsdp._fully_shard", reason="this PyTorch is too old")

SCRIPTS = Path(__file__).parent / "programs"
TIMEOUT_SECONDS = 300


def make_python_job(script, *arguments, **settings):
    return make_command_job([sys.executable, str(SCRIPTS / script), *map(str, arguments)], settings)


def test_stateful_model_is_bitwise_equal_after_kills_in_an_evaluation_and_an_export(tmp_path):
    # minReplicas defaults to `replicas`, so each kill forces a state transfer to a new worker.
    job = make_python_job("stateful_model.py", "faults", replicas=2)
    output = run_to_completion(job, tmp_path, timeout=TIMEOUT_SECONDS)
    job = make_python_job("stateful_model.py", "no-faults", replicas=1)
    fault_free = run_to_completion(job, tmp_path / "fault-free", timeout=TIMEOUT_SECONDS)

    assert len(list(tmp_path.glob("killed-in-*"))) == 2
    assert "from the checkpoint" not in (output.path / "job.log").read_text()
    check_each_step_logged_once(output, 12)
    for name in ("model.safetensors", "export-4.json", "export-8.json", "export-12.json"):
        assert (output.path / name).read_bytes() == (fault_free.path / name).read_bytes(), name
    status = output.read_status()
    assert (status["step"], status["totalSteps"]) == (12, 12)


def train_batch_statistics_reference():
    """Trains in one process, with gradient accumulation. Returns the model and its final loss."""
    model, optimizer, scheduler, samples, eval_samples = batch_statistics.make_training_state()
    batches = samples.split(batch_statistics.GLOBAL_BATCH_SIZE)
    for step in range(1, batch_statistics.STOP_STEP + 1):
        batch = batches[(step - 1) % len(batches)]
        optimizer.zero_grad()
        for micro_batch in batch.split(6) if len(batch) == 12 else [batch]:
            loss = batch_statistics.compute_loss(model.train(), micro_batch)
            (loss * len(micro_batch) / len(batch)).backward()
        optimizer.step()
        eval_loss = batch_statistics.compute_loss(model.eval(), eval_samples).item()
        if step % batch_statistics.EVAL_EVERY_STEPS == 0:
            scheduler.step(eval_loss)
    return model, eval_loss


def test_batch_norm_evaluation_and_early_exit_match_one_process(tmp_path):
    # The script's rank 0 spends more than the stall timeout in one call of after_step.
    job = make_python_job(
        "batch_statistics.py", 7, backoffLimit=0, sync={"stallTimeoutSeconds": 5, "backend": "gloo"}
    )
    output = run_to_completion(job, tmp_path, timeout=TIMEOUT_SECONDS)

    model, eval_loss = train_batch_statistics_reference()
    expected = {k: v for k, v in model.state_dict().items() if not k.endswith("_extra_state")}
    actual = {name: torch.from_numpy(value) for name, value in output.read_weights().items()}
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    check_each_step_logged_once(output, batch_statistics.STOP_STEP)
    assert len(output.read_generations()) == 1
    status = output.read_status()
    assert status["validation"] == {"loss": pytest.approx(eval_loss, rel=1e-4), "samples": 15}
    for worker in status["workers"]:
        min_seconds = worker["samples"] * batch_statistics.SAMPLE_LOAD_SECONDS
        assert worker["seconds"]["data"] >= 0.8 * min_seconds > 0


def test_batches_are_split_freely_until_the_model_uses_random_numbers(tmp_path):
    outputs = [
        run_to_completion(
            make_python_job("late_dropout.py", replicas=count, backoffLimit=0),
            tmp_path / str(count),
            timeout=TIMEOUT_SECONDS,
        )
        for count in (1, 2)
    ]
    check_each_step_logged_once(outputs[1], 8)
    result = torch.load(outputs[1].path / "result.pt")
    assert list(result["batch_sizes"].values()) == [8, 4, 4, 4, 8, 8, 8, 8]
    assert "1 of 2 workers are idle" in (tmp_path / "2/run.log").read_text()
    assert 2**12 <= result["scale"] < 2**18
    expected_losses, losses = ([r.loss for r in output.read_records()] for output in outputs)
    assert losses == pytest.approx(expected_losses, rel=5e-3)


def write_settings(directory, **changes):
    settings = {"steps": 4, "lr": 0.1, "activation": "Tanh", "global_batch_size": 4}
    (directory / "settings.json").write_text(json.dumps(settings | changes))


def test_rerun_is_rejected_unless_only_its_length_has_changed(tmp_path):
    job = make_python_job("configurable.py", replicas=1)
    write_settings(tmp_path)
    run_to_completion(job, tmp_path)
    for changes, messages in [
        (
            {"lr": 0.5, "activation": "ReLU"},
            ["lr is 0.5, but the job has trained with 0.1", "model.1 is ReLU, but"],
        ),
        ({"outlier": 1}, ["the dataset has other samples"]),
    ]:
        write_settings(tmp_path, steps=8, **changes)
        run = run_expecting_failure(job, tmp_path, status=1)
        assert all(message in run.log for message in messages), run.log

    # The script checks that the schedule now spans 8 steps.
    write_settings(tmp_path, steps=8)
    check_each_step_logged_once(run_to_completion(job, tmp_path), 8)


def test_state_that_would_not_load_fails_the_job_at_the_first_step(tmp_path):
    write_settings(tmp_path, steps=3, saves_itself=True)
    run = run_expecting_failure(make_python_job("configurable.py", replicas=1), tmp_path, status=1)
    conditions = format_conditions(run.output.read_status())
    assert "the state of StepCounter holds __main__.StepCounter" in conditions
    assert len(run.output.read_records()) <= 1


def test_local_sgd_rolls_back_the_scheduler_and_steps_it_on_idle_workers(tmp_path):
    # An epoch's last batch has one sample. The script checks its scheduler at every step.
    write_settings(tmp_path, steps=12, kill_at=7, sample_count=9)
    job = make_python_job("configurable.py", sync={"strategy": "localSgd", "every": 4})
    output = run_to_completion(job, tmp_path, timeout=TIMEOUT_SECONDS)
    assert "AssertionError" not in (tmp_path / "run.log").read_text()
    assert "2 workers from step 4" in (output.path / "job.log").read_text()
    check_each_step_logged_once(output, 12)


def test_only_worker_is_replaced_when_it_hangs_and_its_python_stack_is_logged(tmp_path):
    write_settings(tmp_path, hang_at=2)
    job = make_python_job("configurable.py", replicas=1, sync={"stallTimeoutSeconds": 4})
    run_to_completion(job, tmp_path, timeout=TIMEOUT_SECONDS)
    log = (tmp_path / "run.log").read_text()
    assert "has stayed inside one step for 4" in log
    assert "in compute_loss" in log


@pytest.mark.parametrize(("strategy", "method"), [("async", "topK"), ("diloco", "none")])
def test_resumed_script_equals_an_uninterrupted_one(tmp_path, strategy, method):
    sync = {"strategy": strategy, "compression": {"method": method, "minBytes": 1000}}
    sync |= {"every": 2} if strategy == "diloco" else {}

    def train(directory, step_count, stop_step=0):
        variables = {"STEP_COUNT": step_count, "STOP_STEP": stop_step}
        env = [{"name": name, "value": str(value)} for name, value in variables.items()]
        job = make_python_job("rank_state.py", sync=sync, env=env)
        return run_to_completion(job, directory, timeout=TIMEOUT_SECONDS)

    assert train(tmp_path, 9, 4).read_status()["step"] == 4
    resumed, expected = train(tmp_path, 10), train(tmp_path / "expected", 10)
    check_each_step_logged_once(resumed, 10)
    assert resumed.model_file.read_bytes() == expected.model_file.read_bytes()


class EmptyStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dataset": EmptyStream()}, "IterableDataset is not supported"),
        ({"epochs": 1}, "set one of epochs and steps"),
        ({"micro_batch_size": 0}, "micro_batch_size must be >= 1, got 0"),
        ({"reproducible": True}, "needs a micro_batch_size"),
        ({"eval_every_steps": 2}, "need an eval_dataset"),
        ({}, "runs as a job's command"),
    ],
)
def test_invalid_arguments_are_rejected_by_name(arguments, message):
    import lockstep.torch

    model = torch.nn.Linear(1, 1)
    defaults = {"dataset": torch.ones(4, 1), "loss": None, "global_batch_size": 2, "steps": 1}
    with pytest.raises((TypeError, ValueError), match=message):
        lockstep.torch.train(model, torch.optim.SGD(model.parameters()), **defaults | arguments)
