#include "strategies/load_balancer.h"

namespace lockstep {

bool LoadBalancer::shouldVote() {
  constexpr Duration kMinWindow = 400ms;  // Averages over several cgroup CPU quota periods.
  constexpr int kMinSteps = 4;
  const Communicator& comm = context_.comm;
  if (!context_.spec.sync.balance || comm.size() == 1 || comm.rank() != 0 || hasVoted_) {
    return false;
  }
  hasVoted_ =
      ++stepCount_ >= kMinSteps && context_.timer.phaseStartTime() - windowStartTime_ >= kMinWindow;
  return hasVoted_;
}

bool LoadBalancer::rebalance(BatchPartition& partition) {
  std::vector<double> busySeconds(static_cast<size_t>(context_.comm.size()),
                                  getBusySeconds() - busySecondsBefore_);
  context_.comm.allGather(std::span(busySeconds));
  context_.timer.recordPhase(StepPhase::Wait);
  beginWindow();
  return partition.rebalance(busySeconds);
}

double LoadBalancer::getBusySeconds() const {
  const auto [data, compute, wait, update] = context_.telemetry.getPhaseSeconds();
  return data + compute + update;
}

void LoadBalancer::beginWindow() {
  windowStartTime_ = Clock::now();
  busySecondsBefore_ = getBusySeconds();
  stepCount_ = 0;
  hasVoted_ = false;
}

}  // namespace lockstep
