#pragma once

#include <span>
#include <vector>

#include "base/typed_span.h"

namespace lockstep {

// Partitions a global batch into one local batch per rank. Every rank computes the same partition.
class BatchPartition {
 public:
  // With `fixedBounds`, micro-batches start at multiples of `microBatchSize`, and none is split
  // between ranks.
  BatchPartition(int workerCount, size_t microBatchSize, bool fixedBounds);

  // Replaces the constructor's arguments of the same names. All ranks must pass the same values.
  void setMicroBatching(size_t microBatchSize, bool fixedBounds);

  // Sets `microBatches` to the micro-batches of `rank`. There are none if its local batch is empty.
  void getMicroBatches(size_t batchSize, int rank, std::vector<IndexRange>& microBatches) const;
  // Counts the ranks that have a non-empty local batch.
  size_t countNonEmptyRanks(size_t batchSize) const;

  // Shifts samples toward the faster ranks. `busySeconds` is each rank's step time, excluding waits
  // for peers. Returns false if these times are already balanced.
  bool rebalance(std::span<const double> busySeconds);

 private:
  IndexRange getLocalRange(size_t count, int rank) const;

  size_t microBatchSize_;
  bool fixedBounds_;
  // Rank r's fraction of the batch is the difference of elements r + 1 and r, divided by the last
  // element.
  std::vector<size_t> cumulativeWeights_;
};

}  // namespace lockstep
