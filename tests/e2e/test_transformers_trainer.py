"""Compares lockstep.transformers.Trainer with transformers.Trainer running in one process."""

import json
import sys

import pytest
import torch

from jobs import make_command_job
from tests.harness.chaos import check_each_step_logged_once
from tests.harness.lockstep_process import LockstepService

TIMEOUT_SECONDS = 300


def test_trainer_matches_the_stock_class_through_a_resize_and_a_kill_of_rank_zero(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    from programs import llama_trainer

    command = [sys.executable, llama_trainer.__file__]
    job = make_command_job(command, {"replicas": 2, "workingDir": str(tmp_path)})
    with LockstepService(job, tmp_path) as service:
        # The job starts with 2 workers that each accumulate 2 batches, so `stock` accumulates 4.
        stock = llama_trainer.make_trainer(transformers.Trainer, str(tmp_path / "stock"), 4)
        stock.train()
        service.wait_for_record(lambda record: record.step > 0, "a step", TIMEOUT_SECONDS)
        service.patch(replicas=3, minReplicas=3)
        (tmp_path / "resized").touch()
        service.wait_for_phase("Succeeded", TIMEOUT_SECONDS)
    output = service.output

    step_count = stock.state.global_step
    assert llama_trainer.KILL_STEP < step_count < stock.state.max_steps
    assert (tmp_path / "killed").exists()
    check_each_step_logged_once(output, step_count)
    assert {workers for _, workers in output.read_generations()} == {2, 3}
    assert "from the checkpoint" not in (output.path / "job.log").read_text()

    def drop_timings(entry):
        return {k: v for k, v in entry.items() if not k.endswith(("runtime", "per_second"))}

    history = json.loads((output.path / "history.json").read_text())
    for entry, expected in zip(history, stock.state.log_history, strict=True):
        assert drop_timings(entry) == pytest.approx(drop_timings(expected), rel=1e-3)
    saved_files = [
        sorted(file.relative_to(directory) for file in directory.rglob("*"))
        for directory in (output.path / "trainer", tmp_path / "stock")
    ]
    assert saved_files[0] == saved_files[1]
    saved_model = transformers.AutoModelForCausalLM.from_pretrained(output.path)
    torch.testing.assert_close(
        saved_model.state_dict(), stock.model.state_dict(), rtol=0, atol=1e-4
    )
