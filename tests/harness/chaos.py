"""Injects random faults into one job, and checks that the trained model is unchanged.

The seed determines the faults, their order and their durations. Their targets also depend on
timing.
"""

import contextlib
import random
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tests.harness.faults import (
    HEARTBEAT_TIMEOUT_SECONDS,
    LINK_FAULTS,
    PROCESS_FAULTS,
    Fault,
    FaultInjector,
)
from tests.harness.job import Job
from tests.harness.lockstep_process import LockstepService, run_to_completion
from tests.harness.network import SERVICE_ADDRESS, pod_network
from tests.harness.output import OutputDirectory
from tests.harness.processes import TIMEOUT_SECONDS, HarnessError, log_progress
from tests.harness.weights import MAX_RELATIVE_ERROR, compute_relative_error

MAX_CONCURRENT_FAULTS = 3
MAX_SECONDS_BETWEEN_FAULTS = 0.3


def make_reproducible_mlp() -> Job:
    settings = {"training.reproducible": True, "training.microBatchSize": 16}
    return Job.load_example("fashion-mlp").with_settings(settings)


def make_tanh_mlp() -> Job:
    """Returns an MLP without ReLU and with a low learning rate, so rounding errors stay small."""
    return Job.load_example("fashion-mlp").with_settings(
        {
            "model.layers.2.type": "tanh",
            "model.layers.4.type": "tanh",
            "optimizer": {"type": "sgd", "learningRate": 1e-4, "momentum": 0.9},
        }
    )


class RetryingService(LockstepService):
    """Retries a job that has run out of memory, as its user would. Any other failure is fatal."""

    def _get_failure_reason(self) -> str | None:
        status = self.output.read_status() if hasattr(self, "output") else {}
        if status.get("phase") != "Failed" or self.exit_status is not None:
            return super()._get_failure_reason()
        if status["conditions"][0]["reason"] != "ResourceExhausted":
            return super()._get_failure_reason()
        with contextlib.suppress(OSError):  # `lockstep serve` may still be starting.
            self.patch()  # A spec update, even an empty one, restarts a failed job.
        return None


@dataclass(frozen=True)
class ChaosTest:
    job: Job
    seed: int
    faults: int  # The number of faults to inject.
    namespaces: bool = False  # Gives each pod a network namespace, and adds LINK_FAULTS.

    def generate_bursts(self) -> Iterator[list[tuple[Fault, random.Random]]]:
        """Yields groups of concurrent faults.

        Each fault has its own RNG, so that its retries do not change later faults.
        """
        rng = random.Random(self.seed)
        kinds = PROCESS_FAULTS + (LINK_FAULTS if self.namespaces else [])
        # Sampling without replacement gives a short run variety, and a long run every kind of
        # fault.
        weighted_kinds = [kind for kind in kinds for _ in range(kind.weight)]
        schedule: list[Fault] = []
        while len(schedule) < self.faults:
            schedule += rng.sample(
                weighted_kinds, min(len(weighted_kinds), self.faults - len(schedule))
            )
        while schedule:
            size = rng.randint(1, MAX_CONCURRENT_FAULTS)
            burst, schedule = schedule[:size], schedule[size:]
            yield [(fault, random.Random(rng.random())) for fault in burst]

    def run(self, directory: Path) -> str:
        """Returns a summary of the run, or raises HarnessError if a check fails."""
        job = self.job.with_settings(
            {
                "replicas": 3,
                "training.logEvery": 1,
                # A learning-rate schedule needs the step count, which is set after the faults.
                "training.schedule": None,
                "sync.heartbeatTimeoutSeconds": HEARTBEAT_TIMEOUT_SECONDS,
                "checkpoint.everySeconds": 0.5,
                "backoffLimit": 100,
            }
        )
        try:
            output, steps = self._run_with_faults(job, directory)
            check_each_step_logged_once(output, steps)
            if quarantined := list(output.path.glob("checkpoints/*.damaged")):
                raise HarnessError(f"valid checkpoints were taken for corrupt: {quarantined}")
            comparison = compare_with_fault_free_run(job, steps, output, directory)
        except HarnessError as error:
            raise HarnessError(f"chaos test with seed {self.seed}: {error}") from None
        generations = output.read_status()["generation"]
        return f"{steps:,} steps in {generations} generations, each logged once; {comparison}"

    def _run_with_faults(self, job: Job, directory: Path) -> tuple[OutputDirectory, int]:
        with contextlib.ExitStack() as stack:
            network = stack.enter_context(pod_network(directory)) if self.namespaces else None
            network_arguments = (SERVICE_ADDRESS, network.pod_wrapper) if network else ()
            service = stack.enter_context(
                RetryingService(job.with_unlimited_steps(), directory, *network_arguments)
            )
            injector = FaultInjector(service, network, job.worker_count)
            service.wait_for_steps()
            for burst in self.generate_bursts():
                for fault, rng in burst:
                    # Most delays are short, so that a fault often hits the recovery from the
                    # previous one.
                    time.sleep(MAX_SECONDS_BETWEEN_FAULTS * rng.random() ** 3)
                    log_progress(f"{time.time():.3f} {fault.name}")
                    injector.inject_fault(fault, rng)
                injector.undo_all()
                service.wait_for_steps()
            service.wait_for_steps(workers=injector.replicas)
            return service.output, service.finish_job()


def check_each_step_logged_once(output: OutputDirectory, steps: int) -> None:
    logged_steps = [record.step for record in output.read_records()]
    if logged_steps != list(range(1, steps + 1)):
        counts = Counter(logged_steps)
        miscounted = [(step, counts[step]) for step in range(1, steps + 1) if counts[step] != 1]
        raise HarnessError(
            f"{output.path} has {len(logged_steps)} lines for {steps} steps; "
            f"expected each once, in order; (step, line count): {miscounted[:10]}"
        )


def compare_with_fault_free_run(
    job: Job, steps: int, output: OutputDirectory, directory: Path
) -> str:
    defaults = dict.fromkeys(["replicas", "minReplicas", "workersPerPod", "sync", "checkpoint"])
    single_worker_job = job.with_settings(
        {**defaults, "training.steps": steps, "training.logEvery": 1000}
    )
    expected = run_to_completion(
        single_worker_job, directory / "fault-free", timeout=TIMEOUT_SECONDS + steps / 100
    )
    if job.get("training.reproducible"):
        if output.model_file.read_bytes() != expected.model_file.read_bytes():
            raise HarnessError(f"{output.model_file} differs from {expected.model_file}")
        return "the same bytes as one fault-free worker"
    zero_rate_job = single_worker_job.with_settings(
        {"training.steps": 1, "optimizer.learningRate": 0}
    )
    initial = run_to_completion(zero_rate_job, directory / "start").read_weights()
    relative_error = compute_relative_error(
        output.read_weights(), expected=expected.read_weights(), initial=initial
    )
    if not relative_error < MAX_RELATIVE_ERROR:
        raise HarnessError(
            f"{output.model_file} has a relative error of {relative_error:.1e} against "
            f"{expected.model_file}; the limit is {MAX_RELATIVE_ERROR}"
        )
    return f"a relative error of {relative_error:.1e} against one fault-free worker"
