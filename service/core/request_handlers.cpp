// The parts of CoordinatorCore that handle requests from workers and pods.

#include <algorithm>

#include <fmt/core.h>

#include "core/coordinator_core.h"
#include "results/publishing.h"

namespace lockstep {

void CoordinatorCore::ingestReport(const WorkerReport& report) {
  const WorkerId worker = report.worker;
  if (!pods_.contains(worker.pod) || worker.index < 0 || worker.index >= workersPerPod_) return;
  progress_.recordReport(report);
  if (!outcome_.hasOutputFailed) effects_.appendSteps(report.records);
}

HeartbeatResponse CoordinatorCore::handleHeartbeat(const Heartbeat& heartbeat) {
  // The heartbeat interval grows so that all workers of a job together stay below this rate.
  constexpr double kMaxHeartbeatsPerSecond = 4000;
  ingestReport(heartbeat.report);
  // The second field is the step up to which the worker may discard its step records. After
  // failJob(), no step is logged and no checkpoint is saved, so the unlogged steps will be
  // recomputed and their records are not needed.
  return {
      membership_.handleHeartbeat(heartbeat),
      outcome_.hasOutputFailed ? heartbeat.report.finished.step : effects_.getLoggedStep(),
      std::min(spec_.workers() / kMaxHeartbeatsPerSecond, spec_.sync.heartbeatTimeoutSeconds / 4)};
}

void CoordinatorCore::handleJoin(const JoinRequest& join) {
  ingestReport(join.report);
  if (join.pvcListing) {
    membership_.setCheckpoint(findLatestCheckpoint(join.pvcListing->files));
    if (hasQuarantinedCheckpoint(join.pvcListing->files)) membership_.markHadCheckpoint();
  }
  membership_.handleJoin(join);
  advanceMembership();
}

JoinResponse CoordinatorCore::makeTrainResponse() const {
  return {JoinAction::Train, generation(), generationSpec_};
}

void CoordinatorCore::handleStoreAccess(const StoreRequest& access) {
  if (!access.value || !membership_.isRendezvousOpen(access.generation)) return;
  store_.setValue(access.key, *access.value);
  effects_.wakePendingRequests();
}

std::optional<StoreResponse> CoordinatorCore::findStoreResponse(const StoreRequest& access) const {
  if (!membership_.isRendezvousOpen(access.generation)) {
    return StoreResponse{.hasGenerationEnded = true};
  }
  if (access.value) return StoreResponse();
  std::optional<std::string> value = store_.findValue(access.key);
  if (!value) return std::nullopt;
  return StoreResponse{.value = std::move(value)};
}

void CoordinatorCore::handleFatalError(const FatalErrorReport& error) {
  if (outcome_.fatalError.empty()) outcome_.hasDiverged = error.hasDiverged;
  setFatalError(error.code.value_or(ErrorCode::InvalidInput),
                error.cause.substr(0, kMaxErrorMessageBytes));
  effects_.wakeController();
  ingestReport(error.report);
}

void CoordinatorCore::handleWorkerExit(const WorkerExited& exit) {
  const auto found = pods_.find(exit.worker.pod);
  if (found == pods_.end()) return;
  PodTracking& pod = found->second;
  ++pod.exitedWorkerCount;
  if (!exit.crash.empty() && pod.crashMessage.empty()) {
    pod.crashMessage = describe(exit.worker) + (spec_.isCommand() ? ": " : " ") +
                       exit.crash.substr(0, kMaxErrorMessageBytes);
    recordEvent(EventKind::Failure, pod.crashMessage.substr(0, pod.crashMessage.find('\n')));
    // The remaining lines are the stack trace of a stalled worker. With spec.command, they are
    // already in the pod's output.
    if (const size_t end = pod.crashMessage.find('\n');
        end != std::string::npos && !spec_.isCommand() && !outcome_.hasOutputFailed) {
      effects_.appendPodOutput(pod.crashMessage.substr(end + 1) + "\n");
    }
  }
  membership_.removeWorker(exit.worker);
  advanceMembership();
}

bool CoordinatorCore::handlePodReport(const PodReport& report) {
  if (!pods_.contains(report.pod)) return false;
  pods_[report.pod].hasJoined = true;
  pods_[report.pod].isDraining = report.isDraining;
  for (const WorkerReport& worker : report.workers) {
    ingestReport(worker);
    membership_.handleHeartbeat({.report = worker});
  }
  if (!report.output.empty() && !outcome_.hasOutputFailed) effects_.appendPodOutput(report.output);
  supervisor_.recordReport(report);
  advanceCommand();
  return true;
}

bool CoordinatorCore::acceptCheckpoint(const CheckpointWritten& written) {
  if (outcome_.hasOutputFailed) return false;
  ingestReport(written.report);
  return true;
}

void CoordinatorCore::onCheckpointPublished(StateVersion latest) {
  membership_.setCheckpoint(latest);
  advanceMembership();
}

void CoordinatorCore::onCheckpointQuarantined(const CheckpointCorrupt& corrupt,
                                              StateVersion latest) {
  membership_.setCheckpoint(latest);
  recordEvent(EventKind::Failure,
              fmt::format("skipping the corrupt checkpoint of step {}{}: {}", corrupt.version.step,
                          latest.exists() ? fmt::format(" and falling back to step {}", latest.step)
                                          : ", the only checkpoint",
                          corrupt.cause.substr(0, kMaxErrorMessageBytes)));
}

bool CoordinatorCore::acceptModel(const ModelWritten& written) {
  ingestReport(written.report);
  // The job's step count may have been changed since the worker wrote the model, and the staged
  // files of a removed pod are discarded.
  const int64_t totalSteps = spec_.training.totalSteps(written.report.epoch.steps);
  const bool isFinalStep =
      spec_.isCommand() ? written.version.step >= totalSteps : written.version.step == totalSteps;
  return !outcome_.model && !outcome_.hasOutputFailed && isFinalStep &&
         pods_.contains(written.report.worker.pod);
}

void CoordinatorCore::onModelPublished(const ModelWritten& written) {
  outcome_.model = written;
  outcome_.hasSucceeded = true;
  advanceMembership();
  effects_.wakeController();
}

// While the job trains, the pod of rank 0 copies the coordinator's status, report and logs to the
// output PVC. The last pod to stop makes the final copy. That pod is reported to the controller as
// exited, so that the job reaches its final phase and the pod has a final status to copy.
CoordinatorCore::MirrorAction CoordinatorCore::handleMirror(int pod) {
  const auto hasWorkers = [&](const auto& entry) {
    return entry.second.exitedWorkerCount < workersPerPod_;
  };
  if (const auto found = pods_.find(pod); found != pods_.end() && hasWorkers(*found)) {
    const std::vector<MemberInfo>& members = generation().members;
    const bool hasRankZero = !members.empty() && members.front().worker.pod == pod;
    return hasRankZero ? MirrorAction::Copy : MirrorAction::Wait;
  }
  const auto isTraining = [&](const auto& entry) {
    return entry.second.hasJoined && hasWorkers(entry);
  };
  const bool isEnding = !canStartWork() || outcome_.hasSucceeded;
  if (!isEnding || std::ranges::any_of(pods_, isTraining) || finalMirrorPod_.value_or(pod) != pod) {
    return MirrorAction::Finish;
  }
  finalMirrorPod_ = pod;
  effects_.wakeController();
  return isStopped_ ? MirrorAction::CopyFinal : MirrorAction::Wait;
}

}  // namespace lockstep
