"""Load-tests `lockstep serve` with many workers, jobs, API clients and idle connections.

The server and its pods, which are local processes, are real. In the scenarios with many workers
each pod only sleeps, and a FakeWorker sends the heartbeat and join requests of its worker.
"""

import argparse
import asyncio
import contextlib
import random
import resource
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path
from statistics import median, quantiles

import psutil

from loadtest.benchmark import describe_machine, format_number, print_table
from loadtest.fake_worker import Connection, FakeWorker
from tests.harness.job import Job
from tests.harness.lockstep_process import LockstepService
from tests.harness.processes import (
    TIMEOUT_SECONDS,
    HarnessError,
    get_children,
    log_progress,
    make_temporary_directory,
)
from tests.harness.tiny_job import STEPS, make_tiny_job

READER_COUNT = 64
STORED_JOB_COUNT = 1000
IDLE_CONNECTION_COUNT = 1000
SUBMISSION_COUNT = 500
KILL_COUNT = 5

Rows = list[list[str]]
Group = dict[psutil.Process, FakeWorker]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workers", type=int, default=1024, help="size of the largest group")
    parser.add_argument("--seconds", type=float, default=10, help="duration of each steady load")
    parser.add_argument("--only", choices=SCENARIOS, nargs="+", default=list(SCENARIOS))


async def wait_until_async(
    predicate: Callable[[], object], description: str, timeout: float = TIMEOUT_SECONDS
) -> None:
    deadline = time.monotonic() + timeout
    while not predicate():
        if time.monotonic() > deadline:
            raise HarnessError(f"timed out after {timeout:.0f} s waiting for {description}")
        await asyncio.sleep(0.05)


@contextlib.asynccontextmanager
async def fake_worker_group(
    scratch_directory: Path, size: int
) -> AsyncIterator[tuple[LockstepService, Group]]:
    """Starts a job of `size` fake workers, which send heartbeats but have not joined yet."""
    wrapper = make_temporary_directory(scratch_directory) / "sleeper"
    wrapper.write_text("#!/bin/sh\nexec sleep 900\n")
    wrapper.chmod(0o700)
    job = make_tiny_job(scratch_directory).with_settings({"replicas": size})
    with LockstepService(
        job, make_temporary_directory(scratch_directory), pod_wrapper=wrapper
    ) as service:
        await wait_until_async(
            lambda: service.output.read_status().get("replicas") == size, "the pods"
        )
        await wait_until_async(lambda: len(get_children(service.root)) == size, "the pod processes")
        service.get_processes()  # Records the pods, so that they are killed with the service.
        group = {}
        for pod in get_children(service.root):
            await wait_until_async(pod.environ, "a pod to start")
            environment = pod.environ()
            index, url = int(environment["LOCKSTEP_POD"]), environment["LOCKSTEP_COORDINATOR"]
            group[pod] = FakeWorker(index, url, environment["LOCKSTEP_SECRET"])
        async with asyncio.TaskGroup() as tasks:
            worker_tasks = [tasks.create_task(worker.run()) for worker in group.values()]
            await wait_until_async(
                lambda: all(w.max_heartbeat_seconds for w in group.values()), "heartbeats"
            )
            yield service, group
            for task in worker_tasks:
                task.cancel()


async def time_rendezvous(group: Group, trigger: Callable[[], None]) -> float:
    before = max(worker.generation for worker in group.values())
    started_at = time.monotonic()
    trigger()
    await wait_until_async(
        lambda: all(w.generation > before for w in group.values()), "a generation"
    )
    return max(worker.joined_at for worker in group.values()) - started_at


async def time_first_rendezvous(group: Group) -> float:
    def start() -> None:
        for worker in group.values():
            worker.join_requested.set()

    return await time_rendezvous(group, start)


