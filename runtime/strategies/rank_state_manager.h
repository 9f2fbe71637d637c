#pragma once

#include "strategies/sync_strategy.h"

namespace lockstep {

// The tensors of a checkpoint that hold each rank's RankState, with the memory that they view.
struct RankTensors {
  TensorBytes tensors;
  std::shared_ptr<const void> storage;
};

// Carries each rank's RankState into checkpoints, and across a rendezvous whose set of workers
// (Generation) starts from the same StateVersion with the same worker count.
class RankStateManager {
 public:
  // The state of all ranks may not fit in memory, so it is gathered in a file in `spillDirectory`.
  explicit RankStateManager(Path spillDirectory) : spillDirectory_(std::move(spillDirectory)) {}

  // A collective call, with no step in flight. Only rank 0 gets the tensors.
  RankTensors gather(Communicator& comm, SyncStrategy& strategy, StateVersion version);
  // Call it on the rank that has read the checkpoint of `version`, before restore().
  void setCheckpoint(StateVersion version, RankTensors tensors);
  // A collective call, before a generation's first step. It loads the state of every rank, from the
  // source rank's checkpoint or from the last gather(), or else loads that of no rank.
  void restore(Communicator& comm, SyncStrategy& strategy, const Generation& generation);
  // Frees all copies. Call it after a step, which makes them stale.
  void clear();

 private:
  struct Key {
    StateVersion version;
    int rank = 0;
    int rankCount = 0;

    bool operator==(const Key&) const = default;
  };

  // A collective call. Returns nullopt if the source rank has no checkpoint with rank tensors for
  // this generation.
  std::optional<RankState> scatter(Communicator& comm, const Generation& generation) const;

  Path spillDirectory_;
  Key key_;  // Identifies state_.
  RankState state_;
  StateVersion checkpointVersion_;
  RankTensors checkpoint_;
};

}  // namespace lockstep
