#pragma once

#include "strategies/training_task.h"

namespace lockstep {

// A full training state in host memory.
using Snapshot = std::shared_ptr<const Mapping>;

// After a rendezvous: which rank has the state to continue from, and which ranks need it.
struct StateTransfer {
  int sourceRank;
  std::vector<int> receivers;
  bool mustKeepStateOnFailure;  // Whether this rank's old state must survive a failed transfer.
  ShardSpec targetShard;

  bool hasReceiver(int rank) const { return std::ranges::contains(receivers, rank); }
  // Copies `bytes` from the source rank to the receivers. All ranks call it.
  void transfer(Communicator& comm, Bytes bytes, OptionalStream stream = {}) const;
};

// Moves a task's state between ranks, and to and from files. It reports failures as InputError.
class StateManager {
 public:
  virtual ~StateManager() = default;

  virtual Snapshot createInitialState() = 0;
  // Throws CorruptCheckpoint.
  virtual Snapshot readCheckpoint(const Path& file, int64_t step) = 0;
  // Runs concurrently with training steps, so it must read only `state`, not the live state.
  virtual void writeCheckpoint(const Path& file, int64_t step, const Snapshot& state,
                               const TensorBytes& rankTensors) const = 0;
  // Returns the text of the model's configuration file, which is empty if it has none.
  virtual std::string writeModel(const Path& file, const Snapshot& state) = 0;

  // Loads `state` on the source rank, before syncState.
  virtual void loadSnapshot(Snapshot state) = 0;
  // Gives each rank its state after a rendezvous. A collective call, which returns false on all
  // ranks if no rank holds some shard of the state.
  virtual bool syncState(Communicator& comm, const StateTransfer& transfer) = 0;
  // Returns whether this rank holds the full state.
  virtual bool isReplicated() const { return true; }
  // Unless isReplicated(), all ranks call it with `comm`, and only rank 0 gets the result.
  virtual Snapshot takeSnapshot(Communicator* comm) = 0;
};

}  // namespace lockstep
