#pragma once

#include <memory>

#include "device/device.h"
#include "ops/arguments.h"

namespace lockstep {

// Wraps all oneDNN calls. Results are F32, and so are the weight and bias of a convolution. The
// other operands of a call are all F32 or all BF16.
class OneDnn {
 public:
  // The cached primitives are specific to OpenMP's current thread count.
  explicit OneDnn(Device& device);
  ~OneDnn();

  // Computes one matrix of the batch. Any thread may call it.
  static void runBatchEntry(const BatchedGemmArgs& gemm, size_t outer, size_t inner);

  void gemm(GemmOperand a, GemmOperand b, TensorView c, WriteMode mode = WriteMode::Overwrite);
  void convolutionForward(const ConvolutionArgs& args, TensorView output);
  // Ignores args.relu.backwardOnInput.
  void convolutionBackward(const ConvolutionArgs& args, const LayerGradients& gradients);

 private:
  struct Plans;

  std::unique_ptr<Plans> plans_;
};

}  // namespace lockstep
