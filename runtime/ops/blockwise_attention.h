#pragma once

#include <functional>

#include "ops/ops.h"

namespace lockstep {

// Causal attention from batched fp32 GEMMs, for any head size. The scores are materialized for one
// block of queries at a time and the backward pass recomputes them, so memory is linear in the
// sequence length. BF16 tensors are converted to fp32 and back.
class BlockwiseAttention {
 public:
  using BatchedGemm = std::function<void(const BatchedGemmArgs&)>;

  // The number of samples and of queries in a block.
  struct BlockSize {
    size_t sampleCount;
    size_t queryCount;
  };
  // A CPU block fits in the cache, and a GPU block occupies all SMs.
  static constexpr BlockSize kCpuBlockSize{1, 64};
  static constexpr BlockSize kGpuBlockSize{64, 256};

  static size_t getWorkspaceBytes(const AttentionArgs& args, BlockSize blockSize);

  BlockwiseAttention(Device& device, Ops& ops, BatchedGemm gemm, BlockSize blockSize)
      : ops_(ops), gemm_(std::move(gemm)), blockSize_(blockSize), workspace_(device) {}

  void forward(const AttentionArgs& args);
  void backward(const AttentionArgs& args, const AttentionGradients& gradients);

 private:
  struct Block;
  class Buffers;

  void forEachBlock(const AttentionArgs& args, size_t sampleCount,
                    const std::function<void(const Block&)>& visit) const;
  StridedBatch computeProbabilities(const Block& block, TensorView qkv, float* output);

  Ops& ops_;
  BatchedGemm gemm_;
  BlockSize blockSize_;
  Workspace workspace_;
};

// Calls `visit` with the range of token rows of each group of up to `maxSampleCount` samples.
inline void forEachSampleGroup(const AttentionArgs& args, size_t maxSampleCount,
                               const std::function<void(IndexRange)>& visit) {
  const size_t groupRows = maxSampleCount * args.sequenceLength;
  for (size_t row = 0; row < args.qkv.rows; row += groupRows) {
    visit({row, std::min(row + groupRows, args.qkv.rows)});
  }
}

}  // namespace lockstep
