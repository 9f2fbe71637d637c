"""`spec.command`, with shell scripts, and with the REST client of the Python package."""

import json
import os
import signal

import psutil
import pytest

from assertions import run_expecting_failure, run_lockstep
from jobs import make_command_job
from lockstep import Client, ServiceError
from service_fixture import ServiceFixture
from tests.harness.lockstep_process import LockstepRun, LockstepService, run_to_completion
from tests.harness.processes import is_alive

RECORD_START_SCRIPT = (
    'cd "$LOCKSTEP_OUTPUT_DIR"; echo $$ $WORLD_SIZE >start-$TORCHELASTIC_RESTART_COUNT-$RANK; '
)
WAIT_FOR_END_FILE_SCRIPT = RECORD_START_SCRIPT + "until [ -e end ]; do sleep 0.05; done"


def make_shell_job(script, **settings):
    return make_command_job(["sh", "-c", script], settings)


def wait_for_attempt(processes, attempt, count):
    """Returns the processes of `count` ranks, once they have started after `attempt` restarts."""
    files = [processes.output.path / f"start-{attempt}-{rank}" for rank in range(count)]
    processes.wait_for(
        lambda: all(f.exists() and f.read_text() for f in files), f"attempt {attempt}"
    )
    records = [file.read_text().split() for file in files]
    assert {size for _, size in records} == {str(count)}
    return [psutil.Process(int(pid)) for pid, _ in records]


