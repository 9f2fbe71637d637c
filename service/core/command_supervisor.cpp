#include "core/command_supervisor.h"

#include <ranges>

#include "core/effects.h"

namespace lockstep {

void CommandSupervisor::recordReport(const PodReport& report) {
  constexpr size_t kMaxAddressBytes = 256;
  PodReport truncated = report;
  truncated.workers = {};
  truncated.output = {};
  truncated.events = {};
  truncated.address = report.address.substr(0, kMaxAddressBytes);
  truncated.failure = report.failure.substr(0, kMaxErrorMessageBytes);
  gang_.recordReport(truncated);
  constexpr int kMaxEventCount = 16;
  for (const std::string& event : report.events | std::views::take(kMaxEventCount)) {
    podEvents_.push_back(event.substr(0, kMaxErrorMessageBytes));
  }
}

CommandSupervisor::Transition CommandSupervisor::advance(const JobSpec& spec,
                                                         std::set<int> livePods, bool canStart,
                                                         const Generation& generation,
                                                         bool isModelPublished, TimePoint now) {
  std::set<int> memberPods;
  for (const MemberInfo& member : generation.members) memberPods.insert(member.worker.pod);
  for (const int pod : unresponsivePods_) livePods.erase(pod);
  const std::pair previous(gang_.attempt(), gang_.isRunning());
  gang_.advance({.responsivePods = std::move(livePods),
                 .desiredPodCount = spec.replicas,
                 .minPodCount = spec.minReplicas,
                 .canStart = canRestart_ && canStart,
                 .memberPods = std::move(memberPods),
                 .isModelPublished = isModelPublished},
                now);
  Transition transition{.failure = gang_.takeFailure(),
                        .hasChanged = std::pair(gang_.attempt(), gang_.isRunning()) != previous,
                        .isRetryAfterTraining = gang_.takeRetryAfterTraining(),
                        .podEvents = std::exchange(podEvents_, {})};
  isStalled_ = !gang_.usesElasticLoop() && gang_.isRunning() &&
               gang_.getSecondsSinceStep() >= spec.sync.stallTimeoutSeconds;
  if (!transition.failure.empty()) {
    scriptFailure_ = transition.failure;
    canRestart_ = false;  // The controller must count the failure first.
  }
  return transition;
}

void CommandSupervisor::markUnresponsivePods(std::vector<PodObservation>& pods) {
  unresponsivePods_.clear();
  // In the elastic training loop (lockstep.torch.train), an unresponsive pod may hold the only copy
  // of the latest state, so it is killed only after stallTimeoutSeconds. Other commands have no
  // state to transfer, so their unresponsive pods are killed immediately.
  if (gang_.usesElasticLoop()) return;
  for (PodObservation& pod : pods) {
    if (!pod.isUnresponsive || !pod.hasJoined || pod.pendingReason) continue;
    unresponsivePods_.insert(pod.number);
    pod.isStallTimeoutExceeded = true;
  }
}

void CommandSupervisor::populateObservation(Observation& observation) {
  observation.scriptFailure = std::exchange(scriptFailure_, {});
  observation.isResultPublished = gang_.hasSucceeded();
  observation.isStalled = isStalled_;
  if (!gang_.usesElasticLoop()) observation.isTraining = gang_.isRunning();
}

}  // namespace lockstep
