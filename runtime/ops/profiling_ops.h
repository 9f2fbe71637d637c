#pragma once

#include <string>

#include "device/accelerator.h"
#include "ops/gpu_ops.h"

namespace lockstep {

// The hardware resource that bounds the arithmetic of a call.
enum class ComputeUnit : uint8_t { Fp32, TensorCores, AttentionForward, AttentionBackward };

// One kernel launch or library call.
struct CallCost {
  std::string name;
  std::string shape;
  bool isLibraryCall = false;
  size_t byteCount = 0;  // The minimum traffic to and from device memory.
  size_t flopCount = 0;  // Counts only matrix multiplications.
  ComputeUnit unit = ComputeUnit::Fp32;
};

// Records the cost of every call that GpuOps makes. With a GPU it also runs the calls, one at a
// time, and timestamps them.
class ProfilingOps final : public GpuOps {
 public:
  // `gpu` may be null.
  ProfilingOps(Device& device, Accelerator* gpu);

  // Clears the recorded calls. With a GPU, the next `timedCallCount` calls get timestamps.
  void reset(size_t timedCallCount = 0);
  const std::vector<CallCost>& calls() const { return calls_; }
  // Returns the duration of a timed call. The GPU must have completed it.
  double getSeconds(size_t callIndex) const;
  // Records `cost`, and on a GPU runs `run`.
  void record(CallCost cost, const std::function<void(GpuOps&)>& run);

  void launch(const KernelCall& call) override;
  void gatherRows(std::span<const size_t> rowIndices,
                  const std::array<GatherArgs, 2>& gathers) override;
  void accumulateSquaredNorm(const GradientSegment& gradient, StepScalars* scalars) override;
  void updateWeights(const UpdateArgs& args, const GradientSegment& gradient) override;
  void smallGemms(std::span<const GemmArgs> gemms) override;
  bool tryGemm(const GemmArgs& gemm) override;
  void batchedGemm(const BatchedGemmArgs& gemm) override;
  void convolve(const ConvolutionCall& call) override;
  bool planFusedAttention(const AttentionArgs& args) override;
  void fusedAttentionForward(const AttentionArgs& args) override;
  void fusedAttentionBackward(const AttentionArgs& args,
                              const AttentionGradients& gradients) override;
  SortedTokens sortTokens(TensorView tokens, size_t vocabularySize) override;
  void runConcurrently(const std::function<void()>& first,
                       const std::function<void()>& second) override;

 private:
  Accelerator* gpu_;
  GpuOps* gpuOps_;
  std::vector<CallCost> calls_;
  std::unique_ptr<PinnedArray<std::array<int64_t, 2>>> timestamps_;
};

}  // namespace lockstep
