#include "strategies/reshard_plan.h"

#include <algorithm>

namespace lockstep {

// Starting the search at `targetRank` prefers a local copy, and spreads remote reads over ranks.
std::optional<ReshardPlan::Copy> ReshardPlan::findSource(const ShardMap& current, int targetRank,
                                                         IndexRange range) {
  const auto size = static_cast<int>(current.size());
  for (int distance = 0; distance < size; ++distance) {
    const int sourceRank = getRingNeighbor(targetRank, distance, size);
    for (const ShardRange& shard : current[sourceRank]) {
      if (range.begin < shard.range.begin || range.begin >= shard.range.end) continue;
      return Copy{sourceRank, targetRank, shard.offset + (range.begin - shard.range.begin), 0,
                  std::min(range.end, shard.range.end) - range.begin};
    }
  }
  return std::nullopt;
}

std::optional<ReshardPlan> ReshardPlan::create(const ShardMap& current, const ShardMap& target) {
  ReshardPlan plan;
  for (int rank = 0; rank < std::ssize(target); ++rank) {
    for (const auto& [range, offset] : target[rank]) {
      for (size_t covered = 0; covered < range.size(); covered += plan.copies_.back().count) {
        std::optional<Copy> copy = findSource(current, rank, {range.begin + covered, range.end});
        if (!copy) return std::nullopt;
        copy->targetOffset = offset + covered;
        plan.copies_.push_back(*copy);
      }
    }
  }
  return plan;
}

// All ranks process the copies in the same order, which prevents deadlock.
void ReshardPlan::execute(Communicator& comm, std::span<float> input, std::span<float> output,
                          Device* device) const {
  const OptionalStream stream = device == nullptr ? OptionalStream() : Stream::Compute;
  const int self = comm.rank();
  for (const auto& [sourceRank, targetRank, sourceOffset, targetOffset, count] : copies_) {
    if (sourceRank == self && targetRank == self) {
      const std::span<float> source = input.subspan(sourceOffset, count);
      if (device == nullptr) {
        std::ranges::copy(source, &output[targetOffset]);
      } else {
        copyOnDevice(*device, std::as_bytes(source), &output[targetOffset]);
      }
    } else if (sourceRank == self) {
      comm.send(input.subspan(sourceOffset, count), targetRank, stream);
    } else if (targetRank == self) {
      comm.receive(output.subspan(targetOffset, count), sourceRank, stream);
    }
  }
}

}  // namespace lockstep
