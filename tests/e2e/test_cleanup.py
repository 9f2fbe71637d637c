"""A run leaves no processes or shared-memory files behind, however it is stopped."""

import os
import signal

import psutil
import pytest

from assertions import assert_matches_fault_free_run
from jobs import make_long_job
from tests.harness.lockstep_process import LockstepRun, run_to_completion
from tests.harness.processes import get_children, is_alive, wait_until


def list_dev_shm_files(processes):
    """Returns the files in /dev/shm that `processes` have open or mapped."""
    files = [file for process in processes for file in process.memory_maps() + process.open_files()]
    return [file.path for file in files if file.path.startswith("/dev/shm/")]


@pytest.mark.parametrize(
    ("stop", "status"),
    [
        (LockstepRun.interrupt, 130),
        (lambda run: run.root.kill(), -signal.SIGKILL),
    ],
    ids=["ctrl-c", "kill-9"],
)
def test_no_process_or_shared_memory_file_remains(tmp_path, backend, stop, status):
    job = make_long_job(tmp_path, {"replicas": 2, "workersPerPod": 2, "sync.backend": backend})
    with LockstepRun(job, tmp_path) as run:
        run.wait_for_steps(4)
        assert (len(run.get_pods()), len(run.get_workers())) == (2, 4)
        shared_files = list_dev_shm_files(run.get_processes())
        stop(run)
        assert run.wait() == status
        wait_until(lambda: not run.get_processes(), "all processes to exit")
    assert not list(filter(os.path.exists, shared_files))


def test_workers_exit_when_their_pod_is_killed(tmp_path):
    with LockstepRun(make_long_job(tmp_path, {"replicas": 2, "workersPerPod": 2}), tmp_path) as run:
        generation = run.wait_for_steps(4).generation
        pod = run.get_pods()[0]
        workers = get_children(pod)
        assert len(workers) == 2
        pod.kill()
        wait_until(lambda: not any(map(is_alive, workers)), "the pod's workers to exit")
        run.wait_for_steps(4, after_generation=generation)


def test_the_same_command_resumes_after_kill_9(tmp_path):
    job = make_long_job(tmp_path, {"checkpoint.everySeconds": 0.2})
    with LockstepRun(job, tmp_path) as run:
        run.wait_for(lambda: len(run.output.list_checkpoints()) > 1, "a checkpoint after step 0")
        first = run.wait_for(run.output.read_records, "a logged step")[0]
        run.kill_root()
        wait_until(lambda: not run.get_processes(), "all processes to exit")
    checkpoint_step = int(run.output.list_checkpoints()[-1].name.split("-")[1])
    steps = max(checkpoint_step, run.output.read_last_record().step) + 50
    output = run_to_completion(job, tmp_path, "--set", f"training.steps={steps}")
    assert output.read_records()[0] == first
    assert_matches_fault_free_run(job, steps, output, tmp_path)


def test_everything_listens_on_loopback_only(tmp_path, backend):
    with LockstepRun(make_long_job(tmp_path, {"sync.backend": backend}), tmp_path) as run:
        run.wait_for_steps(3)
        sockets = [socket for process in run.get_processes() for socket in get_connections(process)]
    assert {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"} == {"127.0.0.1"}


def get_connections(process):
    return process.net_connections() if psutil.version_info >= (6,) else process.connections()
