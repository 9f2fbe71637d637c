"""The faults that a chaos test injects into a job."""

from __future__ import annotations

import contextlib
import random
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import psutil

from tests.harness.lockstep_process import LockstepService
from tests.harness.network import PodNetwork
from tests.harness.output import OutputDirectory
from tests.harness.processes import HarnessError, ProcessTree, send_signal, wait_until

# Shorter than Lockstep's default, so that a run has time for many faults that outlast the timeout.
HEARTBEAT_TIMEOUT_SECONDS = 1.0
MAX_REPLICAS = 5

Undo = Callable[[], object]

# Each is the (minimum, maximum) duration of a fault in seconds.
_SHORT = (0.01, 0.5 * HEARTBEAT_TIMEOUT_SECONDS)
_LONG = (1.2 * HEARTBEAT_TIMEOUT_SECONDS, 2.5 * HEARTBEAT_TIMEOUT_SECONDS)
_SHORT_OR_LONG = (_SHORT[0], _LONG[1])


def terminate_all(processes: ProcessTree) -> None:
    """Sends SIGTERM to each process, including those that start meanwhile, until none is left."""
    signalled: set[psutil.Process] = set()

    def signal_new_processes() -> bool:
        remaining = processes.get_processes()
        for process in remaining:
            if process not in signalled:
                signalled.add(process)
                send_signal(process, signal.SIGTERM)
        return not remaining and processes.exit_status is not None

    wait_until(signal_new_processes, "all processes to exit after SIGTERM")


def check_last_step_is_saved(output: OutputDirectory) -> None:
    last_record, checkpoints = output.read_last_record(), output.list_checkpoints()
    saved_step = int(checkpoints[-1].name.split("-")[1]) if checkpoints else 0
    if last_record is None or saved_step < last_record.step:
        raise HarnessError(
            f"the latest checkpoint in {output.path} is at step {saved_step}, "
            f"but the last logged step is {last_record}"
        )


class FaultInjector:
    """Injects faults into a job, and tracks when each reversible fault must be undone."""

    def __init__(self, service: LockstepService, network: PodNetwork | None, replicas: int) -> None:
        self.replicas = replicas
        self._service = service
        self._network = network
        self._pending_undos: list[tuple[float, Undo]] = []

    def inject_fault(self, fault: Fault, rng: random.Random) -> None:
        while True:
            # An earlier fault can kill the target just after it is chosen. Retry in that case.
            with contextlib.suppress(psutil.NoSuchProcess):
                undo = fault.inject(self, rng)
                break
        if undo:
            self._pending_undos.append(
                (time.monotonic() + rng.uniform(*fault.duration_range), undo)
            )

    def undo_all(self) -> None:
        """Undoes each reversible fault, after waiting for its deadline."""
        pending_undos, self._pending_undos = self._pending_undos, []
        for deadline, undo in sorted(pending_undos, key=lambda entry: entry[0]):
            time.sleep(max(0, deadline - time.monotonic()))
            undo()

    def signal_worker(self, rng: random.Random, signal_number: signal.Signals) -> None:
        self._shuffle_targets(self._get_workers, rng)[0].send_signal(signal_number)

    def signal_pod(self, rng: random.Random, signal_number: signal.Signals) -> None:
        self._shuffle_targets(self._service.get_pods, rng)[0].send_signal(signal_number)

    def signal_all_pods(self, rng: random.Random, signal_number: signal.Signals) -> None:
        for pod in self._shuffle_targets(self._service.get_pods, rng):
            send_signal(pod, signal_number)

    def freeze_worker(self, rng: random.Random) -> Undo:
        worker = self._shuffle_targets(self._get_workers, rng)[0]
        worker.send_signal(signal.SIGSTOP)
        return partial(send_signal, worker, signal.SIGCONT)

    def limit_address_space(self, rng: random.Random) -> Undo:
        """Makes each allocation of a worker fail if it needs a new memory mapping."""
        worker = self._shuffle_targets(self._get_workers, rng)[0]
        soft_limit, hard_limit = worker.rlimit(psutil.RLIMIT_AS)
        worker.rlimit(psutil.RLIMIT_AS, (1, hard_limit))

        def restore_limit() -> None:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.rlimit(psutil.RLIMIT_AS, (soft_limit, hard_limit))

        return restore_limit

    def shut_down_host(self, rng: random.Random) -> Undo:
        # The job first recovers from earlier faults, so that any lost step is due to this one.
        self.undo_all()
        self._service.wait_for_steps()
        processes = self._service.get_processes()
        # If `lockstep serve` exits first, a worker starts `lockstep serve --drain` in its place.
        # That fails in a pod's own network namespace, so only runs without one shuffle the order.
        if not self._network:
            for process in rng.sample(processes, len(processes)):
                send_signal(process, signal.SIGTERM)
                next_signal_time = time.monotonic() + _LONG[0] * rng.random() ** 8
                # Listing the processes records replacement pods before they become orphans.
                while self._service.get_processes() and time.monotonic() < next_signal_time:
                    time.sleep(0.05)
        terminate_all(self._service)
        check_last_step_is_saved(self._service.output)
        return self._service.ensure_running

    def resize(self, rng: random.Random) -> None:
        self.replicas = rng.choice([n for n in range(1, MAX_REPLICAS + 1) if n != self.replicas])
        self._patch(replicas=self.replicas)

    def suspend(self, _: random.Random) -> Undo:
        self._patch(suspend=True)
        return partial(self._patch, suspend=False)

    def kill_service(self, _: random.Random) -> Undo:
        self._service.ensure_running()
        self._service.kill_root()
        return self._service.ensure_running

    def partition_link(self, rng: random.Random, to_service: bool, bidirectional: bool) -> Undo:
        assert self._network
        workers = self._shuffle_targets(self._get_workers, rng)
        # None stands for `lockstep serve`, which is the only endpoint that a single worker has.
        endpoints = [workers[0], None if to_service or len(workers) == 1 else workers[1]]
        sender, receiver = rng.sample(endpoints, 2)
        with contextlib.ExitStack() as restores:
            restores.callback(self._network.drop_packets(sender, receiver))
            if bidirectional:
                restores.callback(self._network.drop_packets(receiver, sender))
            return restores.pop_all().close

    def isolate_pod(self, rng: random.Random) -> Undo:
        assert self._network
        return self._network.isolate(self._shuffle_targets(self._get_workers, rng)[0])

    def _get_workers(self) -> list[psutil.Process]:
        """Omits `lockstep serve --drain`, which is also a child of a pod."""
        return [worker for worker in self._service.get_workers() if worker.name() != "lockstep"]

    def _patch(self, **spec: object) -> None:
        self._service.ensure_running()
        self._service.patch(**spec)

    def _shuffle_targets(
        self, find_targets: Callable[[], list[psutil.Process]], rng: random.Random
    ) -> list[psutil.Process]:
        """Returns the processes that `find_targets` finds, in random order."""
        if not (targets := find_targets()):
            self.undo_all()
            targets = self._service.wait_for(find_targets, "a target process")
        return rng.sample(targets, len(targets))


