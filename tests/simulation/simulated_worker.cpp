#include "simulation/simulated_worker.h"

#include <algorithm>

namespace lockstep::simulation {

void SimulatedWorker::tick() {
  if (isDraining()) {
    participant_.startDraining();
    if (!participant_.hasSentJoinRequest()) {
      exit = ExitStatus();
      return;
    }
  }
  if (world().now >= nextHeartbeat_) sendHeartbeat();
  continueCheckpoint();
  if (!isReady()) return;
  for (int count = world().sampleInt(3); count > 0 && !exit; --count) runStage();
}

void SimulatedWorker::sendHeartbeat() {
  nextHeartbeat_ = world().now + 3 * kTick;
  const Heartbeat request = participant_.makeHeartbeat(/*withRecords=*/participant_.rank() == 0);
  callCoordinator([request](auto& coordinator) { return coordinator.handleHeartbeat(request); },
                  [this, generation = request.generation](const HeartbeatResponse& response) {
                    if (participant_.applyHeartbeatResponse(generation, response))
                      isAborted_ = true;
                  });
}

void SimulatedWorker::runStage() {
  switch (participant_.stage()) {
    case Stage::Join:
      return sendJoin();
    case Stage::Save:
      if (checkpointWrite_) return;
      hasStartedWrite_ = !hasStartedWrite_;
      return hasStartedWrite_ ? beginCheckpoint() : participant_.advance();
    case Stage::Connect:
      return connectPeers();
    case Stage::Restore:
      return restoreState();
    case Stage::SyncState:
      return syncState();
    case Stage::Confirm:
      if (pollCollective(kStallTimeout) == CollectiveStatus::Complete) participant_.advance();
      return;
    case Stage::Step:
      return runStep();
    case Stage::Finalize:
      return finalizeTraining();
    case Stage::Exit:
      require(isDraining() || world().disk.hasModel,
              "all workers stay until the model is published");
      world().trace("pod {} exits at step {}", id.pod, state_.step);
      exit = ExitStatus();
  }
}

void SimulatedWorker::sendJoin() {
  if (const int64_t previous = participant_.generation().number; previous > 0) {
    world().groups.at(previous).members.at(participant_.rank()).hasDisconnected = true;
  }
  if (world().now < joinDeadline_) return;
  const JoinRequest request{participant_.makeMemberInfo(), participant_.makeReport()};
  pendingJoinSequenceNumber_ = request.member.sequenceNumber;
  joinDeadline_ = world().now + 10 * kTick;
  callCoordinator(
      [request](auto& coordinator) { return coordinator.handleJoin(request); },
      [this, sequenceNumber = pendingJoinSequenceNumber_](const JoinResponse& response) {
        // The worker has closed the connection of any earlier request.
        if (sequenceNumber != pendingJoinSequenceNumber_) return;
        joinDeadline_ = world().now;
        participant_.applyJoinResponse(response, world().spec.training.steps);
        isAborted_ = false;
        completedRoundCount_ = 0;
        waitingSince_.reset();
        hasStartedWrite_ = false;
      });
}

// A collective may complete on some members and fail on others, but it completes on none before all
// have entered it.
SimulatedWorker::CollectiveStatus SimulatedWorker::pollCollective(Duration timeout) {
  SimulatedProcessGroup& group = world().groups.at(participant_.generation().number);
  const int round = completedRoundCount_ + 1;
  if (!waitingSince_) {
    waitingSince_ = world().now;
    SimulatedProcessGroup::Member& local = group.members[participant_.rank()];
    local.enteredRoundCount = round;
    local.contributions[round % 2] = state_;
    if (participant_.stage() == Stage::SyncState) local.lastStep = participant_.lastStep();
  }
  const Duration elapsed = world().now - *waitingSince_;
  std::optional<int> unresponsiveRank;
  bool isBlocked = false;
  bool hasFailed = isAborted_;
  for (int rank = 0; rank < std::ssize(group.ids); ++rank) {
    if (rank == participant_.rank()) continue;
    const SimulatedProcessGroup::Member& peer = group.members[rank];
    const int peerPod = group.ids[rank].pod;
    const bool isPartitioned = world().isPartitioned(id.pod, peerPod);
    const bool isMissing = isPartitioned || peer.enteredRoundCount < round;
    const bool isClosed = !isPartitioned && (peer.hasDisconnected || world().pods[peerPod]->exit);
    isBlocked = isBlocked || isMissing;
    hasFailed = hasFailed || (isClosed && (isMissing || world().sampleBernoulli(0.5)));
    if (isMissing && elapsed >= (isPartitioned ? kHeartbeatTimeout / 2 : timeout) &&
        (isPartitioned || !unresponsiveRank)) {
      unresponsiveRank = rank;
      hasFailed = hasFailed || elapsed >= kHeartbeatTimeout;
    }
  }
  if (hasFailed) {
    participant_.abandonGeneration(unresponsiveRank);
    return CollectiveStatus::Failed;
  }
  if (isBlocked) return CollectiveStatus::Pending;
  if (participant_.stage() == Stage::Confirm || participant_.stage() == Stage::Step) {
    recordCommittedStep(group);
  }
  completedRoundCount_ = round;
  waitingSince_.reset();
  return CollectiveStatus::Complete;
}

void SimulatedWorker::recordCommittedStep(const SimulatedProcessGroup& group) {
  const auto raise = [this](int64_t& step) { step = std::max(step, state_.step); };
  for (const WorkerId member : group.ids) raise(world().pods[member.pod]->committedStep);
  raise(world().maxCommittedStepSinceRollback);
  raise(world().maxCommittedStep);
}

void SimulatedWorker::connectPeers() {
  if (!waitingSince_ && participant_.generation().members.size() > 1) {
    SimulatedCoordinator* coordinator = world().coordinator.get();
    if (coordinator == nullptr || world().now < disconnectedUntil ||
        !coordinator->exchangeKeys(participant_.generation(), participant_.rank())) {
      return participant_.abandonGeneration();
    }
  }
  if (pollCollective(kHeartbeatTimeout) == CollectiveStatus::Complete) participant_.advance();
}

void SimulatedWorker::restoreState() {
  const StateVersion start = participant_.generation().start;
  if (participant_.generation().source == StateSource::Fresh) {
    state_ = {.step = 0};
  } else if (const auto file = world().disk.files.find(getCheckpointPath(start));
             file != world().disk.files.end() && !file->second.isCorrupt) {
    state_ = file->second.state;
  } else {
    callCoordinator(
        [start](auto& coordinator) { return coordinator.handleCorruptCheckpoint({start}); },
        [](Empty) {});
    return participant_.abandonGeneration();
  }
  participant_.advance();
}

void SimulatedWorker::syncState() {
  const Generation& generation = participant_.generation();
  const bool isReceiver =
      std::ranges::contains(participant_.getReceiverRanks(), participant_.rank());
  if (isReceiver && !participant_.mustPreserveState()) state_ = {};
  if (pollCollective(kStallTimeout) != CollectiveStatus::Complete) return;
  const SimulatedProcessGroup::Member& source =
      world().groups.at(generation.number).members[generation.sourceRank];
  if (isReceiver) state_ = source.contributions[completedRoundCount_ % 2];
  participant_.onStateSynced(isReceiver ? source.lastStep : participant_.lastStep());
  world().checkStateVersion(participant_.version(), state_);
  if (participant_.rank() == 0 && generation.source == StateSource::Fresh && !checkpointWrite_) {
    beginCheckpoint();
  }
}

void SimulatedWorker::runStep() {
  if (world().now < nextStepAt_) return;
  const int64_t generation = participant_.generation().number;
  SimulatedProcessGroup& group = world().groups.at(generation);
  const int round = completedRoundCount_ + 1;
  if (!waitingSince_ && participant_.isReconfigureRequested()) {
    group.reconfigureRound = std::min(group.reconfigureRound, round);
  }
  if (pollCollective(kStallTimeout) != CollectiveStatus::Complete) return;
  for (const SimulatedProcessGroup::Member& member : group.members) {
    require(member.contributions[round % 2] == state_, "all members step from the same state");
  }
  state_ = {state_.step + 1,
            (state_.bits + static_cast<uint64_t>(generation)) * 0x9E3779B97F4A7C15};
  nextStepAt_ = world().now + world().stepDuration;
  const bool shouldReconfigure = group.reconfigureRound <= round;
  participant_.onStepsCompleted(std::array{StepResult{}}, shouldReconfigure);
  world().checkStateVersion(participant_.version(), state_);
  if (participant_.rank() == 0 && !checkpointWrite_ && world().sampleBernoulli(0.1)) {
    beginCheckpoint();
  }
}

void SimulatedWorker::finalizeTraining() {
  if (!hasStartedWrite_) {
    if (pollCollective(kStallTimeout) != CollectiveStatus::Complete) return;
    if (participant_.rank() != 0) return participant_.advance();
    hasStartedWrite_ = true;
    if (!checkpointWrite_) beginCheckpoint();
  }
  if (checkpointWrite_) return;
  const StateVersion version = participant_.version();
  world().disk.files[Disk::getStagedPath(getStagedModelName(version, id))] = {state_};
  const ModelWritten request{version, std::nullopt, participant_.makeReport()};
  callCoordinator([request](auto& coordinator) { return coordinator.handleModelWritten(request); },
                  [](Empty) {});
  participant_.advance();
}

void SimulatedWorker::beginCheckpoint() {
  checkpointWrite_ = {participant_.version(), state_};
}

void SimulatedWorker::continueCheckpoint() {
  if (!checkpointWrite_ || world().sampleBernoulli(0.5)) return;
  const StateVersion version = checkpointWrite_->version;
  if (!checkpointWrite_->isComplete) {
    checkpointWrite_->isComplete = world().sampleBernoulli(0.5);
    world().disk.files[Disk::getStagedPath(getStagedCheckpointName(version, id))] = {
        checkpointWrite_->isComplete ? checkpointWrite_->state : TrainingState()};
    return;
  }
  const CheckpointWritten request{version, participant_.makeReport(version.step)};
  callCoordinator(
      [request](auto& coordinator) { return coordinator.handleCheckpointWritten(request); },
      [this, version](Empty) {
        if (checkpointWrite_ && checkpointWrite_->version == version) checkpointWrite_.reset();
      });
}

}  // namespace lockstep::simulation
