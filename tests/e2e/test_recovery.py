"""After kills, SIGSTOP and network partitions, training produces the fault-free result.

A generation is one rendezvous round; its number increases with each membership change.
"""

import ctypes
import os
import signal
import threading
import time

import numpy as np
import pytest

import oracle
from assertions import assert_matches_fault_free_run, finish_and_verify_job, scrape_by_rank
from jobs import (
    BACKENDS,
    CLASS_COUNT,
    DEVICE_SETTINGS,
    make_layers,
    make_long_job,
    make_samples,
    save_samples,
)
from tests.harness import REPOSITORY
from tests.harness.chaos import ChaosTest, make_reproducible_mlp, make_tanh_mlp
from tests.harness.job import Job
from tests.harness.launch import compile_cpp
from tests.harness.lockstep_process import LockstepRun, LockstepService, run_to_completion
from tests.harness.network import SERVICE_ADDRESS, pod_network
from tests.harness.processes import UnavailableError, is_alive, send_signal
from tests.harness.timing import with_step_duration

SHORT_HEARTBEAT_TIMEOUT = {"sync.heartbeatTimeoutSeconds": 1}


def test_reproducible_is_bitwise_equal_on_any_worker_count_and_backend(tmp_path):
    job = make_long_job(tmp_path, {"training.steps": 200, "training.globalBatchSize": 100})
    variants = [
        {"replicas": 1},
        {"replicas": 2, "sync.backend": "gloo"},
        {"replicas": 3, "sync.backend": BACKENDS[0], "sync.bucketSizeMb": 0.01},
        {"replicas": 5, "sync.backend": "gloo", "sync.bucketSizeMb": 0.01},
        {"replicas": 4, "workersPerPod": 2, "sync.balance": True},
    ]
    outputs = [
        run_to_completion(job.with_settings(v), tmp_path / str(i)) for i, v in enumerate(variants)
    ]
    assert len({output.model_file.read_bytes() for output in outputs}) == 1


def test_survivors_continue_from_memory_after_any_rank_is_killed(tmp_path, backend):
    job = make_long_job(tmp_path, {"sync.backend": backend})
    with LockstepService(job, tmp_path) as service:
        generation = service.wait_for_steps(3).generation
        logged = service.output.read_records()
        for rank in range(3):
            target = service.get_worker(rank)
            survivors = set(service.get_workers()) - {target}
            target.kill()
            generation = service.wait_for_steps(3, after_generation=generation).generation
            assert all(map(is_alive, survivors))
        # A repeated step would have a later timestamp.
        assert service.output.read_records()[: len(logged)] == logged
        finish_and_verify_job(service, job, tmp_path)


def test_worker_killed_during_state_transfer_and_during_a_checkpoint(tmp_path, backend):
    # With 50 MB of state, a transfer or a checkpoint is still in progress at the SIGKILL.
    large = {"model.layers": make_layers(2048, "relu", 2048, "relu", CLASS_COUNT), "replicas": 2}
    job = make_long_job(
        tmp_path, {**large, "sync.backend": backend, "training.globalBatchSize": 32}
    )
    with LockstepService(job, tmp_path) as service:
        service.wait_for_steps(2)
        source_worker, log = service.get_worker(0), service.output.path / "job.log"
        service.patch(replicas=3)
        service.wait_for(
            lambda: "3 workers from" in log.read_text(), "the new worker to join", interval=0.002
        )
        time.sleep(0.02)
        source_worker.kill()
        service.wait_for(lambda: not is_alive(source_worker), "the source worker to exit")
        service.wait_for_steps(3)

        writer, staging = service.get_worker(0), service.output.path / ".staging"
        service.patch(checkpoint={"everySeconds": 0.1})
        service.wait_for(lambda: any(staging.iterdir()), "a checkpoint", interval=0.002)
        writer.kill()
        service.patch(checkpoint={"everySeconds": 60})
        service.wait_for_steps(3)
        assert_matches_fault_free_run(job, service.finish_job(3), service.output, tmp_path)
        assert "corrupt" not in log.read_text()
        assert not any(staging.iterdir())


