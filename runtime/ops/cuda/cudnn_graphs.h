#pragma once

#include "device/cuda/handles.h"
#include "ops/gpu_ops.h"

namespace lockstep::cuda {

// Runs convolutions and fused attention with cuDNN, on one stream. The first call for a shape
// builds a cuDNN graph, which is slow and must not happen during CUDA graph capture. All results
// are deterministic, and fp32 convolutions do not use TF32.
class CudnnGraphs {
 public:
  using WorkspaceAllocator = std::function<void*(size_t bytes)>;

  virtual ~CudnnGraphs() = default;

  virtual void convolve(const ConvolutionCall& call) = 0;
  // Returns true if cuDNN supports attention for the shape of `args`. Call attentionForward and
  // attentionBackward only after it has returned true for that shape.
  virtual bool planAttention(const AttentionArgs& args) = 0;
  virtual void attentionForward(const AttentionArgs& args) = 0;
  virtual void attentionBackward(const AttentionArgs& args,
                                 const AttentionGradients& gradients) = 0;
};

std::unique_ptr<CudnnGraphs> makeCudnnGraphs(cudaStream_t stream,
                                             CudnnGraphs::WorkspaceAllocator reserveWorkspace);

}  // namespace lockstep::cuda
