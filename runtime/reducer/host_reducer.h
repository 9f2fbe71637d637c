#pragma once

#include "reducer/codec.h"

namespace lockstep {

// A codec's error-feedback state. It persists when a membership change replaces the HostReducer.
struct Residuals {
  IndexRange parameters;  // The range of the model's parameters that the residuals cover.
  // A reduction reads the residuals from `current` and writes the new ones to `staged`.
  // HostReducer::commit swaps the two, so an aborted reduction leaves `current` unchanged.
  std::vector<float> current;
  std::vector<float> staged;
  std::vector<float> warmStart;  // Each tensor's CodecTensor::warmStart, in order.
};

struct ReduceAlgorithmOptions {
  // If not empty, each rank's host index. The reduction is then hierarchical.
  std::vector<int> hostIndices;
  CompressionSpec compression;
  // Sorted by offset in the flat buffer. Elements outside these tensors are sent uncompressed.
  std::vector<GradientTensor> tensors;
  Residuals* residuals = nullptr;
  uint64_t firstRound = 0;  // The `round` of the first reduction; see Codec::allReduce.
  Telemetry* telemetry = nullptr;

  // Returns the tensors that reach compression.minBytes.
  std::vector<GradientTensor> listLargeTensors() const;
};

// A reduction of host memory that takes more than one collective: hierarchical or compressed. In
// both calls, `values` starts at element `offset` of the flat buffer.
class HostReducer {
 public:
  virtual ~HostReducer() = default;

  virtual void allReduce(TypedSpan values, size_t offset) = 0;
  // Only this rank's shard of `values` (see getEvenRange) is guaranteed to hold the result.
  virtual void reduceScatter(TypedSpan values, size_t offset) { allReduce(values, offset); }
  // Ends a round, which is one reduction of the full buffer. Call it after the last bucket.
  virtual void commit() = 0;
};

// A collective call on `comm`. Returns null if `options` need only a plain collective.
std::unique_ptr<HostReducer> makeHostReducer(Communicator& comm,
                                             const ReduceAlgorithmOptions& options);

}  // namespace lockstep
