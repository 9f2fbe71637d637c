"""Which failures are retried, how often, and how the status reports them."""

from itertools import pairwise

import numpy as np

from assertions import format_conditions, write_shell_script
from jobs import make_long_job, make_samples, make_small_job
from tests.harness.lockstep_process import LockstepRun, LockstepService


def make_recording_wrapper(directory, command):
    """Returns a pod wrapper that records each start time, and a function that reads the times."""
    starts = directory / "starts"
    wrapper = write_shell_script(directory / "wrapper", f'date +%s.%N >> "{starts}"\n{command}')
    return wrapper, lambda: [float(line) for line in starts.read_text().split()]


def test_invalid_input_is_not_retried(tmp_path):
    inputs, labels = make_samples()
    inputs[0, 0] = np.nan
    job = make_small_job(tmp_path, {"replicas": 1}, (inputs, labels))
    wrapper, read_start_times = make_recording_wrapper(tmp_path, 'exec "$@"')
    with LockstepService(job, tmp_path, pod_wrapper=wrapper) as service:
        assert "NaN" in format_conditions(service.wait_for_phase("Failed"))
    assert len(read_start_times()) == 1


def test_crashes_back_off_and_fail_at_backoff_limit(tmp_path):
    job = make_small_job(tmp_path, {"replicas": 1, "backoffLimit": 4})
    wrapper, read_start_times = make_recording_wrapper(tmp_path, "exit 7")
    with LockstepService(job, tmp_path, pod_wrapper=wrapper) as service:
        assert "status 7" in format_conditions(service.wait_for_phase("Failed"))
    delays = [later - earlier for earlier, later in pairwise(read_start_times())]
    assert len(delays) == 4
    assert delays[-1] > delays[0]


def test_progress_resets_the_crash_count(tmp_path):
    with LockstepRun(make_long_job(tmp_path, {"backoffLimit": 1}), tmp_path) as run:
        generation = run.wait_for_steps(3).generation
        for _ in range(4):
            run.get_worker(0).kill()
            generation = run.wait_for_steps(3, after_generation=generation).generation
        assert run.output.read_status()["phase"] == "Running"


def test_status_reports_the_first_failure(tmp_path, backend):
    job = make_long_job(tmp_path, {"backoffLimit": 0, "sync.backend": backend})
    with LockstepRun(job, tmp_path) as run:
        run.wait_for_steps(3)
        run.get_worker(1).kill()
        assert run.wait() == 1
    assert run.output.read_status()["phase"] == "Failed"
    assert "kill" in format_conditions(run.output.read_status()).lower()