def test_each_process_gets_torchrun_variables_and_runs_in_the_manifest_directory(tmp_path):
    script = 'env >"$LOCKSTEP_OUTPUT_DIR/env-$RANK"; echo out; printf "half a line" >&2'
    with LockstepRun(make_shell_job(script, replicas=2, workersPerPod=2), tmp_path) as run:
        run.wait_for_success()
    environments = [
        dict(line.partition("=")[::2] for line in (run.output.path / f"env-{rank}").open())
        for rank in range(4)
    ]
    expected = {
        **dict.fromkeys(["RANK", "ROLE_RANK"], 3),
        **dict.fromkeys(["LOCAL_RANK", "GROUP_RANK", "PET_NODE_RANK"], 1),
        **dict.fromkeys(["WORLD_SIZE", "ROLE_WORLD_SIZE"], 4),
        **dict.fromkeys(
            ["LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "PET_NNODES", "PET_NPROC_PER_NODE"], 2
        ),
        "TORCHELASTIC_RESTART_COUNT": 0,
        "PWD": tmp_path,
    }
    assert {name: environments[3][name] for name in expected} == {
        k: f"{v}\n" for k, v in expected.items()
    }
    assert (
        len(
            {
                (item["MASTER_ADDR"], item["MASTER_PORT"], item["PET_MASTER_PORT"])
                for item in environments
            }
        )
        == 1
    )
    for rank in range(4):
        assert f"[rank {rank}] out\n" in run.log
        assert f"[rank {rank}] half a line\n" in run.log


def test_failure_restarts_all_processes_in_the_surviving_pods(tmp_path):
    with LockstepService(make_shell_job(WAIT_FOR_END_FILE_SCRIPT, replicas=3), tmp_path) as service:
        first = wait_for_attempt(service, 0, 3)
        pods = set(service.get_pods())
        first[1].kill()
        second = wait_for_attempt(service, 1, 3)
        assert set(service.get_pods()) == pods
        assert not any(map(is_alive, first))

        killed_pod = second[0].parent()
        killed_pod.kill()
        third = wait_for_attempt(service, 2, 3)
        assert len(set(service.get_pods()) & pods) == 2

        service.kill_root()
        service.ensure_running()
        service.wait_for(
            lambda: service.request("GET", "/v1/jobs/script")["status"]["workers"],
            "the restarted service to list the workers",
        )
        assert all(map(is_alive, third))
        service.patch(replicas=2)
        wait_for_attempt(service, 3, 2)
        (service.output.path / "end").touch()
        status = service.wait_for_phase("Succeeded")
    assert status["restarts"] == 2


def test_a_frozen_pod_is_replaced(tmp_path):
    job = make_shell_job(WAIT_FOR_END_FILE_SCRIPT, sync={"heartbeatTimeoutSeconds": 1})
    with LockstepService(job, tmp_path) as service:
        frozen = wait_for_attempt(service, 0, 2)[1].parent()
        frozen.send_signal(signal.SIGSTOP)
        wait_for_attempt(service, 1, 2)
        assert not is_alive(frozen)


def test_frozen_process_restarts_the_command_but_a_quiet_one_does_not(tmp_path):
    (tmp_path / "inner.sh").write_text(WAIT_FOR_END_FILE_SCRIPT)
    job = make_shell_job("sh inner.sh; true", sync={"stallTimeoutSeconds": 1})
    with LockstepRun(job, tmp_path) as run:
        frozen = wait_for_attempt(run, 0, 2)[1]
        frozen.send_signal(signal.SIGSTOP)
        wait_for_attempt(run, 1, 2)
        assert not is_alive(frozen)
        (run.output.path / "end").touch()
        run.wait_for_success()
    assert f"process {frozen.pid} (sh) of pod 1 is frozen" in run.log
    assert run.output.read_status()["restarts"] == 1


def test_command_that_stops_logging_steps_is_stalled_until_it_continues(tmp_path):
    script = (
        'cd "$LOCKSTEP_OUTPUT_DIR"; echo step 1; echo step 2; step=2; until [ -e end ]; do '
        "sleep 0.05; if [ -e continue ]; then echo step $((step += 1)); fi; done"
    )
    with LockstepRun(make_shell_job(script, sync={"stallTimeoutSeconds": 1}), tmp_path) as run:

        def is_stalled():
            conditions = run.output.read_status().get("conditions", [])
            return any(condition["type"] == "Stalled" for condition in conditions)

        run.wait_for(is_stalled, "the Stalled condition")
        (run.output.path / "continue").touch()
        run.wait_for(lambda: not is_stalled(), "the Stalled condition to clear")
        (run.output.path / "end").touch()
        run.wait_for_success()
    assert run.output.read_status()["restarts"] == 0


def test_blocked_output_neither_blocks_the_pod_nor_is_lost(tmp_path):
    # The script prints far more than the pipes hold, and the reader waits until it has done so.
    job = make_shell_job("seq 100000; touch printed", replicas=1)
    pipeline = '"$@" | { until [ -e "$0/printed" ]; do sleep 0.05; done; cat >"$0/stdout"; }'
    with LockstepRun(job, tmp_path, prefix=["sh", "-c", pipeline, tmp_path]) as run:
        run.wait_for_success()
    expected = [f"[rank 0] {number}" for number in range(1, 100_001)]
    assert (tmp_path / "stdout").read_text().splitlines() == expected
    assert run.output.read_status()["restarts"] == 0


def test_status_contains_the_first_traceback(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, time\n"
        "if os.environ['RANK'] == '1':\n"
        "    raise KeyError('the cause')\n"
        "try:\n"
        "    time.sleep(60)\n"
        "finally:\n"
        "    raise OSError('only an effect')\n"
    )
    job = make_command_job(["python3", "train.py"], {"backoffLimit": 1})
    status = run_expecting_failure(job, tmp_path, status=1).output.read_status()
    message = status["conditions"][0]["message"]
    assert message.startswith("rank 1 exited with status 1\nTraceback (most recent call last):")
    assert "KeyError: 'the cause'" in message
    assert status["restarts"] == 2


def test_script_under_a_shell_gets_the_grace_period(tmp_path):
    (tmp_path / "inner.sh").write_text(
        "trap 'sleep 0.3; touch saved-$RANK; exit' TERM; " + WAIT_FOR_END_FILE_SCRIPT
    )
    with LockstepRun(make_shell_job("sh inner.sh; true"), tmp_path) as run:
        wait_for_attempt(run, 0, 2)
        run.interrupt()
        assert run.wait() == 130
    assert (run.output.path / "saved-1").exists()


def make_failing_peer_job(handler, **settings):
    """Rank 1 fails in the first attempt, once rank 0 has installed the SIGTERM `handler`."""
    return make_shell_job(
        'cd "$LOCKSTEP_OUTPUT_DIR"; [ $TORCHELASTIC_RESTART_COUNT = 0 ] || exit 0; '
        "if [ $RANK = 1 ]; then until [ -e ready ]; do sleep 0.05; done; exit 1; fi; "
        f"trap '{handler}' TERM; touch ready; while true; do sleep 0.05; done",
        **settings,
    )


def test_slow_sigterm_handler_completes_after_a_peer_fails(tmp_path):
    output = run_to_completion(make_failing_peer_job("sleep 6; touch saved; exit"), tmp_path)
    assert (output.path / "saved").exists()


def test_script_is_killed_after_termination_grace_period_seconds(tmp_path):
    job = make_failing_peer_job("sleep 30; touch saved; exit", terminationGracePeriodSeconds=1)
    output = run_to_completion(job, tmp_path)
    assert not (output.path / "saved").exists()
    log = (output.path / "job.log").read_text()
    assert "rank 0 did not exit within terminationGracePeriodSeconds (1 s)" in log


def test_no_process_survives_its_attempt_or_its_pod(tmp_path):
    (tmp_path / "inner.sh").write_text(WAIT_FOR_END_FILE_SCRIPT)
    # Rank 0 starts a new session, as torchrun's workers do.
    job = make_shell_job("if [ $RANK = 0 ]; then setsid sh inner.sh; else sh inner.sh; fi; true")
    with LockstepRun(job, tmp_path) as run:
        first = wait_for_attempt(run, 0, 2)
        first[1].parent().parent().kill()
        wait_for_attempt(run, 1, 2)
        assert not any(map(is_alive, first))


def test_process_in_its_own_session_does_not_survive_a_killed_pod(tmp_path):
    (tmp_path / "inner.sh").write_text(WAIT_FOR_END_FILE_SCRIPT)
    with LockstepRun(make_shell_job("setsid sh inner.sh; true", replicas=1), tmp_path) as run:
        [orphan] = wait_for_attempt(run, 0, 1)
        orphan.parent().parent().kill()
        run.wait_for(lambda: not is_alive(orphan), "the orphan to be killed")


def test_missing_program_is_reported(tmp_path):
    run = run_expecting_failure(
        make_command_job(["no-such-program"], {"backoffLimit": 0}), tmp_path, status=1
    )
    assert "could not be started: the program 'no-such-program' was not found" in run.log


def test_ctrl_c_stops_all_descendants_and_keeps_the_output(tmp_path):
    job = make_shell_job("sleep 600 & " + WAIT_FOR_END_FILE_SCRIPT)
    with LockstepRun(job, tmp_path) as run:
        children = [child for item in wait_for_attempt(run, 0, 2) for child in item.children()]
        run.interrupt()
        assert run.wait() == 130
        assert not any(map(is_alive, children))
    assert "stopping the command with SIGTERM" in run.log
    (run.output.path / "end").touch()
    run_to_completion(job, tmp_path)

    other = make_shell_job("true")
    assert "differs in spec.command" in run_expecting_failure(other, tmp_path, status=2).log
    run_to_completion(other, tmp_path, "--fresh")
    assert (tmp_path / "output.old-1/end").exists()
    assert not (run.output.path / "end").exists()


def test_output_directory_with_unrelated_files_is_rejected(tmp_path):
    (tmp_path / "output").mkdir()
    (tmp_path / "output/thesis.tex").touch()
    for flags in ([], ["--fresh"]):
        assert (
            "thesis.tex"
            in run_expecting_failure(make_shell_job("true"), tmp_path, *flags, status=2).log
        )


@pytest.mark.parametrize(
    ("settings", "expected_text"),
    [
        (
            {"optimizer": {"type": "sgd"}},
            "spec.optimizer: cannot be set together with spec.command",
        ),
        ({"data.shuffle": False}, "spec.data.shuffle: cannot be set together with spec.command"),
        ({"sync.backend": "mpi"}, "must be auto, shm or gloo"),
        ({"command": "python train.py"}, "spec.command: must be a list"),
        ({"command": None}, "spec.model: is required"),
        ({}, "a restart of the script"),
    ],
    ids=str,
)
def test_validate(tmp_path, settings, expected_text):
    completed = run_lockstep("validate", make_command_job(["true"], settings).save(tmp_path))
    assert expected_text in completed.stdout + completed.stderr


def test_python_client_downloads_the_results_of_an_uploaded_script(tmp_path):
    (tmp_path / "helper.py").write_text("WORD = 'héllo'")
    (tmp_path / "train.py").write_text(
        "import os, pathlib, helper\n"
        "path = pathlib.Path(os.environ['LOCKSTEP_OUTPUT_DIR'], 'nested directory')\n"
        "path.mkdir(exist_ok=True)\n"
        "(path / 'a?b#.txt').write_text(helper.WORD)\n"
        "print('from', os.getcwd())\n"
    )
    with ServiceFixture(tmp_path) as server:
        server.submit(make_command_job(["python3", "train.py"], {"replicas": 1}), "--upload")
        client = Client(server.url, server.token)
        assert client.wait("script", timeout=60)["status"]["phase"] == "Succeeded"
        assert f"[rank 0] from {server.state}/uploads" in server.run_cli("logs", "script").stdout
        client.download("script", tmp_path / "results")
        assert (tmp_path / "results/nested directory/a?b#.txt").read_text() == "héllo"
        with pytest.raises(FileExistsError):
            client.download("script", tmp_path / "results")

        symlink_job = make_shell_job(
            f'ln -s {server.state}/token {server.state} "$LOCKSTEP_OUTPUT_DIR"', replicas=1
        )
        client.submit({**symlink_job.manifest, "metadata": {"name": "linking"}})
        client.wait("linking")
        names = {file.name for file in client.download("linking", tmp_path / "linked")}
        assert "status.json" in names
        assert "token" not in names
        with pytest.raises(ServiceError, match="already exists") as caught:
            client.submit(json.loads((tmp_path / "job.json").read_text()))
        assert caught.value.status == 409
    assert os.listdir(tmp_path / "results/nested directory") == ["a?b#.txt"]  # noqa: PTH208
