#include "elastic/batch_partition.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

namespace lockstep {
namespace {

size_t getLocalBatchSize(const BatchPartition& partition, size_t batchSize, int rank) {
  std::vector<IndexRange> microBatches;
  partition.getMicroBatches(batchSize, rank, microBatches);
  return microBatches.empty() ? 0 : microBatches.back().end - microBatches.front().begin;
}

RC_GTEST_PROP(BatchPartition, CoversTheBatchExactlyOnceAfterRebalancing, (bool fixedBounds)) {
  const int workers = *rc::gen::inRange(1, 12);
  const size_t batchSize = *rc::gen::inRange<size_t>(1, 300);
  const size_t microBatchSize = *rc::gen::inRange<size_t>(1, 80);
  BatchPartition partition(workers, microBatchSize, fixedBounds);
  for (int round = *rc::gen::inRange(0, 6); round > 0; --round) {
    partition.rebalance(*rc::gen::container<std::vector<double>>(
        workers, rc::gen::cast<double>(rc::gen::inRange(0, 1000))));
  }
  size_t next = 0;
  std::vector<IndexRange> microBatches;
  for (int rank = 0; rank < workers; ++rank) {
    partition.getMicroBatches(batchSize, rank, microBatches);
    for (const IndexRange microBatch : microBatches) {
      RC_ASSERT(microBatch.begin == next);
      RC_ASSERT(microBatch.size() > 0 && microBatch.size() <= microBatchSize);
      RC_ASSERT(!fixedBounds || microBatch.begin % microBatchSize == 0);
      next = microBatch.end;
    }
  }
  RC_ASSERT(next == batchSize);
}

TEST(BatchPartition, ConvergesToEqualBusyTimesAndRecovers) {
  constexpr size_t kBatchSize = 256;
  BatchPartition partition(2, kBatchSize, /*fixedBounds=*/false);
  const auto converge = [&](double slowdown) {
    for (int round = 0; round < 20; ++round) {
      // The optimizer update costs as much as 32 samples, regardless of the local batch size.
      const auto work = [&](int rank) {
        return 32 + static_cast<double>(getLocalBatchSize(partition, kBatchSize, rank));
      };
      partition.rebalance(std::array{work(0), slowdown * work(1)});
    }
    return static_cast<double>(getLocalBatchSize(partition, kBatchSize, 1));
  };
  EXPECT_NEAR(converge(4), 32, 6);
  EXPECT_NEAR(converge(100), 0, 1);
  EXPECT_NEAR(converge(1), 128, 8);
}

}  // namespace
}  // namespace lockstep