async def measure_rendezvous(arguments: argparse.Namespace, scratch_directory: Path) -> Rows:
    """Times the first rendezvous, and the next one after a pod is killed.

    A real worker detects the failure in a collective, but a FakeWorker only in its next heartbeat,
    so the recovery time includes up to one heartbeat interval.
    """
    rows = []
    for size in (arguments.workers // 4, arguments.workers // 2, arguments.workers):
        async with fake_worker_group(scratch_directory, size) as (_, group):
            first, recovery_times = await time_first_rendezvous(group), []
            for pod in list(group)[:KILL_COUNT]:
                await asyncio.sleep(0.5)
                group.pop(pod).join_requested = asyncio.Event()
                recovery_times.append(await time_rendezvous(group, pod.kill))
        rows.append([f"{size} workers form a generation", f"{format_number(first)} s"])
        rows.append(
            [
                "Again after a kill",
                f"{format_number(median(recovery_times))} s ({format_number(max(recovery_times))})",
            ]
        )
    return rows


async def store_jobs(service: LockstepService, job: Job) -> None:
    async def submit(client_index: int) -> None:
        connection = await Connection.open(service.url, service.token, client_index)
        for index in range(client_index, STORED_JOB_COUNT, READER_COUNT):
            await connection.call("POST", "/v1/jobs", job.with_name(f"job-{index}").manifest)
        connection.close()

    await asyncio.gather(*map(submit, range(READER_COUNT)))


async def time_reads(service: LockstepService, seconds: float, rate_per_client: float = 40) -> str:
    """Reads random jobs for `seconds`. Any error response fails the run."""
    times: list[float] = []
    end = time.monotonic() + seconds

    async def read(client_index: int) -> None:
        connection = await Connection.open(service.url, service.token, client_index)
        rng = random.Random(client_index)
        while (started_at := time.monotonic()) < end:
            await connection.call("GET", f"/v1/jobs/job-{rng.randrange(STORED_JOB_COUNT)}")
            times.append(time.monotonic() - started_at)
            await asyncio.sleep(started_at + 1 / rate_per_client - time.monotonic())
        connection.close()

    await asyncio.gather(*map(read, range(READER_COUNT)))
    p99_ms = 1e3 * quantiles(times, n=100)[-1]
    return f"{format_number(len(times) / seconds)} a second, 99% under {format_number(p99_ms)} ms"


async def time_health_checks(service: LockstepService, seconds: float) -> str:
    """Times /healthz while half of the open connections are idle and half send a slow header."""
    connections = [
        await Connection.open(service.url, "", client_index)
        for client_index in range(IDLE_CONNECTION_COUNT)
    ]
    for connection in connections[::2]:
        connection.writer.write(b"GET /v1/jobs HTTP/1.1\r\nAccept: ")
    max_latency, end = 0.0, time.monotonic() + seconds
    while (started_at := time.monotonic()) < end:
        probe = await Connection.open(service.url, "")
        await probe.call("GET", "/healthz")
        probe.close()
        max_latency = max(max_latency, time.monotonic() - started_at)
        for connection in connections[::2]:
            connection.writer.write(b"x")
        await asyncio.sleep(0.5)
    for connection in connections:
        connection.close()
    return f"a health check takes {format_number(1e3 * max_latency)} ms at most"


async def read_without_workers(arguments: argparse.Namespace, scratch_directory: Path) -> Rows:
    job = make_tiny_job(scratch_directory).with_settings({"suspend": True})
    with LockstepService(job, make_temporary_directory(scratch_directory)) as service:
        await store_jobs(service, job)
        await asyncio.sleep(1)
        reads = await time_reads(service, arguments.seconds)
        # 190 requests per second is just below the service's per-client rate limit.
        peak_reads = await time_reads(service, arguments.seconds, rate_per_client=190)
        started_at = time.monotonic()
        service.request("GET", "/v1/jobs")
        return [
            [f"{READER_COUNT} clients read {STORED_JOB_COUNT} jobs", reads],
            ["Just below their rate limit", peak_reads],
            ["Listing 500 jobs", f"{format_number(1e3 * (time.monotonic() - started_at))} ms"],
            [
                "The service's memory",
                f"{format_number(service.root.memory_info().rss / 2**20)} MiB",
            ],
        ]


async def read_with_workers(arguments: argparse.Namespace, scratch_directory: Path) -> Rows:
    async with fake_worker_group(scratch_directory, arguments.workers) as (service, group):
        await time_first_rendezvous(group)
        await store_jobs(service, make_tiny_job(scratch_directory).with_settings({"suspend": True}))
        reads = await time_reads(service, arguments.seconds)
        probes = await time_health_checks(service, arguments.seconds)
        max_latency = 1e3 * max(worker.max_heartbeat_seconds for worker in group.values())
        eviction_count = service.log.count("is evicted")
    return [
        [f"The same reads, with {len(group)} workers", reads],
        [f"{IDLE_CONNECTION_COUNT} slow or idle connections, with those workers", probes],
        [
            "Those workers during both loads",
            f"{eviction_count} evicted; longest heartbeat {format_number(max_latency)} ms",
        ],
    ]


async def check_runs_once(service: LockstepService, name: str) -> None:
    (output,) = service.get_outputs(name)
    await wait_until_async(lambda: output.read_status().get("phase") == "Succeeded", name)
    if [record.step for record in output.read_records()] != list(range(1, STEPS + 1)):
        raise HarnessError(f"{name} did not log steps 1 to {STEPS} exactly once")


async def submit_during_service_kill(_: argparse.Namespace, scratch_directory: Path) -> Rows:
    job = make_tiny_job(scratch_directory)
    accepted: list[str] = []
    with LockstepService(
        job, make_temporary_directory(scratch_directory), flags=["--max-workers", "4"]
    ) as service:

        async def submit(client_index: int) -> None:
            with contextlib.suppress(OSError, asyncio.IncompleteReadError):
                connection = await Connection.open(service.url, service.token, client_index)
                await connection.call(
                    "POST", "/v1/jobs", job.with_name(f"job-{client_index}").manifest
                )
                accepted.append(f"job-{client_index}")
                if len(accepted) == SUBMISSION_COUNT * 4 // 5:
                    # Records the pods' processes, so that cleanup can kill them as orphans.
                    service.get_processes()
                    service.root.kill()

        started_at = time.monotonic()
        await asyncio.gather(*map(submit, range(SUBMISSION_COUNT)))
        await wait_until_async(lambda: service.exit_status is not None, "the service to exit")
        service.ensure_running()
        for name in accepted:
            await check_runs_once(service, name)
        elapsed = format_number(time.monotonic() - started_at)
        outcome = f"{len(accepted)} accepted; all ran once, in {elapsed} s"
    return [[f"{SUBMISSION_COUNT} submissions at once, with kill -9", outcome]]


SCENARIOS: dict[str, Callable[[argparse.Namespace, Path], Coroutine[None, None, Rows]]] = {
    "generations": measure_rendezvous,
    "reads": read_without_workers,
    "together": read_with_workers,
    "submissions": submit_during_service_kill,
}


def run(arguments: argparse.Namespace, scratch_directory: Path) -> None:
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    rows = []
    for name in arguments.only:
        log_progress(name)
        rows += asyncio.run(SCENARIOS[name](arguments, scratch_directory))
    print_table(f"The service and its load, on {describe_machine()}", ["", "Measured"], rows)
