#include "optim/optimizer.h"

#include "ops/portable/kernel_call.h"

namespace lockstep {

std::vector<TensorDescriptor> StateLayout::getMomentDescriptors(
    const OptimizerConfig& config, const std::vector<TensorDescriptor>& weightDescriptors) const {
  const std::array<std::string, 2> names{
      config.kind == OptimizerKind::Sgd ? "momentum_buffer" : "exp_avg", "exp_avg_sq"};
  std::vector<TensorDescriptor> descriptors;
  for (size_t moment = 0; moment < config.momentCount(); ++moment) {
    for (const auto& [name, shape, offset] : weightDescriptors) {
      descriptors.push_back({name + "." + names[moment], shape, getMomentOffset(moment) + offset});
    }
  }
  return descriptors;
}

Optimizer::Optimizer(Device& device, const OptimizerConfig& config, StateLayout layout,
                     DType computeType)
    : device_(device),
      config_(config),
      layout_(layout),
      state_(device, layout.getSize(config)),
      bf16Weights_(device, computeType == DType::BF16 ? layout.weightCount : 0),
      scalars_(device, 1),
      slots_(device, device.slotCount()) {}

void Optimizer::refreshBf16Weights() {
  if (bf16Weights() == nullptr) return;
  const TensorView copy{bf16Weights(), DType::BF16, 1, layout_.weightCount};
  device_.ops().launch(kernels::Copy{{copy.withFloats(state_.data()), copy}});
}

void Optimizer::prepare(size_t slot, int64_t stepsDone) {
  slots_[slot] = {StepScalars::compute(stepsDone, config_)};
}

void Optimizer::step(size_t slot, std::span<const GradientSegment> gradient,
                     const uint32_t* isCorrupt, const BeforeUpdate& beforeUpdate) {
  device_.copyToDeviceAsync(asWritableBytes(slots_[slot].scalars), scalars_.data());
  if (config_.clipNorm > 0) {
    for (const GradientSegment& segment : gradient)
      device_.ops().accumulateSquaredNorm(segment, scalars_.data());
  }
  if (beforeUpdate) beforeUpdate(scalars_.data()->sumsOfSquares);

  UpdateArgs args{
      .config = config_,
      .scalars = scalars_.data(),
      .weights = state_.data() + layout_.updated.begin,
      .bf16Weights = bf16Weights() == nullptr ? nullptr : bf16Weights() + layout_.updated.begin,
      .isCorrupt = isCorrupt,
      .isNonFinite = &slots_[slot].isNonFinite};
  for (size_t moment = 0; moment < config_.momentCount(); ++moment) {
    args.moments[moment] = state_.data() + layout_.getMomentOffset(moment);
  }
  for (GradientSegment segment : gradient) {
    segment.offset -= layout_.updated.begin;
    device_.ops().updateWeights(args, segment);
  }
}

}  // namespace lockstep
