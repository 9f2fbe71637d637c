"""The pods' /metrics endpoints, straggler detection and load balancing."""

from urllib.parse import urlsplit

import pytest

from assertions import finish_and_verify_job, format_conditions, scrape_by_rank, scrape_metric
from jobs import CLASS_COUNT, make_layers, make_long_job
from prometheus_fixture import Prometheus
from tests.harness.cpu_quota import cpu_quota
from tests.harness.lockstep_process import LockstepRun, LockstepService

PHASES = {"data", "compute", "wait", "update"}
METRICS = {
    "lockstep_collective_operations_total",
    "lockstep_collective_bytes_total",
    "lockstep_collective_duration_seconds_bucket",
    "lockstep_compression_ratio",
    "lockstep_step_phase_seconds_total",
    "lockstep_steps_total",
    "lockstep_samples_total",
    "lockstep_loss",
    "lockstep_workers",
    "lockstep_recoveries_total",
    "lockstep_recovery_duration_seconds_count",
}


def test_prometheus_scrapes_every_worker(tmp_path):
    with LockstepRun(make_long_job(tmp_path, {"replicas": 2, "workersPerPod": 2}), tmp_path) as run:
        run.wait_for_steps(4)
        urls = run.get_metrics_urls()
        assert len(urls) == 2
        targets = [{"targets": [urlsplit(url).netloc for url in urls]}]
        config = {"scrape_configs": [{"job_name": "pods", "static_configs": targets}]}
        with Prometheus(tmp_path, config) as prometheus:
            step_rate_query = "rate(lockstep_steps_total[1m]) > 0"
            prometheus.wait_for(
                lambda: len(prometheus.query(step_rate_query)) == 4, "rates", interval=0.2
            )
            for rank in range(4):
                series = prometheus.query(f'{{training_job="small", rank="{rank}"}}')
                assert {item["metric"]["__name__"] for item in series} >= METRICS
            assert len(prometheus.query("lockstep_workers == 4")) == 4
            bytes_query = 'lockstep_collective_bytes_total{op="allReduce", backend="shm"} > 0'
            assert len(prometheus.query(bytes_query)) == 4


def test_each_workers_time_is_split_into_phases(tmp_path, backend):
    with LockstepRun(make_long_job(tmp_path, {"sync.backend": backend}), tmp_path) as run:
        run.wait_for_steps(3)
        series = scrape_metric(run, "lockstep_step_phase_seconds_total")
    recorded = {(labels["rank"], labels["phase"]) for labels, seconds in series if seconds > 0}
    assert recorded == {(rank, phase) for rank in "012" for phase in PHASES}


def test_a_recovery_is_counted(tmp_path):
    with LockstepRun(make_long_job(tmp_path), tmp_path) as run:
        generation = run.wait_for_steps(3).generation
        assert set(scrape_by_rank(run, "lockstep_recoveries_total").values()) == {0}
        run.get_worker(2).kill()
        run.wait_for_steps(3, after_generation=generation)
        assert max(scrape_by_rank(run, "lockstep_recoveries_total").values()) >= 1
        assert max(scrape_by_rank(run, "lockstep_recovery_duration_seconds_sum").values()) > 0


@pytest.fixture
def compute_bound_job(tmp_path):
    settings = {"replicas": 2, "training.globalBatchSize": 1024, "training.microBatchSize": 64}
    return make_long_job(
        tmp_path, {**settings, "model.layers": make_layers(512, "relu", 512, "relu", CLASS_COUNT)}
    )


def test_status_reports_a_straggler(tmp_path, compute_bound_job):
    with (
        LockstepRun(compute_bound_job, tmp_path) as run,
        cpu_quota(run.get_worker(1), 0.1, period_ms=10),
    ):
        run.wait_for(lambda: "rank 1" in format_conditions(run.output.read_status()), "a straggler")


def test_balance_moves_samples_without_changing_the_training(tmp_path, compute_bound_job):
    job = compute_bound_job.with_settings({"sync.balance": True})

    def is_rebalanced():
        samples = scrape_by_rank(service, "lockstep_samples_total")
        return samples[0] > 1.5 * samples[1]

    with LockstepService(job, tmp_path) as service:
        with cpu_quota(service.get_worker(1), 0.1, period_ms=10):
            service.wait_for_steps(2)
            service.wait_for(is_rebalanced, "rank 0 to get more samples than rank 1", interval=0.2)
        finish_and_verify_job(service, job, tmp_path)
