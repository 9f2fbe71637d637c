"""A host shutdown signals all processes, in any order, and loses no step."""

import signal
import subprocess

import pytest

from assertions import finish_and_verify_job
from jobs import make_command_job, make_long_job
from tests.harness.faults import check_last_step_is_saved, terminate_all
from tests.harness.lockstep_process import LockstepRun, LockstepService
from tests.harness.processes import UnavailableError, is_alive, send_signal, wait_until

SETTINGS = {"replicas": 2, "backoffLimit": 0}


def signal_together(processes):
    """Imitates a systemd shutdown: SIGTERM and SIGHUP arrive while all processes are suspended."""
    targets = processes.get_processes()
    for signal_number in (signal.SIGSTOP, signal.SIGTERM, signal.SIGHUP, signal.SIGCONT):
        for target in targets:
            send_signal(target, signal_number)


def signal_service_first(service):
    service.get_processes()  # Makes the harness track the pods before they become orphans.
    service.root.terminate()
    assert service.wait() == 0


@pytest.mark.parametrize(
    ("begin_shutdown", "strategy"),
    [
        (signal_together, "allReduce"),
        (signal_service_first, "allReduce"),
        (signal_service_first, "reduceScatter"),
    ],
)
def test_service_saves_and_continues_after_a_restart(tmp_path, begin_shutdown, strategy):
    settings = {**SETTINGS, "sync.strategy": strategy}
    if strategy == "reduceScatter":
        settings["training.reproducible"] = False
    job = make_long_job(tmp_path, settings)
    with LockstepService(job, tmp_path) as service:
        service.wait_for_steps(2)
        begin_shutdown(service)
        terminate_all(service)
        check_last_step_is_saved(service.output)
        service.ensure_running()
        service.wait_for_steps(2)
        assert service.output.read_status()["restarts"] == 0
        if job.get("training.reproducible"):
            finish_and_verify_job(service, job, tmp_path)


def test_run_saves(tmp_path):
    with LockstepRun(make_long_job(tmp_path, SETTINGS), tmp_path) as run:
        run.wait_for_steps(2)
        signal_together(run)
        assert run.wait() in (128 + signal.SIGTERM, 128 + signal.SIGHUP)
        check_last_step_is_saved(run.output)


def test_pods_outlive_a_service_that_alone_gets_sigterm(tmp_path):
    with LockstepService(make_long_job(tmp_path, SETTINGS), tmp_path) as service:
        generation = service.wait_for_steps(2).generation
        signal_service_first(service)
        service.ensure_running()
        assert service.wait_for_steps(2).generation == generation


def test_command_that_ends_while_the_service_is_down_has_not_failed(tmp_path):
    script = 'cd "$LOCKSTEP_OUTPUT_DIR"; [ -e started ] && exit; touch started; exec sleep 600'
    job = make_command_job(["sh", "-c", script], {"replicas": 1, "backoffLimit": 0})
    with LockstepService(job, tmp_path) as service:
        service.wait_for((service.output.path / "started").exists, "the script to start")
        signal_service_first(service)
        terminate_all(service)
        service.ensure_running()
        assert service.wait_for_phase("Succeeded")["restarts"] == 0


def test_first_process_of_a_container_stops_its_pods(tmp_path):
    prefix = ["unshare", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode != 0:
        raise UnavailableError("cannot create a PID namespace")

    class ContainedService(LockstepService):
        def launch(self):
            self._command = [*prefix, *self._command]
            super().launch()

    with ContainedService(make_long_job(tmp_path, SETTINGS), tmp_path) as service:
        service.wait_for_steps(2)
        (first_process,) = service.root.children()
        first_process.terminate()
        wait_until(lambda: not is_alive(first_process), "the service to exit")
        check_last_step_is_saved(service.output)
