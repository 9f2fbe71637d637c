#include "ops/blockwise_attention.h"

#include <cmath>

#include "ops/portable/kernel_call.h"

namespace lockstep {

// A block of the attention matrix, for every head of `sampleCount` samples. Its keys are the first
// `keyCount` tokens, and its queries are the last `queryCount` of those tokens.
struct BlockwiseAttention::Block {
  const AttentionArgs& args;
  size_t sampleCount;
  size_t queryCount;
  size_t keyCount;

  float getScale() const { return 1 / std::sqrt(static_cast<float>(args.headDim())); }

  // Returns the heads of Q, K or V (`part` 0, 1 or 2), or with part 0 those of the output.
  StridedBatch getHeads(TensorView tensor, size_t part) const {
    return {tensor.getRow<float>(0) + part * args.output.columns, tensor.stride,
            args.sequenceLength * tensor.stride, args.headDim()};
  }
  StridedBatch getQueryRows(TensorView tensor) const {
    return getHeads(tensor, 0).advance((keyCount - queryCount) * tensor.stride);
  }
  TensorView viewScores(float* data) const {
    return {data, DType::F32, sampleCount * args.headCount * queryCount, keyCount};
  }
  StridedBatch getScores(float* data) const {
    return {data, keyCount, args.headCount * queryCount * keyCount, queryCount * keyCount};
  }

  // These return GEMMs with the shapes of Q K^T, of P V and of P^T Q.
  BatchedGemmArgs makeScoreGemm(StridedBatch q, StridedBatch k, StridedBatch scores,
                                float scale) const {
    return {sampleCount, args.headCount, queryCount, keyCount, args.headDim(),
            q,           k.transpose(),  scores,     scale};
  }
  BatchedGemmArgs makeQueryGemm(StridedBatch p, StridedBatch v, StridedBatch output,
                                float scale) const {
    return {sampleCount, args.headCount, queryCount, args.headDim(), keyCount, p, v, output, scale};
  }
  BatchedGemmArgs makeKeyGemm(StridedBatch p, StridedBatch q, StridedBatch output,
                              float scale) const {
    // forEachBlock starts with the last queries, which attend to every key. That block overwrites
    // `output`, and the later blocks add to it.
    const WriteMode mode =
        keyCount == args.sequenceLength ? WriteMode::Overwrite : WriteMode::Accumulate;
    return {sampleCount, args.headCount, keyCount, args.headDim(), queryCount, p.transpose(), q,
            output,      scale,          mode};
  }
};

// Divides the workspace into two score buffers and fp32 copies of BF16 tensors.
class BlockwiseAttention::Buffers {
 public:
  static size_t getScoreCount(const AttentionArgs& args, BlockSize size) {
    return roundUp(std::min(size.sampleCount, args.sampleCount()) * args.headCount *
                       std::min(size.queryCount, args.sequenceLength) * args.sequenceLength,
                   kAlignmentFloats);
  }

  Buffers(BlockwiseAttention& owner, const AttentionArgs& args)
      : scores(owner.workspace_.reserve<float>(getWorkspaceBytes(args, owner.blockSize_) /
                                               sizeof(float))),
        gradScores(scores + getScoreCount(args, owner.blockSize_)),
        ops_(owner.ops_),
        next_(gradScores + getScoreCount(args, owner.blockSize_)) {}

  // Returns `tensor` if it is F32, and otherwise uninitialized F32 memory of the same shape.
  TensorView getFloatBuffer(TensorView tensor) {
    if (tensor.dtype == DType::F32) return tensor;
    return tensor.withFloats(
        std::exchange(next_, next_ + roundUp(tensor.size(), kAlignmentFloats)));
  }

  void copy(TensorView source, TensorView destination) {
    if (source.data != destination.data) ops_.launch(kernels::Copy{{source, destination}});
  }

  TensorView convertToFloat(TensorView tensor) {
    const TensorView buffer = getFloatBuffer(tensor);
    copy(tensor, buffer);
    return buffer;
  }

