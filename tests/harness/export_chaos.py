"""Injects faults after lockstep.torch.train has returned, and checks the script's exported file."""

import random
import signal
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from tests.harness.faults import terminate_all
from tests.harness.job import Job
from tests.harness.lockstep_process import LockstepService
from tests.harness.processes import HarnessError, is_alive, log_progress, send_signal
from tests.harness.weights import read_weights

SCRIPT = Path(__file__).parent / "export_script.py"


def _signal_pod(
    signal_number: signal.Signals,
) -> Callable[[LockstepService, psutil.Process], None]:
    def inject(service: LockstepService, exporter: psutil.Process) -> None:
        for pod in set(service.get_pods()) & set(exporter.parents()):
            send_signal(pod, signal_number)

    return inject


def _has_exited(process: psutil.Process) -> bool:
    return not is_alive(process)


def _kill_all_pods(service: LockstepService, _: psutil.Process) -> None:
    for pod in service.get_pods():
        send_signal(pod, signal.SIGKILL)


def _kill_service_and_exporter(service: LockstepService, exporter: psutil.Process) -> None:
    service.kill_root()
    exporter.kill()


FAULTS: dict[str, Callable[[LockstepService, psutil.Process], None]] = {
    "kill -9 of rank 0": lambda _, exporter: exporter.kill(),
    "kill -9 of its pod": _signal_pod(signal.SIGKILL),
    "SIGTERM to its pod": _signal_pod(signal.SIGTERM),
    "kill -9 of all pods": _kill_all_pods,
    "kill -9 of the service and rank 0": _kill_service_and_exporter,
    "host shutdown": lambda service, _: terminate_all(service),
}


def run_export_chaos(directory: Path, seed: int, fault_count: int) -> Counter[str]:
    """Returns how often each fault was injected, or raises HarnessError if a check fails."""
    (gate_directory := directory / "gate").mkdir()
    spec = {
        "replicas": 2,
        "command": [sys.executable, str(SCRIPT), str(gate_directory)],
        "backoffLimit": 2 * fault_count,
    }
    header = {"apiVersion": "lockstep.dev/v1alpha1", "kind": "TrainingJob"}
    rng = random.Random(seed)
    rounds = [rng.sample(list(FAULTS), len(FAULTS)) for _ in range(fault_count)]
    names = [name for shuffled_names in rounds for name in shuffled_names][:fault_count]
    with LockstepService(Job({**header, "spec": spec}).with_name("export"), directory) as service:

        def find_exporter() -> psutil.Process | None:
            if service.output.read_status().get("phase") == "Succeeded":
                raise HarnessError("the job has succeeded before its script exported the model")
            for process in service.get_processes():
                if (gate_directory / f"waiting-{process.pid}").exists():
                    return process
            return None

        for name in names:
            exporter = service.wait_for(find_exporter, "rank 0 to begin its export", timeout=180)
            log_progress(name)
            FAULTS[name](service, exporter)
            service.ensure_running()
            service.wait_for(partial(_has_exited, exporter), "rank 0 to exit")
        (gate_directory / "open").touch()
        service.wait_for_phase("Succeeded", timeout=180)
    export_file = service.output.path / "export.safetensors"
    if not export_file.exists():
        raise HarnessError(f"the job has succeeded without {export_file}")
    exported, trained = read_weights(export_file), service.output.read_weights()
    if not all(np.array_equal(exported[name], weight) for name, weight in trained.items()):
        raise HarnessError(f"{export_file} differs from {service.output.model_file}")
    return Counter(names)
