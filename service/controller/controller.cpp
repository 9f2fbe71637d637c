#include "controller/controller.h"

#include <algorithm>
#include <cmath>

#include <fmt/core.h>

namespace lockstep {
namespace {

double getRestartDelaySeconds(int consecutiveFailures) {
  constexpr double kInitialDelay = 0.25;
  constexpr double kMaxDelay = 30;
  if (consecutiveFailures <= 1) return 0;
  return std::min(kInitialDelay * std::exp2(consecutiveFailures - 2), kMaxDelay);
}

const char* getFatalErrorReason(const Observation& observation) {
  if (observation.hasDiverged) return "Diverged";
  if (observation.fatalErrorCode == ErrorCode::ResourceExhausted) return "ResourceExhausted";
  if (observation.fatalErrorCode == ErrorCode::Unavailable) return "Unavailable";
  return observation.fatalErrorCode == ErrorCode::DataLoss ? "DataLoss" : "InputRejected";
}

void setFailed(ControllerState& state, std::string reason, std::string message) {
  state.outcome = Phase::Failed;
  state.failureReason = std::move(reason);
  state.failureMessage = std::move(message);
}

void countCrash(const PodObservation& pod, double unixTime, ControllerState& state) {
  ++state.restarts;
  // The crash of a pod that existed at the previous failure is not counted again, so that one node
  // failure counts once.
  if (pod.number < state.firstUncountedPod) return;
  state.firstUncountedPod = state.nextPodNumber;
  if (++state.failureCount == 1) state.firstFailureMessage = pod.crashMessage;
  state.startupFailureCount = pod.hasJoined ? 0 : state.startupFailureCount + 1;
  state.backoffUntil =
      unixTime + getRestartDelaySeconds(std::max(state.failureCount, state.startupFailureCount));
}

void updateOutcome(const JobSpec& spec, const Observation& observation, ControllerState& state) {
  if (observation.step > state.highestStep) {
    state.highestStep = observation.step;
    state.failureCount = 0;
    state.firstUncountedPod = 0;
  }
  if (observation.isResultPublished) {
    state.outcome = Phase::Succeeded;
    return;
  }
  if (!observation.fatalError.empty()) {
    return setFailed(state, getFatalErrorReason(observation), observation.fatalError);
  }
  if (spec.suspend) state.activeSince.reset();
  if (spec.activeDeadlineSeconds > 0 && state.activeSince &&
      observation.unixTime - *state.activeSince >=
          static_cast<double>(spec.activeDeadlineSeconds)) {
    return setFailed(state, "DeadlineExceeded",
                     fmt::format("the job has exceeded its activeDeadlineSeconds of {}",
                                 spec.activeDeadlineSeconds));
  }
  if (observation.isShuttingDown) return;
  for (const PodObservation& pod : observation.pods) {
    if (pod.hasExited && !pod.crashMessage.empty() && !state.stoppingPods.contains(pod.number)) {
      countCrash(pod, observation.unixTime, state);
    }
  }
  if (!observation.scriptFailure.empty()) {
    countCrash({.number = state.nextPodNumber,
                .crashMessage = observation.scriptFailure,
                .hasJoined = true},
               observation.unixTime, state);
  }
  if (state.failureCount > spec.backoffLimit) {
    setFailed(state, "BackoffLimitExceeded",
              fmt::format("{}; failures without a new highest step: {}, and backoffLimit is {}",
                          state.firstFailureMessage, state.failureCount, spec.backoffLimit));
  }
}

// Returns how many pods may stay active. It returns 0 if the existing pods are incompatible with
// new ones, because they must all exit before any new pod starts.
size_t getAllowedActivePodCount(const JobSpec& spec, const Observation& observation, size_t active,
                                ControllerState& state) {
  if (state.podLaunchConfig.workers == 0 || observation.pods.empty())
    state.podLaunchConfig = spec.getPodLaunchConfig();
  if (observation.pods.empty()) state.peerProtocol = kPeerProtocol;
  const size_t desiredCount = getDesiredPodCount(spec, state);
  const bool wouldMixProtocols = state.peerProtocol != kPeerProtocol && active < desiredCount;
  return state.podLaunchConfig != spec.getPodLaunchConfig() || wouldMixProtocols ? 0 : desiredCount;
}

}  // namespace

PodActions reconcile(const JobSpec& spec, const Observation& observation, ControllerState& state) {
  if (observation.stepsPerEpoch > 0) state.stepsPerEpoch = observation.stepsPerEpoch;
  // A disrupted (evicted or preempted) pod is treated as stopping: it is replaced immediately, it
  // may still transfer its state, and its exit is not counted as a failure.
  for (const PodObservation& pod : observation.pods) {
    if (pod.isDisrupted) state.stoppingPods.insert(pod.number);
  }
  if (!state.hasOutcome()) updateOutcome(spec, observation, state);

  PodActions actions;
  std::vector<const PodObservation*> active;
  for (const PodObservation& pod : observation.pods) {
    const bool isStopping = state.stoppingPods.contains(pod.number);
    if (pod.hasExited) {
      actions.remove.push_back(pod.number);
      state.stoppingPods.erase(pod.number);
      continue;
    }
    // A pod that is still starting cannot send heartbeats, so the stall timeout does not apply.
    const bool isStarting =
        pod.pendingReason || (observation.isDownloadingUpload && !pod.hasJoined);
    const bool isStallTimeoutExceeded = pod.isStallTimeoutExceeded && (isStopping || !isStarting);
    if (isStallTimeoutExceeded || (isStopping && pod.isSafeToKill)) {
      actions.kill.push_back(pod.number);
    }
    if (!isStopping) active.push_back(&pod);
  }

  // Scaling down stops unresponsive pods first, and then the newest pods.
  std::ranges::sort(active, {},
                    [](const auto* pod) { return std::pair(pod->isUnresponsive, pod->number); });
  const size_t desiredCount = getAllowedActivePodCount(spec, observation, active.size(), state);
  for (size_t i = desiredCount; i < active.size(); ++i) {
    actions.stop.push_back(active[i]->number);
    state.stoppingPods.insert(active[i]->number);
  }
  if (observation.unixTime >= state.backoffUntil && !observation.isShuttingDown) {
    actions.canRestartScript = true;
    const size_t allowed =
        std::min<size_t>(desiredCount, observation.allowedPodCount.value_or(spec.pods()));
    for (size_t i = active.size(); i < allowed; ++i) actions.start.push_back(state.nextPodNumber++);
  }
  if (!actions.start.empty() && !state.activeSince) state.activeSince = observation.unixTime;
  if (state.hasOutcome() && !state.finishedAt && actions.remove.size() == observation.pods.size()) {
    state.finishedAt = observation.unixTime;
  }
  return actions;
}

}  // namespace lockstep
