#pragma once

#include "device/cuda/cuda_device.h"
#include "ops/cuda/cublaslt_gemm.h"
#include "ops/cuda/cudnn_graphs.h"

namespace lockstep::cuda {

// The partial sums that the blocks of one kernel exchange in sumOverGrid.
struct GridSums {
  static constexpr size_t kMaxBlockCount = 1024;

  std::array<std::array<double, 2>, kMaxBlockCount> partials;
  unsigned finishedBlockCount;
};

// Launches the kernels and library calls of GpuOps.
class CudaOps final : public GpuOps {
 public:
  explicit CudaOps(CudaDevice& device);

  // Defined in cuda_ops.cpp.
  bool tryGemm(const GemmArgs& gemm) override;
  void batchedGemm(const BatchedGemmArgs& gemm) override;
  void convolve(const ConvolutionCall& call) override;
  bool planFusedAttention(const AttentionArgs& args) override;
  void fusedAttentionForward(const AttentionArgs& args) override;
  void fusedAttentionBackward(const AttentionArgs& args,
                              const AttentionGradients& gradients) override;
  void runConcurrently(const std::function<void()>& first,
                       const std::function<void()>& second) override;

  // Defined in kernel_launch.cu.
  void launch(const KernelCall& call) override;

  // Defined in small_gemm.cu.
  void smallGemms(std::span<const GemmArgs> gemms) override;

  // Defined in indexing.cu.
  void gatherRows(std::span<const size_t> rowIndices,
                  const std::array<GatherArgs, 2>& gathers) override;
  SortedTokens sortTokens(TensorView tokens, size_t vocabularySize) override;

  // Defined in optimizer.cu.
  void accumulateSquaredNorm(const GradientSegment& gradient, StepScalars* scalars) override;
  void updateWeights(const UpdateArgs& args, const GradientSegment& gradient) override;

  // The next two functions refer to the stream that calls are currently enqueued on.
  LaunchContext getContext() const;
  // Returns temporary memory for one call. The calls of a stream share it.
  std::byte* reserveWorkspace(size_t bytes);

 private:
  CudnnGraphs& getCudnn();

  CudaDevice& device_;
  bool isOnSideStream_ = false;
  // These two arrays have one element for the compute stream, and one for the side stream, on which
  // runConcurrently enqueues `second`.
  std::array<Workspace, 2> workspaces_;
  std::array<std::unique_ptr<CudnnGraphs>, 2> cudnn_;
  CublasLtGemm cublas_;
  Workspace sortedTokens_;
  DeviceArray<GridSums> gridSums_;
};

}  // namespace lockstep::cuda
