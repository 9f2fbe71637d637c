#include "elastic/batch_partition.h"

#include <algorithm>
#include <numeric>

namespace lockstep {
namespace {

constexpr size_t kDefaultRankWeight = 1024;
// A rank's weight must stay positive, because rebalancing scales it and could not raise it from 0.
constexpr size_t kMinRankWeight = 4;
// No rebalancing happens while the maximum of `busySeconds` is within this factor of the minimum.
constexpr double kImbalanceTolerance = 1.1;

}  // namespace

BatchPartition::BatchPartition(int workerCount, size_t microBatchSize, bool fixedBounds)
    : microBatchSize_(microBatchSize), fixedBounds_(fixedBounds) {
  for (int rank = 0; rank <= workerCount; ++rank)
    cumulativeWeights_.push_back(kDefaultRankWeight * rank);
}

void BatchPartition::setMicroBatching(size_t microBatchSize, bool fixedBounds) {
  microBatchSize_ = microBatchSize;
  fixedBounds_ = fixedBounds;
}

IndexRange BatchPartition::getLocalRange(size_t count, int rank) const {
  const size_t totalWeight = cumulativeWeights_.back();
  const auto getBoundary = [&](int index) {
    return (count * cumulativeWeights_[index] + totalWeight / 2) / totalWeight;
  };
  return {getBoundary(rank), getBoundary(rank + 1)};
}

void BatchPartition::getMicroBatches(size_t batchSize, int rank,
                                     std::vector<IndexRange>& microBatches) const {
  microBatches.clear();
  if (fixedBounds_) {
    const IndexRange local = getLocalRange(ceilDiv(batchSize, microBatchSize_), rank);
    for (size_t i = local.begin; i < local.end; ++i) {
      microBatches.push_back({i * microBatchSize_, std::min((i + 1) * microBatchSize_, batchSize)});
    }
    return;
  }
  const IndexRange local = getLocalRange(batchSize, rank);
  const auto count = static_cast<int>(ceilDiv(local.size(), microBatchSize_));
  for (int i = 0; i < count; ++i) {
    const IndexRange part = getEvenRange(local.size(), i, count);
    microBatches.push_back({local.begin + part.begin, local.begin + part.end});
  }
}

size_t BatchPartition::countNonEmptyRanks(size_t batchSize) const {
  const size_t unitCount = fixedBounds_ ? ceilDiv(batchSize, microBatchSize_) : batchSize;
  size_t count = 0;
  for (int rank = 0; rank + 1 < std::ssize(cumulativeWeights_); ++rank) {
    count += getLocalRange(unitCount, rank).size() > 0 ? 1 : 0;
  }
  return count;
}

bool BatchPartition::rebalance(std::span<const double> busySeconds) {
  const auto [minSeconds, maxSeconds] = std::ranges::minmax(busySeconds);
  if (maxSeconds <= minSeconds * kImbalanceTolerance) return false;
  std::vector<double> speeds;
  for (size_t rank = 0; rank < busySeconds.size(); ++rank) {
    const auto weight =
        static_cast<double>(cumulativeWeights_[rank + 1] - cumulativeWeights_[rank]);
    speeds.push_back(weight / std::max(busySeconds[rank], maxSeconds / 100));
  }
  const double scale = static_cast<double>(kDefaultRankWeight * speeds.size()) /
                       std::accumulate(speeds.begin(), speeds.end(), 0.0);
  for (size_t rank = 0; rank < speeds.size(); ++rank) {
    cumulativeWeights_[rank + 1] =
        cumulativeWeights_[rank] +
        std::max(kMinRankWeight, static_cast<size_t>(speeds[rank] * scale));
  }
  return true;
}

}  // namespace lockstep
