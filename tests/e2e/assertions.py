"""Helpers that run Lockstep and check its observable results."""

import json
import re
import subprocess

from tests.harness.chaos import check_each_step_logged_once, compare_with_fault_free_run
from tests.harness.lockstep_process import LOCKSTEP_BINARY, LockstepRun, fetch_text
from tests.harness.processes import TIMEOUT_SECONDS


def run_lockstep(*arguments):
    command = [LOCKSTEP_BINARY, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=False
    )


def run_expecting_failure(job, directory, *flags, status, prefix=()):
    """Runs a job that must exit with `status`, and returns the finished run."""
    with LockstepRun(job, directory, *flags, prefix=prefix) as run:
        assert run.wait() == status, run.log
        return run


def run_and_interrupt(job, directory, *flags, workers=None):
    """Runs a job until it completes a step, sends SIGINT, and returns its output directory."""
    with LockstepRun(job, directory, *flags) as run:
        run.wait_for_steps(workers)
        run.interrupt()
        assert run.wait() == 130, run.log
        return run.output


def scrape_metric(processes, name):
    """Returns the series of metric `name` from all pods, as a list of (labels, value)."""
    text = "".join(map(fetch_text, processes.get_metrics_urls()))
    lines = re.findall(rf"^{name}\{{(.*)\}} (\S+)$", text, re.MULTILINE)
    return [(dict(re.findall(r'(\w+)="([^"]*)"', labels)), float(value)) for labels, value in lines]


def scrape_by_rank(processes, name):
    return {int(labels["rank"]): value for labels, value in scrape_metric(processes, name)}


def format_conditions(status):
    return json.dumps(status["conditions"])


def read_all_files(directory):
    return {
        file.relative_to(directory): file.read_bytes()
        for file in directory.rglob("*")
        if file.is_file()
    }


def assert_matches_fault_free_run(job, steps, output, directory):
    check_each_step_logged_once(output, steps)
    compare_with_fault_free_run(job, steps, output, directory)


def finish_and_verify_job(service, job, directory):
    assert_matches_fault_free_run(job, service.finish_job(), service.output, directory)


def write_shell_script(file, body):
    file.write_text(f"#!/bin/sh\n{body}\n")
    file.chmod(0o700)
    return file
