#pragma once

#include "strategies/flat_state_manager.h"

namespace lockstep {

// The ranges of the state that each rank holds, by rank.
using ShardMap = std::vector<std::vector<ShardRange>>;

// The copies that turn one sharding of a state into another. All ranks compute the same plan.
class ReshardPlan {
 public:
  // Returns nullopt if no rank in `current` holds some part of `target`.
  static std::optional<ReshardPlan> create(const ShardMap& current, const ShardMap& target);

  // Fills `output`, this rank's target state, from the `input` of all ranks. Both are in host
  // memory or, given a `device`, in its memory.
  void execute(Communicator& comm, std::span<float> input, std::span<float> output,
               Device* device = nullptr) const;

 private:
  struct Copy {
    int sourceRank;
    int targetRank;
    size_t sourceOffset;
    size_t targetOffset;
    size_t count;
  };

  // Finds a rank that holds range.begin, and returns the Copy of as much of `range` as that rank
  // holds contiguously. Returns nullopt if there is no such rank.
  static std::optional<Copy> findSource(const ShardMap& current, int targetRank, IndexRange range);

  std::vector<Copy> copies_;
};

}  // namespace lockstep
