#pragma once

#include "core/coordinator_core.h"
#include "simulation/world.h"

namespace lockstep::simulation {

// Runs the product's CoordinatorCore and controller on the simulated clock and disk, and checks the
// invariants that are visible at the coordinator. A long poll returns immediately.
class SimulatedCoordinator final : public CoordinatorEffects {
 public:
  explicit SimulatedCoordinator(World& world);

  void reconcileOnce();
  HeartbeatResponse handleHeartbeat(const Heartbeat& request);
  JoinResponse handleJoin(const JoinRequest& request);
  PodCommand handlePodReport(const PodReport& request);
  Empty handleCheckpointWritten(const CheckpointWritten& request);
  Empty handleCorruptCheckpoint(const CheckpointCorrupt& request);
  Empty handleModelWritten(const ModelWritten& request);
  void handleFatalError(const FatalErrorReport& request) { core_.handleFatalError(request); }
  // Sets the rendezvous key of `rank` and reads those of its peers. Returns false if `generation`
  // has ended.
  bool exchangeKeys(const Generation& generation, int rank);

  TimePoint frozenUntil;

 private:
  PodStates observePods();
  void discardStagedFiles();
  // If `core_` has formed a generation (rendezvous round) since the last call, checks it and adds
  // its process group to World::groups.
  void trackGeneration();
  void checkStartStep(int64_t startStep);
  void checkStartCommand(const PodReport& report, const PodCommand& command);

  TimePoint getMonotonicTime() const override { return world_.now; }
  double getUnixTime() const override { return toSeconds(world_.now.time_since_epoch()); }
  void storeGeneration(const Generation& generation) override { disk_.generation = generation; }
  void emitEvent(EventKind kind, const std::string& message) override;
  void appendEvent(const TimelineEvent& /*event*/) override {}
  void appendInterval(const TimelineInterval& /*interval*/) override {}
  void appendSteps(std::span<const StepRecord> records) override;
  void appendLogMessage(std::string_view /*message*/) override {}
  void appendPodOutput(std::string_view /*lines*/) override {}
  int64_t getLoggedStep() const override { return disk_.lastLoggedStep.step; }
  void wakeController() override {}
  void wakePendingRequests() override {}

  World& world_;
  Disk& disk_;
  CoordinatorCore core_;
  int64_t trackedGeneration_;
  int64_t checkpointedStep_ = 0;  // Nonzero only while a CheckpointWritten request is handled.
  std::map<int, int> reconcilesSinceHeartbeat_;  // The key is the pod number.
};

}  // namespace lockstep::simulation