  float* const scores;
  float* const gradScores;

 private:
  Ops& ops_;
  float* next_;
};

size_t BlockwiseAttention::getWorkspaceBytes(const AttentionArgs& args, BlockSize blockSize) {
  // The backward pass needs the most fp32 copies: QKV and its gradient (3 * outputCount elements
  // each), and the gradient of the output.
  const size_t outputCount = std::min(blockSize.sampleCount, args.sampleCount()) *
                             args.sequenceLength * args.output.columns;
  const size_t convertedCount =
      args.qkv.dtype == DType::F32 ? 0 : 7 * roundUp(outputCount, kAlignmentFloats);
  return (2 * Buffers::getScoreCount(args, blockSize) + convertedCount) * sizeof(float);
}

void BlockwiseAttention::forEachBlock(const AttentionArgs& args, size_t sampleCount,
                                      const std::function<void(const Block&)>& visit) const {
  for (size_t keyCount = args.sequenceLength; keyCount > 0;) {
    const size_t queryCount = std::min(blockSize_.queryCount, keyCount);
    visit({args, sampleCount, queryCount, keyCount});
    keyCount -= queryCount;
  }
}

StridedBatch BlockwiseAttention::computeProbabilities(const Block& block, TensorView qkv,
                                                      float* output) {
  const StridedBatch scores = block.getScores(output);
  gemm_(block.makeScoreGemm(block.getQueryRows(qkv), block.getHeads(qkv, 1), scores,
                            block.getScale()));
  ops_.launch(kernels::CausalSoftmax{{block.viewScores(output)}, block.queryCount});
  return scores;
}

void BlockwiseAttention::forward(const AttentionArgs& args) {
  forEachSampleGroup(args, blockSize_.sampleCount, [&](IndexRange rows) {
    Buffers buffers(*this, args);
    const TensorView qkv = buffers.convertToFloat(args.qkv.sliceRows(rows));
    const TensorView output = buffers.getFloatBuffer(args.output.sliceRows(rows));
    forEachBlock(args, rows.size() / args.sequenceLength, [&](const Block& block) {
      const StridedBatch p = computeProbabilities(block, qkv, buffers.scores);
      gemm_(block.makeQueryGemm(p, block.getHeads(qkv, 2), block.getQueryRows(output), 1));
    });
    buffers.copy(output, args.output.sliceRows(rows));
  });
}

void BlockwiseAttention::backward(const AttentionArgs& args, const AttentionGradients& gradients) {
  forEachSampleGroup(args, blockSize_.sampleCount, [&](IndexRange rows) {
    Buffers buffers(*this, args);
    const TensorView qkv = buffers.convertToFloat(args.qkv.sliceRows(rows));
    const TensorView gradOutput = buffers.convertToFloat(gradients.output.sliceRows(rows));
    const TensorView gradQkv = buffers.getFloatBuffer(gradients.qkv.sliceRows(rows));
    forEachBlock(args, rows.size() / args.sequenceLength, [&](const Block& block) {
      const float scale = block.getScale();
      const StridedBatch dy = block.getQueryRows(gradOutput);
      const StridedBatch p = computeProbabilities(block, qkv, buffers.scores);
      const StridedBatch dp = block.getScores(buffers.gradScores);
      gemm_(block.makeKeyGemm(p, dy, block.getHeads(gradQkv, 2), 1));
      gemm_(block.makeScoreGemm(dy, block.getHeads(qkv, 2), dp, 1));
      ops_.launch(kernels::SoftmaxBackward{{block.viewScores(p.data)}, block.viewScores(dp.data)});
      gemm_(block.makeQueryGemm(dp, block.getHeads(qkv, 1), block.getQueryRows(gradQkv), scale));
      gemm_(block.makeKeyGemm(dp, block.getQueryRows(qkv), block.getHeads(gradQkv, 1), scale));
    });
    buffers.copy(gradQkv, gradients.qkv.sliceRows(rows));
  });
}

}  // namespace lockstep
