#pragma once

#include "elastic/participant.h"
#include "simulation/simulated_pod.h"

namespace lockstep::simulation {

// An elastic worker in its own pod. It executes the stages of Participant, the production state
// machine for a worker's side of the membership protocol.
class SimulatedWorker final : public SimulatedPod {
 public:
  SimulatedWorker(World& world, int number) : SimulatedPod(world, number), participant_(id, "") {}

  void tick() override;

 private:
  enum class CollectiveStatus : uint8_t { Pending, Complete, Failed };

  struct CheckpointWrite {
    StateVersion version;
    TrainingState state;
    bool isComplete = false;
  };

  void sendHeartbeat();
  void runStage();
  void sendJoin();
  void connectPeers();
  void restoreState();
  void syncState();
  void runStep();
  void finalizeTraining();
  CollectiveStatus pollCollective(Duration timeout);
  void recordCommittedStep(const SimulatedProcessGroup& group);
  void beginCheckpoint();
  void continueCheckpoint();

  Participant participant_;
  TrainingState state_;
  TimePoint nextHeartbeat_;
  TimePoint nextStepAt_;
  bool isAborted_ = false;

  int64_t pendingJoinSequenceNumber_ = 0;
  TimePoint joinDeadline_;
  int completedRoundCount_ = 0;
  std::optional<TimePoint> waitingSince_;

  std::optional<CheckpointWrite> checkpointWrite_;
  bool hasStartedWrite_ = false;
};

}  // namespace lockstep::simulation
