#include "lockstep/loader.h"

#include <algorithm>
#include <stdexcept>

#include <fmt/core.h>

#include "data/sample_order.h"
#include "formats/array.h"

namespace lockstep {
namespace {

SampleOrder makeSampleOrder(const ShardedLoader::Options& options) {
  return {options.samples, options.globalBatchSize, options.shuffle, options.dropLast,
          options.seed};
}

}  // namespace

ShardedLoader::ShardedLoader(const ProcessGroup& group, const Options& options)
    : options_(options), rank_(group.rank()), size_(group.size()) {
  if (options.globalBatchSize == 0 || stepsPerEpoch() == 0) {
    throw std::invalid_argument(
        fmt::format("an epoch has no steps with samples={}, globalBatchSize={} and dropLast={}",
                    options.samples, options.globalBatchSize, options.dropLast));
  }
}

int64_t ShardedLoader::stepsPerEpoch() const {
  return makeSampleOrder(options_).stepsPerEpoch();
}

ShardedLoader::Shard ShardedLoader::shardOf(int64_t step) const {
  if (step < 0) throw std::invalid_argument(fmt::format("step must be at least 0, got {}", step));
  const SampleOrder order = makeSampleOrder(options_);
  const size_t batchSize = order.getBatchSize(step);
  Shard shard;
  order.getSampleIndices(step, getEvenRange(batchSize, rank_, size_), shard.samples);
  shard.share = static_cast<float>(shard.samples.size()) / static_cast<float>(batchSize);
  return shard;
}

std::vector<float> readFloats(const std::filesystem::path& file, float scale) {
  const Array array = readArray(file);
  std::vector<float> floats(array.values.count);
  visitDType(array.values.type, [&]<typename T>(T) {
    std::ranges::transform(std::span(reinterpret_cast<const T*>(array.values.data), floats.size()),
                           floats.begin(),
                           [&](T value) { return static_cast<float>(value) * scale; });
  });
  return floats;
}

}  // namespace lockstep
