#pragma once

#include <functional>

#include "formats/safetensors.h"
#include "ops/ops.h"

namespace lockstep {

// The layout of a rank's state as one flat buffer of floats: the weights, the auxiliary state, and
// then each moment of the weights that this rank updates.
struct StateLayout {
  size_t weightCount = 0;
  size_t auxCount = 0;  // BatchNorm's running statistics, or DiLoCo's outer momentum.
  // The weights that this rank updates: all of them, or its shard with ZeRO-1.
  IndexRange updated{0, weightCount};

  size_t getMomentOffset(size_t moment) const {
    return weightCount + auxCount + moment * updated.size();
  }
  size_t getSize(const OptimizerConfig& config) const {
    return getMomentOffset(config.momentCount());
  }

  // Returns the moments of `weightDescriptors`, under PyTorch's names.
  std::vector<TensorDescriptor> getMomentDescriptors(
      const OptimizerConfig& config, const std::vector<TensorDescriptor>& weightDescriptors) const;
};

// Owns the fp32 state and, for mixed precision, a bf16 copy of the weights.
class Optimizer {
 public:
  // Receives the gradient's sums of squares, in device memory, and may add those of other ranks.
  using BeforeUpdate = std::function<void(std::span<double>)>;

  Optimizer(Device& device, const OptimizerConfig& config, StateLayout layout,
            DType computeType = DType::F32);

  std::span<float> state() const { return state_.span(); }
  std::span<float> weights() const { return state().first(layout_.weightCount); }
  std::span<float> auxState() const {
    return state().subspan(layout_.weightCount, layout_.auxCount);
  }
  // Returns null unless the compute type is BF16.
  BFloat16* bf16Weights() const {
    return bf16Weights_.span().empty() ? nullptr : bf16Weights_.data();
  }
  // Rounds weights() into bf16Weights(). step() does this itself for the weights that it updates.
  void refreshBf16Weights();

  OptimizerConfig& config() { return config_; }
  void setTotalSteps(int64_t totalSteps) { config_.schedule.totalSteps = totalSteps; }

  // Computes the StepScalars of a step on the host. `slot` identifies the step among those in
  // flight; see Device::slotCount.
  void prepare(size_t slot, int64_t stepsDone);
  // Enqueues the gradient clipping and the update. The segments of `gradient` cover
  // StateLayout::updated, in order. UpdateArgs describes `isCorrupt`.
  void step(size_t slot, std::span<const GradientSegment> gradient,
            const uint32_t* isCorrupt = nullptr, const BeforeUpdate& beforeUpdate = nullptr);
  // Call it once the device has completed the step in `slot`.
  bool areWeightsFinite(size_t slot) const { return slots_[slot].isNonFinite == 0; }

 private:
  struct Slot {
    StepScalars scalars;
    uint32_t isNonFinite = 0;
  };

  Device& device_;
  OptimizerConfig config_;
  StateLayout layout_;
  DeviceArray<float> state_;
  DeviceArray<BFloat16> bf16Weights_;
  DeviceArray<StepScalars> scalars_;
  PinnedArray<Slot> slots_;
};

}  // namespace lockstep
