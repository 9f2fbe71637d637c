"""`spec.launch` and `spec.env`: a job's ranks form one process group and get their environment."""

import json
import sys
from pathlib import Path

import pytest

from assertions import run_expecting_failure, run_lockstep
from jobs import make_command_job, make_long_job
from service_fixture import ServiceFixture, get_http_error
from tests.harness.lockstep_process import LockstepRun, LockstepService, run_to_completion

# Appends, so that a rank that runs twice is detected.
RECORD_RANK_SCRIPT = 'echo $RANK/$WORLD_SIZE >>"$LOCKSTEP_OUTPUT_DIR/ranks"\n'

FAKE_LAUNCHER = """\
import json, os, pathlib, sys, time
arguments = sys.argv[1:]
hostfiles = [item.partition("=")[2] for item in arguments if item.startswith("--hostfile=")]
call = {"arguments": arguments, "hosts": [pathlib.Path(item).read_text() for item in hostfiles]}
with open(os.environ["LOCKSTEP_OUTPUT_DIR"] + "/calls", "a") as file:
    file.write(json.dumps(call) + "\\n")
time.sleep(600 if "wait" in arguments else 0)
"""


def make_launcher_job(directory, command, launcher_directory=None, **settings):
    """Returns a job of 2 pods with 2 workers, with `launcher_directory` first in its PATH."""
    (directory / "record.sh").write_text(RECORD_RANK_SCRIPT)
    path = f"{launcher_directory or Path(sys.executable).parent}:$(PATH)"
    defaults = {"workersPerPod": 2, "backoffLimit": 0, "env": [{"name": "PATH", "value": path}]}
    return make_command_job(command, {**defaults, **settings})


def install_fake_launcher(directory, name):
    """Installs a program that records its arguments, and returns its directory."""
    program = directory / "bin" / name
    program.parent.mkdir(exist_ok=True)
    program.write_text(f"#!{sys.executable}\n{FAKE_LAUNCHER}")
    program.chmod(0o755)
    return program.parent


def read_sorted_lines(file):
    return sorted(file.read_text().splitlines())


@pytest.mark.parametrize(
    "script",
    [
        "cd . && torchrun --no-python sh record.sh 2>&1",
        "accelerate launch --cpu --no_python sh record.sh",
    ],
)
def test_launcher_in_a_shell_script_forms_one_process_group(tmp_path, script):
    output = run_to_completion(make_launcher_job(tmp_path, ["bash", "-c", script]), tmp_path)
    assert read_sorted_lines(output.path / "ranks") == ["0/4", "1/4", "2/4", "3/4"]


def test_deepspeed_starts_once_in_each_pod_without_ssh(tmp_path):
    programs = install_fake_launcher(tmp_path, "deepspeed")
    job = make_launcher_job(tmp_path, ["deepspeed", "train.py", "--num_gpus=8"], programs)
    lines = read_sorted_lines(run_to_completion(job, tmp_path).path / "calls")
    calls = [json.loads(line) for line in lines]
    options = [dict(item.partition("=")[::2] for item in call["arguments"]) for call in calls]
    assert sorted(item["--node_rank"] for item in options) == ["0", "1"]
    assert len({(item["--master_addr"], item["--master_port"]) for item in options}) == 1
    for call in calls:
        assert "--no_ssh" in call["arguments"]
        assert call["arguments"][-2:] == ["train.py", "--num_gpus=8"]
        assert call["hosts"] == ["pod-0 slots=2\npod-1 slots=2\n"]


@pytest.mark.parametrize(
    ("distributed_type", "expects_multi_gpu"), [("FSDP", False), ("'NO'", True)]
)
def test_accelerate_keeps_a_configured_distributed_type(
    tmp_path, distributed_type, expects_multi_gpu
):
    (tmp_path / "config.yaml").write_text(f"distributed_type: {distributed_type}\n")
    command = ["accelerate", "launch", "--config_file", "config.yaml", "train.py"]
    job = make_launcher_job(tmp_path, command, install_fake_launcher(tmp_path, "accelerate"))
    lines = read_sorted_lines(run_to_completion(job, tmp_path).path / "calls")
    assert ["--multi_gpu" in line for line in lines] == [expects_multi_gpu] * 2


def test_launch_sets_how_often_a_pod_starts_the_command(tmp_path):
    job = make_launcher_job(tmp_path, ["sh", "record.sh"], launch="perPod")
    assert read_sorted_lines(run_to_completion(job, tmp_path).path / "ranks") == ["0/4", "2/4"]


