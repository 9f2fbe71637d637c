#pragma once

#include "device/device.h"
#include "ops/arguments.h"

namespace lockstep {

struct KernelCall;

// The compute operations of a Device. Calls run on its compute stream, and are bitwise
// deterministic.
class Ops {
 public:
  virtual ~Ops() = default;

  // Runs one of the kernels in ops/portable, which are written once for all devices.
  virtual void launch(const KernelCall& call) = 0;

  // Gathers the same rows of two matrices: a dataset's inputs and its targets. `rowIndices` is in
  // pinned memory.
  virtual void gatherRows(std::span<const size_t> rowIndices,
                          const std::array<GatherArgs, 2>& gathers) = 0;

  virtual void linearForward(const LinearArgs& args, TensorView output) = 0;
  virtual void linearBackward(const LinearArgs& args, const LayerGradients& gradients) = 0;
  virtual void convolutionForward(const ConvolutionArgs& args, TensorView output) = 0;
  virtual void convolutionBackward(const ConvolutionArgs& args,
                                   const LayerGradients& gradients) = 0;
  virtual void attentionForward(const AttentionArgs& args) = 0;
  virtual void attentionBackward(const AttentionArgs& args,
                                 const AttentionGradients& gradients) = 0;

  // Adds the gradient of the token embedding table to `gradTable`, which has a row per token id.
  // `tokens` is I32 and has as many elements as `gradOutput` has rows.
  virtual void embeddingBackward(TensorView tokens, TensorView gradOutput,
                                 TensorView gradTable) = 0;

  // If an optimizer step clips the gradient, it first calls accumulateSquaredNorm for each segment
  // in order of offset. It then calls updateWeights for each segment.
  virtual void accumulateSquaredNorm(const GradientSegment& gradient, StepScalars* scalars) = 0;
  virtual void updateWeights(const UpdateArgs& args, const GradientSegment& gradient) = 0;

  // Adds the loss of `outputs` to args.sums, and writes its gradient, which may alias `outputs`.
  // For cross-entropy, elements between the last column and the row stride get a zero gradient.
  void computeLoss(const LossArgs& args, TensorView outputs, TensorView gradient);

  // Converts `values` to fixed point. Sets `*isOutOfRange` to 1 if a value is NaN or its magnitude
  // is at least `limit`.
  void toFixedPoint(std::span<const float> values, float limit, int64_t* output, WriteMode mode,
                    int64_t* isOutOfRange);
};

}  // namespace lockstep
