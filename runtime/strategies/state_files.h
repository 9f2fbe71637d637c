#pragma once

#include <future>

#include "coordinator_client/output_directory.h"
#include "elastic/heartbeat_agent.h"
#include "strategies/rank_state_manager.h"
#include "strategies/state_manager.h"

namespace lockstep {

// Reads and writes snapshots in the job's output directory. It writes only to the staging
// directory; the coordinator decides which files move to their final paths. Its methods throw
// InputError.
class StateFiles {
 public:
  StateFiles(StateManager& stateManager, HeartbeatAgent& heartbeatAgent,
             const OutputDirectory& outputDirectory);

  // Writes `state` in the background. Call waitForCheckpoint() before taking the snapshot, so that
  // only one is in memory.
  void beginCheckpoint(StateVersion version, Snapshot state, RankTensors rankTensors = {});
  // Returns false if no checkpoint had begun since the last call.
  bool waitForCheckpoint();
  // Returns whether the last checkpoint is complete, and began at least `interval` before `now`.
  bool isCheckpointDue(TimePoint now, Duration interval);
  // Returns null if the checkpoint is corrupt, after reporting that to the coordinator.
  Snapshot readCheckpoint(StateVersion version, RankTensors& rankTensors);

  // Waits for any pending checkpoint, and then writes the final model to the staging directory.
  void writeModel(StateVersion version, const Snapshot& state,
                  const std::optional<ValidationMetrics>& validation);

 private:
  StateManager& stateManager_;
  HeartbeatAgent& heartbeatAgent_;
  CoordinatorClient client_;  // In use by the background thread while a write is pending.
  const OutputDirectory& outputDirectory_;
  TimePoint lastCheckpointStartTime_ = Clock::now();
  std::future<void> pendingWrite_;
};

}  // namespace lockstep
