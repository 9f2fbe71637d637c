#pragma once

#include <map>

#include "device/cuda/handles.h"
#include "ops/gpu_ops.h"

struct cublasLtContext;

namespace lockstep::cuda {

// Repeats a GEMM for `count` sets of matrices, and multiplies each result by `scale`.
struct GemmBatch {
  size_t count = 1;
  std::array<size_t, 3>
      strides{};  // The distances between the matrices of a, b and c, in elements.
  float scale = 1;
};

// Wraps all cuBLASLt calls, and caches a plan for each shape.
class CublasLtGemm {
 public:
  static constexpr size_t kWorkspaceBytes = size_t{32} << 20;  // NVIDIA's advice for Hopper.

  CublasLtGemm();
  ~CublasLtGemm();

  // Returns false if cuBLASLt has no algorithm. The size of `workspace` is kWorkspaceBytes.
  bool tryRun(cudaStream_t stream, void* workspace, const GemmArgs& gemm,
              const GemmBatch& batch = {});

 private:
  struct GemmPlan;
  using PlanKey = std::array<size_t, 16>;

  std::shared_ptr<cublasLtContext> handle_;
  std::map<PlanKey, std::unique_ptr<GemmPlan>> plans_;
};

}  // namespace lockstep::cuda
