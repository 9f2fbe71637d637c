#pragma once

#include <span>
#include <string>

#include "base/error.h"
#include "formats/safetensors.h"

// A checkpoint is a safetensors file of unsharded tensors, so it is independent of the number of
// workers and of their memory layout. It may also have rank tensors: per-rank state, such as the
// error-feedback residual of gradient compression. Training can resume without them.
// docs/output.md describes the format.

namespace lockstep {

// The name of every rank tensor starts with this.
constexpr std::string_view kRankTensorPrefix = "lockstep.rank.";

class CorruptCheckpoint : public StatusError {
 public:
  explicit CorruptCheckpoint(const std::string& message)
      : StatusError(ErrorCode::DataLoss, message) {}
};

// Throws CorruptCheckpoint if the file is missing or its header cannot be parsed. Any other failure
// to read it, such as a lack of memory or permission, is not corruption and throws InputError.
SafetensorsFile openCheckpoint(const Path& path);

// For writeCheckpoint and readCheckpoint, `state` is in host memory.
void writeCheckpoint(const Path& path, int64_t step, std::span<const TensorDescriptor> descriptors,
                     std::span<const float> state, const TensorBytes& rankTensors = {});
// Throws CorruptCheckpoint if the file is missing or corrupt, or is not from `step`. Throws
// InputError if it cannot be read, or is from a later release or a different model. The checksum
// covers the rank tensors, but they are not returned.
void readCheckpoint(const Path& path, int64_t step, std::span<const TensorDescriptor> descriptors,
                    std::span<float> state);

}  // namespace lockstep
