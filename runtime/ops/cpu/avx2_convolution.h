#pragma once

#include "ops/cpu/avx2_gemm.h"

namespace lockstep {

// An fp32 convolution for one thread, as implicit GEMMs: they read the patches (the rows of the
// im2col matrix) in place from a zero-padded copy of a few images. It applies both kinds of
// ReluFusion.
class Avx2Convolution {
 public:
  Avx2Convolution(Device& device, Ops& ops)
      : ops_(ops), gemm_(device), paddedImages_(device), filter_(device) {}

  void forward(const ConvolutionArgs& args, TensorView output);
  void backward(const ConvolutionArgs& args, const LayerGradients& gradients);

 private:
  // Calls visit(firstPixel, patches) for consecutive groups of samples. `patches` has a row for
  // each output pixel of the group, and a column for each column of the weight.
  template <typename Visit>
  void forEachPatchGroup(const ConvolutionArgs& args, const Visit& visit);
  void computeParameterGradients(const ConvolutionArgs& args, const LayerGradients& gradients);
  void computeInputGradient(const ConvolutionArgs& args, const LayerGradients& gradients);

  Ops& ops_;
  Avx2Gemm gemm_;
  Workspace paddedImages_;
  Workspace filter_;
  std::vector<size_t> pixelOffsets_;
  std::vector<size_t> tapOffsets_;
  std::vector<size_t> resultOffsets_;
};

}  // namespace lockstep
