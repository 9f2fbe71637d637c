"""Times the Kubernetes operator. Usage: scripts/with-cluster -m loadtest.on_cluster [many]"""

import re
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil

from loadtest.benchmark import describe_machine, format_number, print_table
from tests.harness.cluster import Namespace, install_operator
from tests.harness.job import Job
from tests.harness.processes import wait_until

TRIAL_COUNT = 7
MANY_JOB_COUNT = 500
JOB = Job.load_example("fashion-mlp").with_unlimited_steps().with_settings({"training.logEvery": 1})


def time_start(namespace: Namespace) -> tuple[float, float]:
    """Times `kubectl apply` to step 1, and TrainingJob creation to last pod creation."""
    watches = [
        subprocess.Popen(
            ["kubectl", "get", kind, "-n", namespace.name, "--watch-only", "--output=name"],
            stdout=subprocess.PIPE,
            text=True,
        )
        for kind in ("trainingjobs", "pods")
    ]
    time.sleep(1)
    started_at = time.time()
    apply_process = subprocess.Popen(
        ["kubectl", "apply", "-n", namespace.name, "-f", JOB.save(namespace.scratch_directory)],
        stdout=subprocess.DEVNULL,
    )
    seen_at = []
    for watch, count in zip(watches, (1, JOB.worker_count), strict=True):
        names: set[str] = set()
        while watch.stdout and len(names) < count:
            names.add(watch.stdout.readline())
        seen_at.append(time.time())
    for watch in watches:
        watch.terminate()
        watch.communicate()
    apply_process.wait()
    time.sleep(5)  # Polling would take CPU time from the starting job.
    namespace.wait_for_steps(JOB.name, JOB.worker_count)
    first_step = namespace.download(JOB.name).read_records()[0].time
    namespace.run_cli("delete", JOB.name, "--purge")
    namespace.kubectl("wait", "pods", "-l", "lockstep.dev/job", "--for=delete", "--timeout=60s")
    return first_step - started_at, seen_at[1] - seen_at[0]


def time_deletion(namespace: Namespace, flags: list[str]) -> float:
    """Deletes a pod, and returns the longest gap between steps until its replacement trains."""
    namespace.wait_for_steps(JOB.name, 3)
    pod = namespace.get_pods(JOB.name)[0]["metadata"]["name"]
    started_at = time.time()
    namespace.kubectl("delete", "pod", pod, *flags)
    time.sleep(3)
    namespace.wait_for_steps(JOB.name, 3)
    records = namespace.download(JOB.name).read_records()
    return max(b.time - a.time for a, b in pairwise(records) if b.time > started_at)


def count_api_writes(namespace: Namespace, seconds: float) -> int:
    """Returns the API server's count of writes to jobs, pods and secrets over `seconds`."""

    def read_total() -> int:
        counts = re.findall(
            r'^apiserver_request_total\{.*resource="(?:trainingjobs|pods|secrets)".*'
            r'verb="(?:POST|PUT|PATCH|APPLY|DELETE)".*\} (\d+)',
            namespace.kubectl("get", "--raw", "/metrics"),
            re.MULTILINE,
        )
        return sum(map(int, counts))

    time.sleep(10)
    before = read_total()
    time.sleep(seconds)
    return read_total() - before


def time_many_jobs(namespace: Namespace) -> None:
    """Creates many jobs, suspended because the cluster has no capacity for their pods."""
    jobs = [
        JOB.with_settings({"suspend": True}).with_name(f"job-{n}").manifest
        for n in range(MANY_JOB_COUNT)
    ]
    started_at = time.time()
    namespace.kubectl("create", manifest={"apiVersion": "v1", "kind": "List", "items": jobs})
    created = time.time() - started_at
    phases = ("get", "trainingjobs", "--output=jsonpath={.items[*].status.phase}")
    wait_until(
        lambda: namespace.kubectl(*phases).count("Suspended") == MANY_JOB_COUNT,
        "all jobs to reach the phase Suspended",
        300,
        interval=1,
    )
    seconds_until_suspended, write_count = time.time() - started_at, count_api_writes(namespace, 30)
    (operator,) = (process for process in psutil.process_iter(["cmdline"]) if is_operator(process))
    print(
        f"{MANY_JOB_COUNT} jobs, created in {format_number(created)} s, are all Suspended after "
        f"{format_number(seconds_until_suspended)} s. "
        f"The operator's RSS is then {operator.memory_info().rss / 1e6:.0f} MB, and it makes "
        f"{write_count} writes in 30 s."
    )


def is_operator(process: psutil.Process) -> bool:
    command_line = process.info["cmdline"] or []
    return "serve" in command_line and "--kubernetes" in command_line


def time_one_job(namespace: Namespace) -> None:
    first_steps, pod_creation_times = zip(
        *(time_start(namespace) for _ in range(TRIAL_COUNT)), strict=True
    )
    namespace.apply(JOB.with_settings({"replicas": 3}))
    rows = {
        "kubectl apply to the first step": first_steps,
        "TrainingJob creation to last pod creation": pod_creation_times,
        "Pause for a deleted pod": [time_deletion(namespace, []) for _ in range(TRIAL_COUNT)],
        "Pause for a pod deleted with --force": [
            time_deletion(namespace, ["--force"]) for _ in range(TRIAL_COUNT)
        ],
    }
    print_table(
        f"fashion-mlp on two nodes, which share {describe_machine()}",
        ["", "Median, ms", "Worst, ms"],
        [
            [name, format_number(1e3 * median(row)), format_number(1e3 * max(row))]
            for name, row in rows.items()
        ],
    )
    running_writes = count_api_writes(namespace, 30)
    namespace.patch(JOB.name, suspend=True)
    print(
        f"\nWrites in 30 s: {running_writes} with the job running, "
        f"{count_api_writes(namespace, 30)} with it suspended"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        (time_many_jobs if sys.argv[1:] == ["many"] else time_one_job)(
            install_operator(Path(directory))
        )
