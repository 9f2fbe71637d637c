#include "elastic/participant.h"

#include <algorithm>

#include "base/error.h"

namespace lockstep {

Participant::Participant(WorkerId id, std::string hostIdentity)
    : self_{.worker = id, .hostIdentity = std::move(hostIdentity)} {}

MemberInfo Participant::makeMemberInfo() {
  ++self_.sequenceNumber;
  return self_;
}

void Participant::applyJoinResponse(const JoinResponse& response, int64_t totalSteps) {
  if (response.kind == JoinAction::Save) stage_ = Stage::Save;
  if (response.kind == JoinAction::Exit) stage_ = Stage::Exit;
  if (response.kind != JoinAction::Train) return;

  generation_ = response.generation;
  const auto member = std::ranges::find(generation_.members, self_.worker, &MemberInfo::worker);
  ensure(member != generation_.members.end() && member->version == self_.version,
         "a generation must list this worker with its current state version");
  rank_ = static_cast<int>(member - generation_.members.begin());
  self_.lastGeneration = generation_.number;
  self_.unreachablePeer.reset();
  totalSteps_ = totalSteps;
  logEvery_ = response.spec.training.logEvery;
  isReconfigureRequested_ = false;
  agreedToReconfigure_ = generation_.isForCheckpoint();
  stage_ = Stage::Connect;
}

std::vector<int> Participant::getReceiverRanks() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(generation_.members); ++rank) {
    if (rank != generation_.sourceRank && generation_.members[rank].version != generation_.start) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

bool Participant::mustPreserveState() const {
  return self_.version.exists();
}

void Participant::onStateSynced(const StepRecord& sourceLastStep,
                                std::vector<StepRecord> precedingSteps) {
  precedingSteps_ = std::move(precedingSteps);
  self_.version = generation_.start;
  lastStep_ = sourceLastStep;
  stage_ = Stage::Confirm;
}

void Participant::onStepsCompleted(std::span<const StepResult> steps, bool shouldReconfigure) {
  // Every member has contributed to this step, so every member has completed the previous step.
  commitLastStep();
  precedingSteps_.clear();
  for (const StepResult& step : steps) {
    if (&step != steps.data() && shouldLog(lastStep_)) precedingSteps_.push_back(lastStep_);
    self_.version = {self_.version.step + 1, generation_.number};
    lastStep_ = {self_.version.step, step.time, step.loss, std::ssize(generation_.members),
                 generation_.number};
  }
  agreedToReconfigure_ = shouldReconfigure;
  if (shouldReconfigure || self_.version.step >= totalSteps_) stage_ = Stage::Confirm;
}

void Participant::advance() {
  if (stage_ == Stage::Connect) {
    const bool shouldRestore =
        rank_ == generation_.sourceRank && generation_.source != StateSource::Member;
    stage_ = shouldRestore ? Stage::Restore : Stage::SyncState;
  } else if (stage_ == Stage::Restore) {
    self_.version = generation_.start;
    precedingSteps_.clear();
    lastStep_ = {.step = generation_.start.step};
    stage_ = Stage::SyncState;
  } else if (stage_ == Stage::Confirm) {
    commitLastStep();
    stage_ = agreedToReconfigure_ ? Stage::Join : Stage::Step;
    if (self_.version.step >= totalSteps_) stage_ = Stage::Finalize;
  } else {
    // The worker also rejoins after Stage::Finalize, because only the coordinator knows whether the
    // final model has been written to the output directory.
    stage_ = Stage::Join;
  }
}

void Participant::abandonGeneration(std::optional<int> unresponsiveRank) {
  if (unresponsiveRank) self_.unreachablePeer = generation_.members.at(*unresponsiveRank).worker;
  stage_ = Stage::Join;
}

void Participant::discardState() {
  self_.version = {};
  precedingSteps_.clear();
  lastStep_ = lastCommittedStep_ = {};
  stage_ = Stage::Join;
}

bool Participant::shouldLog(const StepRecord& record) const {
  return record.workers > 0 && (record.step % logEvery_ == 0 || record.step == totalSteps_);
}

void Participant::commitLastStep() {
  if (lastStep_.step > lastCommittedStep_.step) {
    unloggedRecords_.append_range(precedingSteps_);
    if (shouldLog(lastStep_)) unloggedRecords_.push_back(lastStep_);
  }
  lastCommittedStep_ = lastStep_;
}

WorkerReport Participant::makeReport(int64_t savedStep) const {
  const auto count =
      static_cast<ptrdiff_t>(std::min(unloggedRecords_.size(), kMaxRecordsPerReport));
  WorkerReport report{.worker = self_.worker,
                      .finished = lastCommittedStep_,
                      .records = {unloggedRecords_.begin(), unloggedRecords_.begin() + count}};
  if (lastStep_.step == savedStep && !hasBacklog()) {
    report.records.append_range(precedingSteps_);
    if (shouldLog(lastStep_)) report.records.push_back(lastStep_);
  }
  return report;
}

Heartbeat Participant::makeHeartbeat(bool withRecords) const {
  return {.generation = isMember() ? generation_.number : 0,
          .isDraining = self_.isDraining,
          .report = withRecords
                        ? makeReport()
                        : WorkerReport{.worker = self_.worker, .finished = lastCommittedStep_}};
}

bool Participant::applyHeartbeatResponse(int64_t requestGeneration,
                                         const HeartbeatResponse& response) {
  while (!unloggedRecords_.empty() && unloggedRecords_.front().step <= response.loggedStep)
    unloggedRecords_.pop_front();
  if (!isMember() || requestGeneration != generation_.number) return false;
  isReconfigureRequested_ = response.action == HeartbeatAction::Reconfigure;
  return response.action == HeartbeatAction::Abort;
}

}  // namespace lockstep
