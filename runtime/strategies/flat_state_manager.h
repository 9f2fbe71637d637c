#pragma once

#include "strategies/state_manager.h"

namespace lockstep {

// A range of the full state, and its offset in a rank's local state.
struct ShardRange {
  IndexRange range;
  size_t offset;
};

struct ModelDescription {
  TensorMetadata metadata;
  std::string configuration;  // If not empty, the text of the model's configuration file.
};

// A state that is one flat buffer of floats, of which a rank may hold only a shard.
class FlatState {
 public:
  virtual ~FlatState() = default;

  // These return the names, shapes and offsets of tensors in the full state. modelDescriptors() is
  // a subset of stateDescriptors().
  virtual std::vector<TensorDescriptor> modelDescriptors() const = 0;
  virtual std::vector<TensorDescriptor> stateDescriptors() const = 0;
  virtual ModelDescription describeModel() const = 0;
  // Initializes `fullState`, which is zeroed host memory.
  virtual void initializeState(std::span<float> fullState) const = 0;

  virtual std::vector<ShardRange> getShardRanges(ShardSpec shard) const = 0;
  // Returns the device memory of `shard`. If a different shard is allocated, this frees that shard
  // and returns zeroed memory.
  virtual std::span<float> allocateShard(ShardSpec shard) = 0;
};

// With a `spillDirectory` the state may be sharded, and no rank needs memory for all of it:
// snapshots are memory-mapped files in that directory.
std::unique_ptr<StateManager> makeFlatStateManager(FlatState& state, Device& device,
                                                   const std::optional<Path>& spillDirectory);

}  // namespace lockstep
