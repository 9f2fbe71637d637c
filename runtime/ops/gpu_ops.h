#pragma once

#include "ops/blockwise_attention.h"

namespace lockstep {

// Computes c = a * b, followed by an optional epilogue.
struct GemmArgs {
  GemmOperand a;
  GemmOperand b;
  TensorView c;
  WriteMode mode = WriteMode::Overwrite;
  TensorView bias;  // Added to each row of c.
  bool appliesRelu = false;
  // Only GpuOps::smallGemms supports `reluOutput` and `rowSums`.
  const float* reluOutput = nullptr;  // Elements of c become zero where this is not positive.
  float* rowSums = nullptr;           // Receives the sum of each row of a, according to `mode`.

  size_t k() const { return a.isTransposed ? a.tensor.rows : a.tensor.columns; }
};

enum class ConvolutionPass : uint8_t { Forward, Dgrad, Wgrad };

// A convolution without bias. The pass determines which tensor is written: y, x or filter. All
// three are channels-last.
struct ConvolutionCall {
  ConvolutionPass pass;
  ConvolutionShape shape;
  TensorView x;
  TensorView filter;
  TensorView y;
};

// Decomposes each op into the kernels and library calls that a GPU runs. It needs no CUDA, so
// `lockstep bench step` can report the cost of the same calls that CudaOps executes.
class GpuOps : public Ops {
 public:
  // Returns the temporary device memory that attention needs for a batch of this shape.
  static size_t getAttentionWorkspaceBytes(const AttentionArgs& args);

  explicit GpuOps(Device& device);

  void linearForward(const LinearArgs& args, TensorView output) final;
  void linearBackward(const LinearArgs& args, const LayerGradients& gradients) final;
  void convolutionForward(const ConvolutionArgs& args, TensorView output) final;
  void convolutionBackward(const ConvolutionArgs& args, const LayerGradients& gradients) final;
  void attentionForward(const AttentionArgs& args) final;
  void attentionBackward(const AttentionArgs& args, const AttentionGradients& gradients) final;
  void embeddingBackward(TensorView tokens, TensorView gradOutput, TensorView gradTable) final;

  // Runs one or two small fp32 GEMMs and their epilogues in a single kernel. Such GEMMs are
  // launch-bound, and cuBLASLt needs two or three launches for each.
  virtual void smallGemms(std::span<const GemmArgs> gemms) = 0;
  // Calls cuBLASLt. Returns false, and does nothing, if it has no algorithm for `gemm`.
  virtual bool tryGemm(const GemmArgs& gemm) = 0;
  virtual void batchedGemm(const BatchedGemmArgs& gemm) = 0;
  virtual void convolve(const ConvolutionCall& call) = 0;

  // Returns true if cuDNN supports the forward and backward passes for this shape. Call
  // fusedAttentionForward and fusedAttentionBackward only after it has returned true.
  virtual bool planFusedAttention(const AttentionArgs& args) = 0;
  virtual void fusedAttentionForward(const AttentionArgs& args) = 0;
  virtual void fusedAttentionBackward(const AttentionArgs& args,
                                      const AttentionGradients& gradients) = 0;

  // The result is valid until the next call.
  virtual SortedTokens sortTokens(TensorView tokens, size_t vocabularySize) = 0;

  // Enqueues two independent sequences of calls on separate streams, and joins the streams.
  virtual void runConcurrently(const std::function<void()>& first,
                               const std::function<void()>& second) = 0;

 private:
  void runGemm(const GemmArgs& gemm);
  // Returns the convolution's weight in channels-last layout.
  TensorView convertFilter(const ConvolutionArgs& args);

  BlockwiseAttention blockwiseAttention_;
  Workspace filter_;
  Workspace gradFilter_;
  Workspace segmentSums_;
};

}  // namespace lockstep
