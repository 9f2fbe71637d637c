#pragma once

#include <optional>

#include "device/cpu/cpu_device.h"
#include "ops/blockwise_attention.h"
#include "ops/cpu/avx2_convolution.h"
#include "ops/cpu/onednn.h"

namespace lockstep {

// With BF16 tensors, GEMMs and convolutions produce fp32 results that a second pass rounds. On a
// processor without avx512_bf16, their operands are converted to fp32 first.
class CpuOps final : public Ops {
 public:
  // Defined in cpu_ops.cpp.
  explicit CpuOps(CpuDevice& device);
  void gatherRows(std::span<const size_t> rowIndices,
                  const std::array<GatherArgs, 2>& gathers) override;
  void attentionForward(const AttentionArgs& args) override { attention_.forward(args); }
  void attentionBackward(const AttentionArgs& args, const AttentionGradients& gradients) override {
    attention_.backward(args, gradients);
  }
  void embeddingBackward(TensorView tokens, TensorView gradOutput, TensorView gradTable) override;

  // Defined in linear.cpp.
  void linearForward(const LinearArgs& args, TensorView output) override;
  void linearBackward(const LinearArgs& args, const LayerGradients& gradients) override;
  void convolutionForward(const ConvolutionArgs& args, TensorView output) override;
  void convolutionBackward(const ConvolutionArgs& args, const LayerGradients& gradients) override;

  // Defined in kernel_launch.cpp.
  void launch(const KernelCall& call) override;

  // Defined in optimizer.cpp.
  void accumulateSquaredNorm(const GradientSegment& gradient, StepScalars* scalars) override;
  void updateWeights(const UpdateArgs& args, const GradientSegment& gradient) override;

 private:
  // Each tensor of a call has its own temporary buffer.
  enum Buffer : uint8_t { Input, Weight, Bias, GradOutput, Result, Transposed, BufferCount };

  // With AVX-512, oneDNN has wider kernels than Avx2Gemm.
#ifdef __AVX512F__
  static constexpr bool kUsesAvx2Gemm = false;
#else
  static constexpr bool kUsesAvx2Gemm = true;
#endif

  template <typename T, typename Kernel>
  void launchAs(const Kernel& kernel);

  OneDnn& getOneDnn();
  void createAvx2Gemms();
  // For a batch of under 8 rows, oneDNN's GEMM is faster, because it packs nothing.
  static bool usesAvx2Gemm(const LinearArgs& args) { return kUsesAvx2Gemm && args.input.rows >= 8; }
  bool usesAvx2Convolution() const { return kUsesAvx2Gemm && device_.threadCount() == 1; }
  // Runs Avx2Gemm if `usesAvx2` is true. Otherwise it runs oneDNN, and ignores every field of
  // `epilogue` except `mode`.
  void gemm(bool usesAvx2, GemmOperand a, GemmOperand b, TensorView c,
            const GemmEpilogue& epilogue);
  void batchedGemm(const BatchedGemmArgs& batch);
  // Returns `tensor` if it is F32, and otherwise uninitialized F32 memory of the same shape.
  TensorView getFloatBuffer(TensorView tensor, Buffer buffer);
  TensorView convertToFloat(TensorView tensor, Buffer buffer);
  // Returns `tensor` in a type that the GEMM supports on this processor.
  TensorView prepareOperand(TensorView tensor, Buffer buffer);
  // Copies `computed`, a result of getFloatBuffer, to `gradInput`. With `appliesMask`, it then
  // zeroes `gradInput` wherever `input`, the output of a fused ReLU, is not positive.
  void finishGradInput(TensorView computed, TensorView gradInput, TensorView input,
                       bool appliesMask);
  void transpose(TensorView source, TensorView destination) const;

  // Returns the thread count for `count` items, limited so that each thread gets at least
  // kMinElementsPerThread elements.
  int getTaskCount(size_t count, size_t elementsPerItem) const {
    constexpr size_t kMinElementsPerThread = 16384;
    return static_cast<int>(std::clamp<size_t>(count * elementsPerItem / kMinElementsPerThread, 1,
                                               static_cast<size_t>(device_.threadCount())));
  }

  // Calls body(range, taskIndex) for getTaskCount ranges that cover `count` items, in parallel.
  // Each range begins at a multiple of kAlignmentFloats.
  template <typename Body>
  void parallelFor(size_t count, size_t elementsPerItem, const Body& body) const {
    const int taskCount = getTaskCount(count, elementsPerItem);
    if (taskCount == 1) return body(IndexRange{0, count}, 0);
#pragma omp parallel for
    for (int task = 0; task < taskCount; ++task) {
      const IndexRange groups = getEvenRange(ceilDiv(count, kAlignmentFloats), task, taskCount);
      body(IndexRange{std::min(groups.begin * kAlignmentFloats, count),
                      std::min(groups.end * kAlignmentFloats, count)},
           task);
    }
  }

  CpuDevice& device_;
  std::vector<Workspace> buffers_;
  Workspace partialSums_;
  Workspace sortedTokens_;
  BlockwiseAttention attention_;
  std::vector<Avx2Gemm> avx2Gemms_;  // One per thread.
  Avx2Convolution avx2Convolution_;
  std::optional<OneDnn> oneDnn_;
  int oneDnnThreadCount_ = 0;
};

}  // namespace lockstep
