#pragma once

#include "collective/communicator.h"
#include "spec/job_spec.h"

// Compiles a function for AVX2, which Lockstep requires. FMA stays disabled, so the results are
// bitwise identical on every processor, which keeps replicas identical after an all-reduce.
#define LOCKSTEP_VECTORIZED [[gnu::target("avx2")]]

namespace lockstep {

struct GradientTensor {
  IndexRange range;  // In the flat buffer.
  size_t rows;       // 1 for a one-dimensional tensor.

  size_t columns() const { return range.size() / rows; }
};

struct CodecTensor : GradientTensor {
  std::span<float> values;
  // With error feedback: a copy of `values`, from which the codec subtracts what it has sent.
  float* residual = nullptr;
  // Codec::getWarmStartSize values that persist from round to round, and are initially zero.
  std::span<float> warmStart;
};

// Reduces tensors in host memory with lossy compression.
class Codec {
 public:
  virtual ~Codec() = default;

  virtual bool canCompress(const GradientTensor& /*tensor*/) const { return true; }
  // Only a codec with error feedback may return more than 0.
  virtual size_t getWarmStartSize(const GradientTensor& /*tensor*/) const { return 0; }
  // `round` is the index of this reduction of the full buffer, and is the same on every rank.
  virtual void allReduce(std::span<const CodecTensor> tensors, uint64_t round) = 0;
  // Reduces `tensors`, which lie in `buffer`. Only this rank's shard of `buffer` (see getEvenRange)
  // is guaranteed to hold the result.
  virtual void reduceScatter(std::span<const CodecTensor> tensors, std::span<float> /*buffer*/) {
    allReduce(tensors, 0);
  }
};

std::unique_ptr<Codec> makeBf16Codec(Communicator& comm);
std::unique_ptr<Codec> makeInt8Codec(Communicator& comm);
std::unique_ptr<Codec> makeTopKCodec(Communicator& comm, double ratio);
std::unique_ptr<Codec> makeRandomKCodec(Communicator& comm, double ratio);
std::unique_ptr<Codec> makePowerSgdCodec(Communicator& comm, size_t matrixRank);

}  // namespace lockstep
