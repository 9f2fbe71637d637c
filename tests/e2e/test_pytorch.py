"""PyTorch scripts: unmodified, on the `lockstep` backend, and on the elastic training loop."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from assertions import run_expecting_failure
from jobs import DEVICE, make_command_job
from programs import elastic_loop
from tests.harness.chaos import check_each_step_logged_once
from tests.harness.launch import make_torchrun_command
from tests.harness.lockstep_process import LockstepRun, LockstepService, run_to_completion
from tests.harness.network import SERVICE_ADDRESS, pod_network
from tests.harness.weights import MAX_RELATIVE_ERROR, compute_relative_error

pytest.importorskip("torch.distributed.fsdp._fully_shard", reason="this PyTorch is too old")

SCRIPTS = Path(__file__).parent / "programs"
# PyTorch cannot use the fake GPU.
TENSOR_DEVICE = "cuda" if DEVICE == "cuda" else "cpu"


def make_python_job(script, *arguments, **settings):
    return make_command_job([sys.executable, str(SCRIPTS / script), *map(str, arguments)], settings)


def make_elastic_loop_job(options, **settings):
    return make_python_job(
        "elastic_loop.py", json.dumps({"device": TENSOR_DEVICE, **options}), **settings
    )


def test_trainer_and_lightning_match_their_results_under_torchrun(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    script = SCRIPTS / "frameworks.py"
    subprocess.run(
        [*make_torchrun_command(2), script, tmp_path / "torchrun", "one-node"],
        check=True,
        timeout=300,
    )
    run_to_completion(
        make_python_job(script, tmp_path / "lockstep", "two-nodes"), tmp_path, timeout=300
    )
    actual, expected = (
        torch.load(tmp_path / launcher / "weights.pt") for launcher in ("lockstep", "torchrun")
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_backend_matches_gloo_under_torchrun_in_a_command_job(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("TENSOR_DEVICE", TENSOR_DEVICE)
    workers = 1 if TENSOR_DEVICE == "cuda" else 3  # NCCL allows only one rank per GPU.
    command = [sys.executable, "-m", "torch.distributed.run", str(SCRIPTS / "compare_with_gloo.py")]
    job = make_command_job(command, {"replicas": 1, "workersPerPod": workers, "backoffLimit": 0})
    with LockstepRun(job, tmp_path) as run:
        run.wait_for_success(timeout=300)
    assert run.log.count("agrees with Gloo") == workers
    if workers > 1:
        byte_counts = [
            worker["communication"]["bytes"] for worker in run.output.read_status()["workers"]
        ]
        assert len(byte_counts) == workers
        assert min(byte_counts) > 1e6


def test_backend_matches_gloo_between_hosts(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth0")
    job = make_python_job("compare_with_gloo.py", backoffLimit=0)
    with (
        pod_network(tmp_path) as network,
        LockstepService(job, tmp_path, SERVICE_ADDRESS, network.pod_wrapper) as service,
    ):
        assert service.wait_for_phase("Succeeded", timeout=300)["communication"]["bytes"] > 1e6


def train_reference(options):
    """Trains in a single PyTorch process. Returns the initial weights, final weights and losses."""
    model, optimizer, texts, scheduler = elastic_loop.make_training_state(options)

    def get_weights():
        return {name: value.numpy().copy() for name, value in model.state_dict().items()}

    initial, losses, size = get_weights(), [], elastic_loop.BATCH_SIZE
    batches = [texts[first : first + size] for first in range(0, len(texts), size)]
    for step in range(options["steps"]):
        optimizer.zero_grad()
        loss = elastic_loop.compute_loss(model, elastic_loop.collate(batches[step % len(batches)]))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    return initial, get_weights(), losses


def assert_matches_single_process(options, output):
    initial, expected, losses = train_reference(options)
    assert (
        compute_relative_error(output.read_weights(), expected=expected, initial=initial)
        < MAX_RELATIVE_ERROR
    )
    assert [record.loss for record in output.read_records()] == pytest.approx(losses, rel=1e-3)
    assert (output.path / "written-after-train").exists()


def run_with_resizes_and_kill(job, directory):
    """Scales from one worker to three, kills one, scales to two, and waits for success."""
    with LockstepService(job, directory) as service:
        service.wait_for_steps(1)
        first = service.get_worker(0)
        service.patch(replicas=3)
        generation = service.wait_for_steps(3).generation
        first.kill()
        service.wait_for_steps(2, after_generation=generation)
        service.patch(replicas=2)
        (directory / "unthrottle").touch()
        service.wait_for_phase("Succeeded")
    assert "from the checkpoint" not in (service.output.path / "job.log").read_text()
    return service.output


def test_transformers_model_matches_one_process_through_kills_and_resizes(tmp_path):
    options = {"steps": 500, "unthrottle_file": str(tmp_path / "unthrottle")}
    output = run_with_resizes_and_kill(
        make_elastic_loop_job(options, replicas=1, minReplicas=1), tmp_path
    )
    assert_matches_single_process(options, output)


def test_reproducible_loop_is_bitwise_equal_with_dropout(tmp_path):
    options = {
        "steps": 500,
        "reproducible": True,
        "dropout": 0.1,
        "unthrottle_file": str(tmp_path / "unthrottle"),
    }
    job = make_elastic_loop_job(options, replicas=1, minReplicas=1)
    output = run_with_resizes_and_kill(job, tmp_path)
    check_each_step_logged_once(output, 500)
    fault_free = run_to_completion(job, tmp_path / "alone")
    assert output.model_file.read_bytes() == fault_free.model_file.read_bytes()


def test_elastic_loop_resumes_from_its_checkpoint_on_another_backend(tmp_path):
    options = {
        "use_bigram_model": True,
        "steps": 300,
        "unthrottle_file": str(tmp_path / "unthrottle"),
    }
    with LockstepRun(make_elastic_loop_job(options, replicas=1, workersPerPod=2), tmp_path) as run:
        run.wait_for_steps(2)
        run.interrupt()
        assert run.wait() == 130
    (tmp_path / "unthrottle").touch()
    output = run_to_completion(
        make_elastic_loop_job(options, replicas=1, workersPerPod=2, sync={"backend": "gloo"}),
        tmp_path,
    )
    assert "from the checkpoint of step" in (output.path / "job.log").read_text()
    assert_matches_single_process(options, output)


@pytest.mark.skipif(TENSOR_DEVICE == "cuda", reason="local steps need the CPU")
@pytest.mark.parametrize(
    "sync",
    [
        {"strategy": "async", "compression": {"method": "powerSgd"}},
        {"strategy": "diloco", "compression": {"method": "int8"}},
    ],
    ids=str,
)
def test_elastic_loop_supports_strategies_and_codecs(tmp_path, sync):
    options = {"use_bigram_model": True, "steps": 100}
    output = run_to_completion(make_elastic_loop_job(options, sync=sync), tmp_path)
    first, *_, last = (record.loss for record in output.read_records()[::5])
    assert last < first - 0.1
    assert output.read_status()["communication"]["compressionRatio"] > 2


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("raise_at", "ArithmeticError: injected failure"), ("add_at", "was unfrozen or added")],
)
def test_exception_in_the_elastic_loop_is_in_the_status(tmp_path, fault, cause):
    job = make_elastic_loop_job(
        {"use_bigram_model": True, "steps": 9, fault: 4}, replicas=1, backoffLimit=0
    )
    message = run_expecting_failure(job, tmp_path, status=1).output.read_status()["conditions"][0][
        "message"
    ]
    assert cause in message


def test_elastic_loop_rejects_a_changed_batch_size_on_resume(tmp_path):
    script = (
        "import lockstep.torch, torch\n"
        "model = torch.nn.Linear(1, 1)\n"
        "lockstep.torch.train(model, torch.optim.SGD(model.parameters()), torch.ones(8, 1),\n"
        "    lambda model, batch: model(batch).mean(), global_batch_size={}, steps=3)\n"
    )
    job = make_command_job([sys.executable, "train.py"], {"replicas": 1, "backoffLimit": 0})
    (tmp_path / "train.py").write_text(script.format(2))
    run_to_completion(job, tmp_path)
    (tmp_path / "train.py").write_text(script.format(4))
    log = run_expecting_failure(job, tmp_path, status=1).log
    assert "global_batch_size is 4, but the job has trained with 2" in log
