#pragma once

#include <filesystem>

#include "lockstep/process_group.h"

namespace lockstep {

// Assigns samples to this rank for each step. The global batches depend only on the seed, not on
// the group size, and match those of a TrainingJob with the same seed.
class ShardedLoader {
 public:
  struct Options {
    size_t samples = 0;
    size_t globalBatchSize = 0;
    uint64_t seed = 0;
    bool shuffle = true;
    bool dropLast = false;
  };

  struct Shard {
    std::vector<size_t> samples;  // The sample indices, which may be empty.
    float share = 0;              // This rank's fraction of the global batch.
  };

  // Throws std::invalid_argument if an epoch would have no step.
  ShardedLoader(const ProcessGroup& group, const Options& options);

  int64_t stepsPerEpoch() const;
  // `step` is 0-based, and continues across epochs.
  Shard shardOf(int64_t step) const;

 private:
  Options options_;
  int rank_;
  int size_;
};

// Reads an IDX or .npy file, optionally gzipped, and multiplies each value by `scale`. Throws
// std::runtime_error.
std::vector<float> readFloats(const std::filesystem::path& file, float scale = 1);

}  // namespace lockstep