def test_all_workers_killed_at_once(tmp_path):
    job = make_long_job(tmp_path, {"checkpoint.everySeconds": 0.2})
    with LockstepService(job, tmp_path) as service:
        generation = service.wait_for_steps(3).generation
        for worker in service.get_workers():
            send_signal(worker, signal.SIGKILL)
        service.wait_for_steps(3, after_generation=generation)
        finish_and_verify_job(service, job, tmp_path)


def test_worker_killed_before_the_first_generation(tmp_path):
    job = make_long_job(tmp_path, {"training.steps": 2000})
    with LockstepRun(job, tmp_path) as run:
        run.wait_for(run.get_workers, "a worker", interval=0)[0].kill()
        run.wait_for_success()
    assert_matches_fault_free_run(job, 2000, run.output, tmp_path)


def test_rank_0_killed_after_the_last_step(tmp_path):
    # With micro-batches of one sample, validation is still in progress at the SIGKILL.
    base_samples, copies = make_samples(100, seed=1), 200
    repeated_samples = (np.concatenate([array] * copies) for array in base_samples)
    settings = {
        "model.layers": make_layers(1024, "relu", 1024, "relu", CLASS_COUNT),
        "training.steps": 2,
        "training.microBatchSize": 1,
        "data.validation": save_samples(tmp_path, *repeated_samples, part="repeated"),
    }
    job = make_long_job(tmp_path, settings)
    with LockstepRun(job, tmp_path) as run:
        target = run.get_worker(0)
        run.wait_for(
            lambda: scrape_by_rank(run, "lockstep_steps_total").get(0) == 2, "the last step"
        )
        target.kill()
        run.wait_for_success()
    job = job.with_settings({"data.validation": save_samples(tmp_path, *base_samples, part="base")})
    expected = oracle.validate(job, run.output.read_weights())
    expected["samples"] *= copies
    assert run.output.read_status()["validation"] == pytest.approx(expected, rel=1e-4)
    assert_matches_fault_free_run(job, 2, run.output, tmp_path)


def test_stopped_worker_is_evicted_and_corrupts_nothing_when_continued(tmp_path, backend):
    job = make_long_job(
        tmp_path,
        {"sync.backend": backend, "checkpoint.everySeconds": 0.1, **SHORT_HEARTBEAT_TIMEOUT},
    )
    with LockstepService(job, tmp_path) as service:
        generation = service.wait_for_steps(3).generation
        target = service.get_worker(0)
        target.suspend()
        service.wait_for_steps(after_generation=generation)
        send_signal(target, signal.SIGCONT)
        service.wait_for_steps(3)
        finish_and_verify_job(service, job, tmp_path)


def test_short_stop_evicts_no_worker(tmp_path, backend):
    job = make_long_job(tmp_path, {"sync.backend": backend, "sync.heartbeatTimeoutSeconds": 60})
    with LockstepRun(job, tmp_path) as run:
        generation = run.wait_for_steps(3).generation
        target = run.get_worker(1)
        target.suspend()
        time.sleep(1)
        target.resume()
        assert run.wait_for_steps(3).generation == generation


def stop_main_thread(process):
    """Stops only the main thread with ptrace, so that the heartbeat thread keeps running."""
    seize, interrupt, wall_flag = 0x4206, 0x4207, 0x40000000  # PTRACE_SEIZE, _INTERRUPT, __WALL
    libc = ctypes.CDLL(None)
    if libc.ptrace(seize, process.pid, 0, 0) != 0:
        raise UnavailableError(f"PTRACE_SEIZE of worker {process.pid} failed")
    libc.ptrace(interrupt, process.pid, 0, 0)

    # The parent of a traced process is notified of its exit only after the tracer has waited.
    def reap_tracee():
        while os.WIFSTOPPED(os.waitpid(process.pid, wall_flag)[1]):
            pass

    threading.Thread(target=reap_tracee, daemon=True).start()


def test_stalled_generation_is_replaced(tmp_path, backend):
    job = make_long_job(tmp_path, {"sync.backend": backend, "sync.stallTimeoutSeconds": 2})
    with LockstepService(job, tmp_path) as service:
        generation = service.wait_for_steps(3).generation
        peers = [service.get_worker(0), service.get_worker(2)]
        stop_main_thread(service.get_worker(1))
        service.wait_for_steps(3, after_generation=generation)
        assert all(map(is_alive, peers))
        finish_and_verify_job(service, job, tmp_path)


