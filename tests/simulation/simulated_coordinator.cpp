#include "simulation/simulated_coordinator.h"

#include <algorithm>

#include "protocol/file_names.h"
#include "results/publishing.h"
#include "simulation/simulated_pod.h"

namespace lockstep::simulation {

SimulatedCoordinator::SimulatedCoordinator(World& world)
    : world_(world),
      disk_(world.disk),
      core_({.spec = world.spec,
             .generation = disk_.generation,
             .outcome = disk_.controllerState.outcome,
             .lastLoggedStep = disk_.lastLoggedStep,
             .latestCheckpoint = disk_.getLatestCheckpoint(),
             .hadCheckpoint = disk_.hadCheckpoint,
             .pods = observePods()},
            *this),
      trackedGeneration_(core_.generation().number) {
  discardStagedFiles();
}

void SimulatedCoordinator::emitEvent(EventKind /*kind*/, const std::string& message) {
  world_.trace("{}", message);
  if (!message.contains("no heartbeat")) return;
  for (const auto& [pod, reconcileCount] : reconcilesSinceHeartbeat_) {
    require(
        !message.starts_with(describe({pod, 0})) || reconcileCount * kTick > kHeartbeatTimeout / 4,
        "the heartbeat timeout advances only while the coordinator runs");
  }
}

void SimulatedCoordinator::appendSteps(std::span<const StepRecord> records) {
  for (const StepRecord& record : records) {
    if (record.step <= getLoggedStep()) continue;
    require(record.step == getLoggedStep() + 1, "the step log has no gaps");
    require(record.step <= world_.maxCommittedStep || record.step == checkpointedStep_,
            "only a committed step is logged");
    disk_.lastLoggedStep = record;
  }
}

void SimulatedCoordinator::checkStartStep(int64_t startStep) {
  int64_t recoverableStep = disk_.getLatestCheckpoint().step;
  for (const int number : disk_.pods) {
    const SimulatedPod& pod = *world_.pods[number];
    if (!pod.exit) recoverableStep = std::max(recoverableStep, pod.committedStep);
  }
  int64_t& committedStep = world_.maxCommittedStepSinceRollback;
  require(startStep >= std::min(committedStep, recoverableStep),
          "no committed step is rolled back while a worker or a checkpoint holds it");
  require(startStep >= committedStep || world_.mayHaveLostState,
          "a graceful exit loses no committed step");
  committedStep = std::min(committedStep, startStep);
}

void SimulatedCoordinator::trackGeneration() {
  const Generation& generation = core_.generation();
  if (std::exchange(trackedGeneration_, generation.number) == generation.number) return;
  for (const MemberInfo& member : generation.members) {
    world_.trace("  pod {} at step {}", member.worker.pod, member.version.step);
  }
  require(!world_.groups.contains(generation.number), "no generation number is used twice");
  require(generation.source != StateSource::Fresh || !disk_.hadCheckpoint,
          "a job that has had a checkpoint is never initialized again");
  checkStartStep(generation.start.step);
  SimulatedProcessGroup& group = world_.groups[generation.number];
  for (const MemberInfo& member : generation.members) group.ids.push_back(member.worker);
  group.members.resize(group.ids.size());
}

// Reports a pod's exit only after a random delay, like Kubernetes.
PodStates SimulatedCoordinator::observePods() {
  PodStates states;
  for (const int number : disk_.pods) {
    SimulatedPod& pod = *world_.pods[number];
    pod.isExitVisible = pod.isExitVisible || (pod.exit && world_.sampleBernoulli(0.6));
    states[number].exit = pod.isExitVisible ? pod.exit : std::nullopt;
  }
  return states;
}

void SimulatedCoordinator::discardStagedFiles() {
  disk_.applyFileOps(planDiscardStaged(disk_.listFiles(), core_.getPodNumbers()));
}

void SimulatedCoordinator::reconcileOnce() {
  const JobSpec& spec = world_.spec;
  for (const int pod : disk_.pods) ++reconcilesSinceHeartbeat_[pod];
  core_.updateSpec(spec);
  Observation observation = core_.observe(observePods());
  observation.isShuttingDown = world_.isServiceShuttingDown;
  trackGeneration();
  const bool isOutOfMemory =
      world_.hasFailedAllocation && observation.fatalErrorCode == ErrorCode::ResourceExhausted;
  if (!observation.fatalError.empty() && !isOutOfMemory && !disk_.controllerState.hasOutcome()) {
    require(disk_.hadCheckpoint && world_.hasCorruptedCheckpoint,
            "a job fails only if its checkpoints are corrupt");
    checkStartStep(0);
  }
  if (std::ranges::any_of(observation.pods, &PodObservation::isStallTimeoutExceeded)) {
    world_.mayHaveLostState = true;
  }
  const PodActions actions = reconcile(spec, observation, disk_.controllerState);
  core_.prepareActions(actions, getDesiredPodCount(spec, disk_.controllerState) == 0,
                       spec.workersPerPod);
  trackGeneration();
  if (!actions.remove.empty()) discardStagedFiles();

  for (const auto& [path, file] : disk_.files) {
    require(file.state.step >= 0 || path.starts_with(kStagingDirectory),
            "a published file is never partially written");
  }
  for (const int pod : actions.stop) world_.pods[pod]->terminate();
  for (const int pod : actions.kill) {
    world_.trace("the controller kills pod {}", pod);
    world_.pods[pod]->kill();
  }
  for (const int pod : actions.remove) disk_.pods.erase(pod);
  for (const int pod : actions.start) world_.startPod(pod);
  // The user retries a job that has run out of memory.
  if (disk_.pods.empty() && disk_.controllerState.failureReason == "ResourceExhausted") {
    disk_.controllerState.reopen();
    core_.reopen(disk_.getLatestCheckpoint());
  }
}

HeartbeatResponse SimulatedCoordinator::handleHeartbeat(const Heartbeat& request) {
  reconcilesSinceHeartbeat_[request.report.worker.pod] = 0;
  return core_.handleHeartbeat(request);
}

JoinResponse SimulatedCoordinator::handleJoin(const JoinRequest& request) {
  core_.handleJoin(request);
  trackGeneration();
  const JoinAction action = core_.getJoinAction(request.member.worker);
  return action == JoinAction::Train ? core_.makeTrainResponse() : JoinResponse{action};
}

bool SimulatedCoordinator::exchangeKeys(const Generation& generation, int rank) {
  const std::string value = std::to_string(generation.number);
  const StoreRequest write{generation.number, std::to_string(rank), value};
  core_.handleStoreAccess(write);
  if (core_.findStoreResponse(write)->hasGenerationEnded) return false;
  for (size_t peer = 0; peer < generation.members.size(); ++peer) {
    const auto response = core_.findStoreResponse({generation.number, std::to_string(peer)});
    require(!response || response->value == value, "members connect only within their generation");
  }
  return true;
}

void SimulatedCoordinator::checkStartCommand(const PodReport& report, const PodCommand& command) {
  require(!report.isRunning, "a pod starts an attempt only after it has stopped the previous one");
  require(command.pods >= world_.spec.minReplicas, "an attempt has at least minReplicas pods");
  Attempt& attempt =
      world_.attempts
          .try_emplace({world_.coordinatorStartCount, command.attempt},
                       Attempt{.size = command.pods,
                               .remainingTicks = static_cast<int>(world_.spec.training.steps)})
          .first->second;
  require(command.pods == attempt.size && command.rank < attempt.size,
          "all pods of an attempt get the same world size, and a rank below it");
  require(attempt.podByRank.try_emplace(command.rank, report.pod).first->second == report.pod,
          "each rank of an attempt goes to one pod");
}

PodCommand SimulatedCoordinator::handlePodReport(const PodReport& request) {
  reconcilesSinceHeartbeat_[request.pod] = 0;
  if (!core_.handlePodReport(request)) return {};
  PodCommand command = core_.getPodCommand(request.pod);
  if (command.kind == PodCommand::Kind::Start) checkStartCommand(request, command);
  return command;
}

Empty SimulatedCoordinator::handleCheckpointWritten(const CheckpointWritten& request) {
  checkpointedStep_ = request.version.step;
  const bool isAccepted = core_.acceptCheckpoint(request);
  checkpointedStep_ = 0;
  if (!isAccepted) return {};
  disk_.applyFileOps(planPublishCheckpoint(disk_.listFiles(), request.version,
                                           request.report.worker, core_.spec().checkpoint.keep));
  const StateVersion latest = disk_.getLatestCheckpoint();
  if (latest.exists()) {
    disk_.hadCheckpoint = true;
    world_.checkStateVersion(latest, disk_.files.at(getCheckpointPath(latest)).state);
    world_.trace("the latest checkpoint is at step {}", latest.step);
  }
  core_.onCheckpointPublished(latest);
  trackGeneration();
  return {};
}

Empty SimulatedCoordinator::handleCorruptCheckpoint(const CheckpointCorrupt& request) {
  disk_.applyFileOps(planQuarantine(disk_.listFiles(), request.version));
  core_.onCheckpointQuarantined(request, disk_.getLatestCheckpoint());
  return {};
}

Empty SimulatedCoordinator::handleModelWritten(const ModelWritten& request) {
  if (!core_.acceptModel(request)) return {};
  disk_.applyFileOps(planPublishModel(disk_.listFiles(), request.version, request.report.worker));
  if (!disk_.files.contains(kModelFile)) return {};
  require(disk_.files.at(kModelFile).state.step == world_.spec.training.steps,
          "the published model is that of the last step");
  disk_.hasModel = true;
  core_.onModelPublished(request);
  return {};
}

}  // namespace lockstep::simulation
