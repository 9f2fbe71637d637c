#pragma once

#include <deque>

#include "protocol/messages.h"

namespace lockstep {

// The next action of a worker. From Connect to Finalize, the worker is a member of a generation: a
// numbered, fixed set of workers that share one communicator. The source rank is the member whose
// training state the other members copy.
enum class Stage : uint8_t {
  Join,       // Send a JoinRequest and wait for the response.
  Save,       // Checkpoint a state that no other worker has, before a graceful exit.
  Connect,    // Create the communicator.
  Restore,    // On the source rank, initialize the state or load a checkpoint.
  SyncState,  // Transfer the source rank's state to the ranks that lack it.
  Confirm,    // Run a barrier, which proves that every member has the state.
  Step,       // Run training steps.
  Finalize,   // Evaluate the final model, and submit its files to the coordinator.
  Exit
};

struct StepResult {
  double time;
  double loss;
};

// A worker's side of the membership protocol in docs/architecture.md, as a pure state machine. The
// caller executes stage() and reports the outcome.
class Participant {
 public:
  Participant(WorkerId id, std::string hostIdentity);

  Stage stage() const { return stage_; }
  StateVersion version() const { return self_.version; }
  // Returns the record of the step that produced the current state. After Stage::Restore, only its
  // `step` field is set.
  const StepRecord& lastStep() const { return lastStep_; }

  // With local SGD, several steps commit at once. This returns the log records of the earlier steps
  // that committed together with lastStep().
  const std::vector<StepRecord>& getPrecedingSteps() const { return precedingSteps_; }
  const Generation& generation() const { return generation_; }
  int rank() const { return rank_; }

  // These two methods are called in Stage::Join.
  MemberInfo makeMemberInfo();
  void applyJoinResponse(const JoinResponse& response, int64_t totalSteps);
  // Returns the ranks that receive the state in Stage::SyncState.
  std::vector<int> getReceiverRanks() const;
  // Returns true if the state must be received into a spare buffer, to preserve the current state
  // in case the source rank dies during the transfer.
  bool mustPreserveState() const;
  // These three methods report that the current stage succeeded. The worker must have fully
  // received, loaded or updated its training state before the call.
  void onStateSynced(const StepRecord& sourceLastStep, std::vector<StepRecord> precedingSteps = {});
  void onStepsCompleted(std::span<const StepResult> steps, bool shouldReconfigure);
  void advance();
  // Replaces the step count that applyJoinResponse set, for example to stop early. All members must
  // set the same value, before they report the step or the barrier at which it takes effect.
  void setTotalSteps(int64_t totalSteps) { totalSteps_ = totalSteps; }
  // Marks lastStep() as committed, which means that every member has completed it, and queues its
  // records for logging. Call this when a later collective has completed, even if the stage then
  // fails.
  void commitLastStep();
  // Reports that the current stage failed, and returns to Stage::Join.
  void abandonGeneration(std::optional<int> unresponsiveRank = std::nullopt);

  // Discards this worker's training state, for example a shard that is unusable because other
  // ranks' shards are lost. The worker then rejoins without state.
  void discardState();

  // The remaining methods may be called in any stage.
  void startDraining() { self_.isDraining = true; }  // Requests a graceful exit from the job.
  bool hasSentJoinRequest() const { return self_.sequenceNumber > 0; }
  Heartbeat makeHeartbeat(bool withRecords) const;
  // Returns true if the generation must be aborted.
  bool applyHeartbeatResponse(int64_t requestGeneration, const HeartbeatResponse& response);
  // Returns true if the coordinator has asked the members to end this generation and rejoin.
  bool isReconfigureRequested() const { return isReconfigureRequested_; }
  // Returns the progress and the unlogged step records. `savedStep` is the step of a checkpoint
  // that was just written, or 0. A checkpoint commits its step, so its record is included too.
  WorkerReport makeReport(int64_t savedStep = 0) const;
  // Returns true if the unlogged records do not fit in one report.
  bool hasBacklog() const { return unloggedRecords_.size() > kMaxRecordsPerReport; }

 private:
  static constexpr size_t kMaxRecordsPerReport = 10'000;

  bool isMember() const { return stage_ >= Stage::Connect && stage_ <= Stage::Finalize; }
  bool shouldLog(const StepRecord& record) const;

  Stage stage_ = Stage::Join;
  MemberInfo self_;
  Generation generation_;
  int rank_ = 0;
  int64_t totalSteps_ = 0;
  int64_t logEvery_ = 1;
  bool isReconfigureRequested_ = false;
  bool agreedToReconfigure_ = false;
  std::vector<StepRecord> precedingSteps_;
  StepRecord lastStep_;
  StepRecord lastCommittedStep_;
  std::deque<StepRecord> unloggedRecords_;
};

}  // namespace lockstep