def test_only_worker_is_replaced_when_it_hangs_and_its_stack_trace_is_logged(tmp_path, monkeypatch):
    source = REPOSITORY / "tests" / "harness" / "native" / "hang_on_signal.cpp"
    library = compile_cpp(source, tmp_path, "c++", "-shared", "-fPIC", "-static-libstdc++")
    monkeypatch.setenv("LD_PRELOAD", str(library))
    job = make_long_job(tmp_path, {"replicas": 1, "sync.stallTimeoutSeconds": 2})
    with LockstepRun(job, tmp_path) as run:
        generation = run.wait_for_steps().generation
        worker = run.get_worker(0)
        ctypes.CDLL(None).tgkill(worker.pid, worker.pid, signal.SIGWINCH)
        run.wait_for_steps(after_generation=generation)
        assert not is_alive(worker)
    for log in (run.log, (run.output.path / "job.log").read_text()):
        assert "has stayed inside one step for 2" in log
        assert "lockstep::Worker::run" in log


@pytest.mark.parametrize(
    "partition",
    [
        lambda network, worker, _: network.isolate(worker),
        lambda network, worker, peer: network.drop_packets(worker, peer),
        lambda network, worker, _: network.drop_packets(worker, None),
        lambda network, worker, _: network.drop_packets(None, worker),
    ],
    ids=["from everything", "to a peer", "to the service", "from the service"],
)
def test_training_continues_during_a_network_partition(tmp_path, partition):
    job = make_long_job(tmp_path, SHORT_HEARTBEAT_TIMEOUT)
    with (
        pod_network(tmp_path) as network,
        LockstepService(job, tmp_path, SERVICE_ADDRESS, network.pod_wrapper) as service,
    ):
        generation = service.wait_for_steps(3).generation
        restore = partition(network, service.get_worker(0), service.get_worker(1))
        service.wait_for_steps(after_generation=generation)
        restore()
        service.wait_for_steps(3)
        finish_and_verify_job(service, job, tmp_path)


def test_more_workers_than_cores_cause_no_eviction(tmp_path, backend):
    settings = {"replicas": 8, "sync.backend": backend, "training.steps": 500}
    assert run_to_completion(make_long_job(tmp_path, settings), tmp_path).read_generations() == {
        (1, 8)
    }


def test_step_longer_than_the_heartbeat_timeout_causes_no_eviction(tmp_path):
    job = Job.load_example("fashion-wide").with_settings(
        {**DEVICE_SETTINGS, "data.validation": None}
    )
    job = with_step_duration(job, tmp_path, seconds=3).with_settings(
        {"sync.heartbeatTimeoutSeconds": 2}
    )
    assert run_to_completion(job, tmp_path).read_generations() == {(1, 2)}


@pytest.mark.parametrize(
    ("make_job", "backend", "namespaces", "seed"),
    [
        (make_reproducible_mlp, BACKENDS[0], False, 1),
        (make_tanh_mlp, "gloo", False, 2),
        (make_reproducible_mlp, "auto", True, 3),
    ],
)
def test_chaos(tmp_path, make_job, backend, namespaces, seed):
    job = make_job().with_settings({**DEVICE_SETTINGS, "sync.backend": backend})
    assert "each logged once" in ChaosTest(job, seed, faults=12, namespaces=namespaces).run(
        tmp_path
    )


def test_state_transfer_to_an_unconnected_rank_in_a_sparse_gloo_mesh(tmp_path):
    # A large Gloo group connects only ranks that are a power of two apart. With 11 ranks, ranks 5
    # and 6 have no connection to rank 0.
    job = make_long_job(tmp_path, {"replicas": 5, "sync.backend": "gloo"})
    with LockstepService(job, tmp_path) as service:
        service.wait_for_steps(5)
        service.patch(replicas=11)
        generation = service.wait_for_steps(11).generation
        service.get_worker(5).kill()
        service.wait_for_steps(11, after_generation=generation)
        finish_and_verify_job(service, job, tmp_path)
