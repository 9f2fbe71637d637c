#include <algorithm>

#include "base/log.h"
#include "controller/controller.h"

namespace lockstep {
namespace {

Phase computePhase(const JobSpec& spec, const Observation& observation,
                   const ControllerState& state, Phase previous) {
  if (std::ranges::all_of(observation.pods, &PodObservation::hasExited)) {
    if (state.hasOutcome()) return state.outcome;
    if (spec.suspend) return Phase::Suspended;
  }
  return observation.isTraining || previous == Phase::Running ? Phase::Running : Phase::Pending;
}

// Returns the reason of the first pending pod, preferring any reason other than "Starting".
std::optional<PendingReason> findPendingReason(const Observation& observation) {
  std::optional<PendingReason> selected;
  for (const PodObservation& pod : observation.pods) {
    if (pod.hasExited || !pod.pendingReason ||
        (selected && selected->reason != PendingReason::kStarting)) {
      continue;
    }
    if (!selected || pod.pendingReason->reason != PendingReason::kStarting) {
      selected = {pod.pendingReason->reason,
                  fmt::format("pod {}: {}", pod.number, pod.pendingReason->message)};
    }
  }
  return selected;
}

Condition makePhaseCondition(const JobSpec& spec, const Observation& observation,
                             const ControllerState& state, const JobStatus& status) {
  if (status.phase == Phase::Failed) return {"Failed", state.failureReason, state.failureMessage};
  if (status.phase == Phase::Succeeded) {
    return {"Succeeded", "Trained",
            spec.isCommand() ? "the command completed successfully" : "the model is published"};
  }
  if (status.phase == Phase::Suspended) return {"Suspended", "Requested", "no pod is running"};
  if (state.hasOutcome() || spec.suspend) return {"Running", "Stopping", "the pods are stopping"};
  if (observation.isTraining) return {"Running", "Training", "the workers are training"};
  if (observation.allowedPodCount == 0) {
    return {"Waiting", "Queued", "waiting for other jobs to free workers"};
  }
  if (const auto pendingReason = findPendingReason(observation)) {
    return {"Waiting", pendingReason->reason, pendingReason->message};
  }
  return {"Waiting", "TooFewWorkers",
          fmt::format("waiting for the workers of at least {} pods", spec.minReplicas)};
}

}  // namespace

void populatePhase(const JobSpec& spec, const Observation& observation,
                   const ControllerState& state, JobStatus& status) {
  status.phase = computePhase(spec, observation, state, status.phase);
  status.replicas =
      static_cast<int>(std::ranges::count(observation.pods, false, &PodObservation::hasExited));
  status.restarts = state.restarts;

  std::vector<Condition> conditions{makePhaseCondition(spec, observation, state, status)};
  if (status.phase == Phase::Succeeded || status.phase == Phase::Failed) {
    conditions.push_back({"Finished", conditions.front().type, "the job has ended"});
  }
  const std::optional<PendingReason> pendingReason = findPendingReason(observation);
  if (observation.isTraining && pendingReason &&
      pendingReason->reason != PendingReason::kStarting) {
    conditions.push_back({"Limited", pendingReason->reason, pendingReason->message});
  }
  if (state.restarts > 0) {
    conditions.push_back({"Restarted", "PodCrashed", state.firstFailureMessage});
  }
  if (observation.isStalled) {
    conditions.push_back(
        {"Stalled", "NoNewStep",
         fmt::format("the command has logged no new step for sync.stallTimeoutSeconds ({} s)",
                     spec.sync.stallTimeoutSeconds)});
  }
  if (observation.allowedPodCount > 0) {
    conditions.push_back({"Limited", "Queued",
                          fmt::format("the service has capacity for {} of the job's {} pods",
                                      *observation.allowedPodCount, spec.replicas)});
  }
  // A status that was restored from a TrainingJob may list only the first workers.
  if (status.straggler && *status.straggler < std::ssize(status.workers)) {
    const WorkerStatus& straggler = status.workers.at(*status.straggler);
    conditions.push_back(
        {"Straggler", "SlowWorker",
         fmt::format("rank {} (pod {}, pid {} on {}) is slowing down the other ranks",
                     straggler.rank, straggler.pod, straggler.pid, straggler.host)});
  }
  for (Condition& condition : conditions) {
    const auto previous = std::ranges::find(status.conditions, condition.type, &Condition::type);
    condition.lastTransitionTime = previous != status.conditions.end()
                                       ? previous->lastTransitionTime
                                       : formatTime(observation.unixTime);
  }
  status.conditions = std::move(conditions);
}

}  // namespace lockstep
