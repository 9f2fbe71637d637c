#include "simulation/simulated_command_pod.h"

namespace lockstep::simulation {

void SimulatedCommandPod::tick() {
  if (!isReady()) return;
  report_.isDraining = isDraining();
  if (report_.isRunning) runProcess();
  if (world().now >= requestDeadline_) sendReport();
  if (isDraining() && !report_.isRunning) exit = ExitStatus();
}

void SimulatedCommandPod::kill() {
  if (report_.isRunning) stopProcess();
  SimulatedPod::kill();
}

void SimulatedCommandPod::stopProcess() {
  attempt_->runningRanks.erase(report_.rank);
  report_.isRunning = false;
}

void SimulatedCommandPod::runProcess() {
  if (isStopping_ || isDraining()) {
    if (world().sampleBernoulli(0.3)) stopProcess();
  } else if (attempt_->remainingTicks == 0) {
    if (!world().sampleBernoulli(0.3)) return;
    stopProcess();
    report_.hasSucceeded = true;
    ++attempt_->succeededCount;
  } else if (std::ssize(attempt_->runningRanks) == attempt_->size) {
    lastProgressAt_ = world().now;
    if (report_.rank == 0) --attempt_->remainingTicks;
  } else if (world().now - lastProgressAt_ >= kStallTimeout) {
    stopProcess();
    report_.failure = "the script timed out waiting for a peer";
    report_.failedAt = toSeconds(world().now.time_since_epoch());
  }
}

// The pod has one request in flight at a time. When the request times out, the pod closes the
// connection, so neither that request nor its response arrives afterwards.
void SimulatedCommandPod::sendReport() {
  requestDeadline_ = world().now + 10 * kTick;
  const int64_t requestId = ++requestCount_;
  callCoordinator(
      [this, requestId, report = report_](SimulatedCoordinator& coordinator) {
        return std::pair(
            requestId == requestCount_ ? coordinator.handlePodReport(report) : PodCommand(),
            world().coordinatorStartCount);
      },
      [this, requestId](const std::pair<PodCommand, int>& response) {
        if (requestId != requestCount_) return;
        requestDeadline_ = world().now;
        applyCommand(response.first, response.second);
      });
}

void SimulatedCommandPod::applyCommand(const PodCommand& command, int coordinatorStartCount) {
  if (command.kind == PodCommand::Kind::Stop) isStopping_ = true;
  if (command.kind != PodCommand::Kind::Start || isDraining()) return;
  world().trace("pod {} starts rank {} of attempt {}", id.pod, command.rank, command.attempt);
  report_ = {.pod = id.pod,
             .attempt = command.attempt,
             .rank = command.rank,
             .pods = command.pods,
             .isRunning = true,
             .workers = report_.workers};
  attempt_ = &world().attempts.at({coordinatorStartCount, command.attempt});
  attempt_->runningRanks.insert(command.rank);
  isStopping_ = false;
  lastProgressAt_ = world().now;
}

}  // namespace lockstep::simulation
