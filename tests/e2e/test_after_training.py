"""The code that follows `lockstep.torch.train` runs to its end on every rank, or is retried."""

import sys

from jobs import make_command_job
from tests.harness.lockstep_process import LockstepService

# After training, rank 0 writes its weights to <pid>.weights, so that the test can find and kill it.
# It then waits for the file `continue` before it writes them to `exported`.
SCRIPT = """\
import os, pathlib, time, torch, lockstep.torch
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
rank = lockstep.torch.train(
    model, optimizer, torch.randn(8, 2), lambda model, batch: model(batch).square().mean(),
    global_batch_size=4, steps=3,
)
output = pathlib.Path(os.environ["LOCKSTEP_OUTPUT_DIR"])
if rank == 0:
    (output / f"{os.getpid()}.weights").write_text(str(model.weight.tolist()))
    while not (output / "continue").exists():
        time.sleep(0.05)
    (output / "exported").write_text(str(model.weight.tolist()))
"""


def test_script_is_retried_when_rank_0_or_its_pod_is_killed_after_training(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    job = make_command_job([sys.executable, str(tmp_path / "train.py")], {"minReplicas": 1})
    with LockstepService(job, tmp_path) as service:
        weights_by_pid = {}

        def find_waiting_rank_0():
            for process in service.get_workers():
                file = service.output.path / f"{process.pid}.weights"
                if process.pid not in weights_by_pid and file.exists() and file.read_text():
                    weights_by_pid[process.pid] = file.read_text()
                    return process
            return None

        service.wait_for(find_waiting_rank_0, "the end of training", 180).parent().kill()
        service.wait_for(find_waiting_rank_0, "the first retry", 180).kill()
        (service.output.path / "continue").touch()
        status = service.wait_for_phase("Succeeded", 180)
    assert set(weights_by_pid.values()) == {(service.output.path / "exported").read_text()}
    assert status["restarts"] == 2