@pytest.mark.parametrize(
    ("launch", "expected_text"),
    [("auto", "set spec.launch to perPod"), ("perPod", "torchrun --standalone contradicts")],
)
def test_launcher_in_a_script_file_is_checked_when_it_runs(tmp_path, launch, expected_text):
    (tmp_path / "train.sh").write_text("torchrun --standalone wait")
    programs = install_fake_launcher(tmp_path, "torchrun")
    job = make_launcher_job(tmp_path, ["sh", "train.sh"], programs, launch=launch)
    assert expected_text in run_expecting_failure(job, tmp_path, status=1).log


def test_torchrun_variable_that_contradicts_the_job_is_rejected(tmp_path):
    job = make_command_job(["torchrun", "a.py"], {"env": [{"name": "PET_NNODES", "value": "1"}]})
    assert "PET_NNODES=1 contradicts" in run_lockstep("validate", job.save(tmp_path)).stderr
    (tmp_path / "train.sh").write_text("PET_STANDALONE=1 torchrun wait")
    programs = install_fake_launcher(tmp_path, "torchrun")
    job = make_launcher_job(tmp_path, ["sh", "train.sh"], programs, launch="perPod")
    assert "PET_STANDALONE=1 contradicts" in run_expecting_failure(job, tmp_path, status=1).log


def test_option_that_contradicts_the_job_is_rejected_before_it_runs(tmp_path):
    job = make_command_job(["torchrun", "--nnodes=1", "--standalone", "train.py"])
    result = run_lockstep("validate", job.save(tmp_path))
    assert "torchrun --nnodes=1 contradicts the job" in result.stderr
    with ServiceFixture(tmp_path) as server:
        assert (
            "contradicts"
            in get_http_error(server.request_json, "POST", "/v1/jobs", job.manifest)[1]
        )
        server.submit(job.with_settings({"replicas": 1, "suspend": True}))
        patch = {"spec": {"replicas": 2}}
        assert (
            "contradicts"
            in get_http_error(server.request_json, "PATCH", "/v1/jobs/script", patch)[1]
        )


def test_command_and_env_keep_their_text_and_expand_references(tmp_path):
    (tmp_path / "record.sh").write_text('echo "$@" $RATE >"$LOCKSTEP_OUTPUT_DIR/arguments"')
    (tmp_path / "job.yaml").write_text(
        "apiVersion: lockstep.dev/v1alpha1\nkind: TrainingJob\nmetadata: {name: typed}\nspec:\n"
        "  command: [sh, record.sh, 3, 1.10, 007, yes, $(TAG), $$(TAG), $(UNDEFINED)]\n"
        "  env: [{name: RATE, value: 1e-4}, {name: TAG, value: $(RATE)-$(RANK)}]\n"
    )
    output = run_to_completion(tmp_path / "job.yaml", tmp_path, "--set", "command[2]=3.0")
    expected = "3.0 1.10 007 yes 1e-4-0 $(TAG) $(UNDEFINED) 1e-4\n"
    assert (output.path / "arguments").read_text() == expected


def test_env_reaches_native_workers(tmp_path):
    job = make_long_job(
        tmp_path, {"replicas": 1, "env": [{"name": "A", "value": "$(LOCKSTEP_JOB)"}]}
    )
    with LockstepRun(job, tmp_path) as run:
        assert run.get_worker(0).environ()["A"] == "small"


def test_only_lockstep_run_passes_its_secrets_to_a_job(tmp_path, monkeypatch):
    secrets = ["AWS_SECRET_ACCESS_KEY", "DATABASE_URL", "TORCH_HUB_TOKEN", "LOCKSTEP_TOKEN"]
    inherited = ["PYTHONPATH", "NCCL_DEBUG", "REQUESTED_TOKEN"]
    for name in secrets + inherited:
        monkeypatch.setenv(name, "marker")
    monkeypatch.setenv("LOCKSTEP_INHERIT_ENV", "OTHER,REQUESTED_*")
    job = make_command_job(["sh", "-c", 'env >"$LOCKSTEP_OUTPUT_DIR/env"'], {"replicas": 1})

    def read_marked_names(output):
        lines = read_sorted_lines(output.path / "env")
        return {line.removesuffix("=marker") for line in lines if line.endswith("=marker")}

    with LockstepService(job, tmp_path) as service:
        service.wait_for_phase("Succeeded")
    assert read_marked_names(service.output) == set(inherited)
    assert read_marked_names(run_to_completion(job, tmp_path)) == {*inherited, *secrets[:-1]}
