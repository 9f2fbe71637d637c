#include "api/metrics.h"

#include "protocol/json.h"
#include "telemetry/exposition.h"

namespace lockstep {
namespace {

void addJobMetrics(Exposition& out, Job& job) {
  const JobStatus status = job.status();
  const std::string reason = status.conditions.empty() ? "" : status.conditions.front().reason;
  out.setCommonLabels({{"namespace", job.namespaceName()}, {"training_job", job.name()}});
  out.addGauge("lockstep_job_info", "Always 1. The labels give the job's phase and its reason.", 1,
               {{"phase", Json(status.phase)}, {"reason", reason}});
  out.addGauge("lockstep_job_step", "The latest finished step.", status.step);
  out.addGauge("lockstep_job_last_step", "The step at which the job ends.", status.totalSteps);
  out.addGauge("lockstep_job_samples_per_second", "The job's throughput.",
               status.isStopped() ? 0 : status.samplesPerSecond);
  out.addGauge("lockstep_job_pods", "The number of pods that exist.", status.replicas);
  out.addGauge("lockstep_job_wanted_pods", "The desired number of pods (spec.replicas).",
               job.manifest().spec().replicas);
  out.addGauge("lockstep_job_workers", "The number of workers that are training.",
               status.isStopped() ? 0 : status.workers.size());
  out.addCounter("lockstep_job_restarts_total", "The number of pod crashes.", status.restarts);
  out.addCounter("lockstep_job_generations_total", "The number of membership changes.",
                 status.generation);
  out.addCounter("lockstep_job_collective_operations_total",
                 "Collective operations, summed over workers.", status.communication.operations);
  out.addCounter("lockstep_job_collective_bytes_total",
                 "Bytes sent in collectives, summed over workers.", status.communication.bytes);
  if (status.loss) {
    out.addGauge("lockstep_job_loss", "The training loss at the latest step.", *status.loss);
  }
  out.addGauge("lockstep_job_straggler_rank", "The rank that slows down the others, or -1.",
               status.straggler.value_or(-1));
  out.addGauge("lockstep_job_diverged", "1 if the job failed because its loss was not finite.",
               reason == "Diverged");
}

}  // namespace

http::Response renderServiceMetrics(JobTable& jobs, const ArtifactStore& artifacts, RestApi& api) {
  Exposition out;
  out.addGauge("lockstep_service_ready", "1 while this process controls the jobs.", jobs.isReady());
  for (const auto& [status, count] : api.getResponseCounts()) {
    out.addCounter("lockstep_service_requests_total", "REST requests by HTTP status code.", count,
                   {{"code", std::to_string(status)}});
  }
  if (const std::optional<uint64_t> quota = artifacts.namespaceQuota()) {
    out.addGauge("lockstep_service_namespace_cap_bytes", "The storage quota of each namespace.",
                 *quota);
  }
  for (const std::string& namespaceName : artifacts.listNamespaces()) {
    out.addGauge("lockstep_service_stored_bytes", "The size of a namespace's results and uploads.",
                 artifacts.computeStoredBytes(namespaceName), {{"namespace", namespaceName}});
  }
  for (const JobHandle& job : jobs.list(DeletionState::Active)) addJobMetrics(out, *job);
  return {.body = out.serialize(), .contentType = Exposition::kContentType};
}

}  // namespace lockstep
