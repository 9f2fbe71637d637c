#include "pod/metrics.h"

#include "protocol/messages.h"
#include "telemetry/exposition.h"

namespace lockstep {
namespace {

void addCollectiveMetrics(Exposition& out, const Telemetry& worker) {
  for (size_t backend = 0; backend < kBackendNames.size(); ++backend) {
    for (size_t operation = 0; operation < kOperationNames.size(); ++operation) {
      const OperationCounters& counters = worker.collectives[backend][operation];
      if (counters.durations.count() == 0) continue;
      const Exposition::Labels labels{{"op", std::string(kOperationNames[operation])},
                                      {"backend", std::string(kBackendNames[backend])}};
      out.addCounter("lockstep_collective_operations_total", "Collective operations completed.",
                     counters.durations.count(), labels);
      out.addCounter("lockstep_collective_bytes_total", "Payload bytes sent in collectives.",
                     counters.bytesSent.get(), labels);
      out.addHistogram("lockstep_collective_duration_seconds",
                       "Duration of a collective, including the wait for peers.",
                       counters.durations, labels);
    }
  }
  out.addGauge(
      "lockstep_compression_ratio", "Gradient bytes over bytes sent; 1 when uncompressed.",
      computeCompressionRatio(worker.bytesBeforeCodec.get(), worker.bytesAfterCodec.get()));
}

void addTrainingMetrics(Exposition& out, const Telemetry& worker) {
  const auto seconds = worker.getPhaseSeconds();
  for (size_t phase = 0; phase < seconds.size(); ++phase) {
    out.addCounter("lockstep_step_phase_seconds_total", "Time spent in each phase of a step.",
                   seconds[phase], {{"phase", std::string(kStepPhaseNames[phase])}});
  }
  out.addCounter("lockstep_steps_total", "Training steps that this worker has completed.",
                 worker.steps.get());
  out.addCounter("lockstep_samples_total", "Samples that this worker has trained on.",
                 worker.samples.get());
  out.addGauge("lockstep_loss", "Mean loss of the latest global batch.", worker.loss.get());
  out.addGauge("lockstep_workers", "Workers in this worker's generation.", worker.workers.get());
  out.addCounter("lockstep_recoveries_total", "Peer failures that this worker has recovered from.",
                 worker.recoveries.count());
  out.addHistogram("lockstep_recovery_duration_seconds",
                   "Time from detecting a peer failure until the next generation is ready.",
                   worker.recoveries);
}

}  // namespace

std::string renderMetrics(const std::string& job, std::span<const Telemetry> workers) {
  Exposition out;
  for (const Telemetry& worker : workers) {
    if (worker.workers.get() == 0) continue;
    out.setCommonLabels({{"training_job", job}, {"rank", std::to_string(worker.rank.get())}});
    addCollectiveMetrics(out, worker);
    addTrainingMetrics(out, worker);
  }
  return out.serialize();
}

}  // namespace lockstep
