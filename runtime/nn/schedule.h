#pragma once

#include <optional>

#include "nn/network.h"

namespace lockstep {

// The work of one Network::Node after fusion, and the indices of the buffers that it uses. A pass
// does not run if it is fused into another op or has nothing to compute.
struct ScheduledOp {
  const Network::Node* node;
  bool runsForward = true;
  bool runsBackward = true;
  ReluFusion relu;
  // A LayerNorm can fuse the addition of a preceding ResidualAdd into its forward pass, and the
  // gradient addition of a preceding ResidualBegin into its backward pass.
  bool addsResidual = false;
  bool addsResidualGradient = false;
  // The index of an earlier op whose bias gradient this one computes.
  std::optional<size_t> precedingBiasOp;
  bool computesOwnBiasGradient = true;

  // These index ExecutionSchedule::activationBytes.
  size_t input = 0;
  size_t output = 0;
  size_t branch = 0;
  size_t residual = 0;
  // These index ExecutionSchedule::gradientBytes.
  size_t gradOutput = 0;
  size_t gradInput = 0;
  size_t gradResidual = 0;

  const LayerInfo& info() const { return node->layer->info(); }
};

// Fuses neighboring nodes, and assigns their tensors to buffers that are reused where lifetimes
// allow. It allocates nothing.
struct ExecutionSchedule {
  ExecutionSchedule(const Network& network, IndexRange nodes, DType dtype, bool isTraining);

  std::vector<ScheduledOp> ops;
  // The size of each buffer, per sample.
  std::vector<size_t> activationBytes;
  std::vector<size_t> gradientBytes;
};

// Returns the type of a layer's input when the activations have `dtype`.
inline DType getInputType(const LayerInfo& info, DType dtype) {
  return info.takesTokens ? DType::I32 : dtype;
}

}  // namespace lockstep
