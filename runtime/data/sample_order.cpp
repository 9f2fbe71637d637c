#include "data/sample_order.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include <Random123/philox.h>

namespace lockstep {
namespace {

// A keyed permutation of [0, count): a Feistel network over the next power of four, with cycle
// walking. Its output must never change, because resuming from a checkpoint depends on it.
class Permutation {
 public:
  Permutation(size_t count, uint64_t seed, uint64_t epoch)
      : count_(count),
        seed_(seed),
        epoch_(epoch),
        halfBits_(std::max(kMinHalfBits, ceilDiv(std::bit_width(count - 1), 2))) {}

  size_t operator()(size_t position) const {
    do {
      position = applyFeistel(position);
    } while (position >= count_);
    return position;
  }

 private:
  // With fewer bits, the network would produce too few distinct permutations of a tiny dataset.
  static constexpr int kMinHalfBits = 3;
  static constexpr uint64_t kRounds = 6;

  uint64_t applyFeistel(uint64_t value) const {
    const uint64_t mask = (uint64_t{1} << halfBits_) - 1;
    uint64_t left = value >> halfBits_;
    uint64_t right = value & mask;
    for (uint64_t round = 0; round < kRounds; ++round) {
      const uint64_t randomBits =
          r123::Philox2x64_R<6>()({{right * kRounds + round, epoch_}}, {{seed_}})[0];
      left = std::exchange(right, left ^ (randomBits & mask));
    }
    return left << halfBits_ | right;
  }

  size_t count_;
  uint64_t seed_;
  uint64_t epoch_;
  int halfBits_;
};

}  // namespace

ValidationSplit::ValidationSplit(size_t rowCount, double fraction)
    : rowCount_(rowCount),
      validationCount_(static_cast<size_t>(std::round(static_cast<double>(rowCount) * fraction))) {
  if (fraction > 0) validationCount_ = std::max<size_t>(validationCount_, 1);
}

// The results of getValidationRow and getTrainRow must never change, because resuming from a
// checkpoint depends on them.
size_t ValidationSplit::getValidationRow(size_t index) const {
  const auto getStratumStart = [this](__uint128_t stratum) {
    return static_cast<size_t>(stratum * rowCount_ / validationCount_);
  };
  // Vary the offset within each stratum, because the rows may be periodic.
  const uint64_t randomBits = r123::Philox2x64_R<6>()({{index, 0}}, {{0}})[0];
  return getStratumStart(index) +
         randomBits % (getStratumStart(index + 1) - getStratumStart(index));
}

size_t ValidationSplit::getTrainRow(size_t index) const {
  if (validationCount_ == 0) return index;
  const auto stratum =
      static_cast<size_t>((__uint128_t{index + 1} * validationCount_ - 1) / trainCount());
  const size_t row = index + stratum;
  return row < getValidationRow(stratum) ? row : row + 1;
}

int64_t SampleOrder::stepsPerEpoch() const {
  return static_cast<int64_t>(dropLast ? samples / batchSize : ceilDiv(samples, batchSize));
}

size_t SampleOrder::getBatchSize(int64_t stepsDone) const {
  return std::min(batchSize,
                  samples - static_cast<size_t>(stepsDone % stepsPerEpoch()) * batchSize);
}

void SampleOrder::getSampleIndices(int64_t stepsDone, IndexRange positions,
                                   std::vector<size_t>& indices) const {
  const size_t first = static_cast<size_t>(stepsDone % stepsPerEpoch()) * batchSize;
  const Permutation permutation(samples, seed, static_cast<uint64_t>(stepsDone / stepsPerEpoch()));
  indices.clear();
  for (size_t position = first + positions.begin; position < first + positions.end; ++position) {
    indices.push_back(shuffle ? permutation(position) : position);
  }
}

}  // namespace lockstep
