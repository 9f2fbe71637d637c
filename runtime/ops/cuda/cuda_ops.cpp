#include "ops/cuda/cuda_ops.h"

#include "base/error.h"

namespace lockstep::cuda {

CudaOps::CudaOps(CudaDevice& device)
    : GpuOps(device),
      device_(device),
      workspaces_{Workspace(device), Workspace(device)},
      sortedTokens_(device),
      gridSums_(device, 1) {}

LaunchContext CudaOps::getContext() const {
  return isOnSideStream_ ? device_.getSideContext() : device_.getContext();
}

std::byte* CudaOps::reserveWorkspace(size_t bytes) {
  Workspace& workspace = workspaces_[isOnSideStream_ ? 1 : 0];
  const size_t oldCapacity = workspace.capacityBytes();
  // The minimum size saves many small reallocations in the first step.
  auto* memory = workspace.reserve<std::byte>(std::max(bytes, CublasLtGemm::kWorkspaceBytes));
  // A new allocation is zeroed on the compute stream, so the side stream must wait for that memset.
  if (isOnSideStream_ && workspace.capacityBytes() != oldCapacity) {
    device_.streamWait(device_.getContext().stream, getContext().stream);
  }
  return memory;
}

void CudaOps::runConcurrently(const std::function<void()>& first,
                              const std::function<void()>& second) {
  device_.streamWait(device_.getContext().stream, device_.getSideContext().stream);
  first();
  isOnSideStream_ = true;
  try {
    second();
  } catch (...) {
    isOnSideStream_ = false;
    throw;
  }
  isOnSideStream_ = false;
  device_.streamWait(device_.getSideContext().stream, device_.getContext().stream);
}

bool CudaOps::tryGemm(const GemmArgs& gemm) {
  std::byte* workspace = reserveWorkspace(CublasLtGemm::kWorkspaceBytes);
  return cublas_.tryRun(getContext().stream, workspace, gemm);
}

// cuBLASLt has a single batch stride, so this loops over the shorter dimension of the batch.
void CudaOps::batchedGemm(const BatchedGemmArgs& gemm) {
  const bool loopsOverOuter = gemm.outerCount <= gemm.innerCount;
  const auto getStride = [&](const StridedBatch& batch) {
    return loopsOverOuter ? batch.innerStride : batch.outerStride;
  };
  std::byte* workspace = reserveWorkspace(CublasLtGemm::kWorkspaceBytes);
  for (size_t i = 0; i < std::min(gemm.outerCount, gemm.innerCount); ++i) {
    const auto getOperand = [&](const StridedBatch& batch, size_t rows, size_t columns) {
      if (batch.isTransposed) std::swap(rows, columns);
      float* data = (loopsOverOuter ? batch.select(i, 0) : batch.select(0, i)).data;
      return GemmOperand{{data, DType::F32, rows, columns, batch.rowStride}, batch.isTransposed};
    };
    const bool isSupported =
        cublas_.tryRun(getContext().stream, workspace,
                       {getOperand(gemm.a, gemm.m, gemm.k), getOperand(gemm.b, gemm.k, gemm.n),
                        getOperand(gemm.c, gemm.m, gemm.n).tensor, gemm.mode},
                       {std::max(gemm.outerCount, gemm.innerCount),
                        {getStride(gemm.a), getStride(gemm.b), getStride(gemm.c)},
                        gemm.scale});
    if (!isSupported) {
      throw InputError("cuBLASLt has no algorithm for a batched GEMM with m={}, n={}, k={}", gemm.m,
                       gemm.n, gemm.k);
    }
  }
}

CudnnGraphs& CudaOps::getCudnn() {
  cudaStream_t stream = getContext().stream;
  std::unique_ptr<CudnnGraphs>& cudnn = cudnn_[isOnSideStream_ ? 1 : 0];
  if (cudnn == nullptr) {
    cudnn = makeCudnnGraphs(stream, [this](size_t bytes) { return reserveWorkspace(bytes); });
  }
  return *cudnn;
}

void CudaOps::convolve(const ConvolutionCall& call) {
  getCudnn().convolve(call);
}

bool CudaOps::planFusedAttention(const AttentionArgs& args) {
  return getCudnn().planAttention(args);
}

void CudaOps::fusedAttentionForward(const AttentionArgs& args) {
  getCudnn().attentionForward(args);
}

void CudaOps::fusedAttentionBackward(const AttentionArgs& args,
                                     const AttentionGradients& gradients) {
  getCudnn().attentionBackward(args, gradients);
}

}  // namespace lockstep::cuda