@dataclass(frozen=True)
class Fault:
    name: str
    weight: int  # The relative frequency with which a chaos test selects the fault.
    inject: Callable[[FaultInjector, random.Random], Undo | None]
    duration_range: tuple[float, float] = (0, 0)


def _make_partition_fault(name: str, to_service: bool, bidirectional: bool) -> Fault:
    inject = partial(
        FaultInjector.partition_link, to_service=to_service, bidirectional=bidirectional
    )
    return Fault(name, 2, inject, _SHORT_OR_LONG)


PROCESS_FAULTS = [
    Fault(
        "kill -9 of a worker", 6, partial(FaultInjector.signal_worker, signal_number=signal.SIGKILL)
    ),
    Fault("kill -9 of a pod", 3, partial(FaultInjector.signal_pod, signal_number=signal.SIGKILL)),
    Fault(
        "kill -9 of all pods",
        1,
        partial(FaultInjector.signal_all_pods, signal_number=signal.SIGKILL),
    ),
    Fault(
        "SIGTERM to a worker", 1, partial(FaultInjector.signal_worker, signal_number=signal.SIGTERM)
    ),
    Fault("SIGTERM to a pod", 2, partial(FaultInjector.signal_pod, signal_number=signal.SIGTERM)),
    Fault(
        "SIGTERM to all pods",
        1,
        partial(FaultInjector.signal_all_pods, signal_number=signal.SIGTERM),
    ),
    Fault("short freeze", 2, FaultInjector.freeze_worker, _SHORT),
    Fault("long freeze", 2, FaultInjector.freeze_worker, _LONG),
    Fault("resize", 5, FaultInjector.resize),
    Fault("suspend and resume", 1, FaultInjector.suspend, _SHORT),
    Fault("kill -9 of the service", 2, FaultInjector.kill_service, _SHORT_OR_LONG),
    Fault("host shutdown", 2, FaultInjector.shut_down_host, _SHORT),
    Fault("failed allocations", 2, FaultInjector.limit_address_space, _SHORT_OR_LONG),
]

LINK_FAULTS = [
    _make_partition_fault("partition between pods", to_service=False, bidirectional=True),
    _make_partition_fault("one-way partition between pods", to_service=False, bidirectional=False),
    _make_partition_fault("partition from the service", to_service=True, bidirectional=True),
    _make_partition_fault(
        "one-way partition from the service", to_service=True, bidirectional=False
    ),
    Fault("isolated pod", 2, FaultInjector.isolate_pod, _SHORT_OR_LONG),
]
