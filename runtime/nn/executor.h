#pragma once

#include <functional>

#include "nn/schedule.h"

namespace lockstep {

// Runs a range of a network's nodes on batches, in device memory that it allocates once.
class Executor {
 public:
  struct Options {
    IndexRange nodes;
    size_t capacity = 0;  // The maximum number of samples in a batch.
    // The flat weights, starting with those of the first node.
    float* weights = nullptr;
    const float* runningStats = nullptr;
    bool isTraining = true;
    DType dtype = DType::F32;         // The type of the activations: F32 or BF16.
    BFloat16* bf16Weights = nullptr;  // With BF16, a rounded copy of `weights`.
  };

  // Receives an offset into the flat gradient; the backward pass has written all elements from that
  // offset to the end.
  using ReadyCallback = std::function<void(size_t)>;

  // Returns the device memory that the executor and its ops need. It ignores the pointers in
  // `options`.
  static size_t getMemoryBytes(const Network& network, const Options& options, bool isOnGpu);

  Executor(const Network& network, Device& device, const Options& options);

  size_t capacity() const { return options_.capacity; }
  // Each of these four views has a row per sample. A network that ends with a LossHead has no
  // output, and the network's first node has no input gradient.
  TensorView getInput(size_t sampleCount) const;
  TensorView getOutput(size_t sampleCount) const;
  TensorView getGradOutput(size_t sampleCount) const;
  TensorView getGradInput(size_t sampleCount) const;
  // Returns BatchNorm's running statistics after the last forward pass. Options::runningStats is
  // not modified.
  float* nextRunningStats() const { return nextRunningStats_; }

  // For a batch without samples, both passes run only the layers that all-reduce statistics.
  void forward(const BatchInfo& batch);
  // Adds the loss of the last forward pass to loss.sums. loss.weight is the weight per sample.
  void evaluateLoss(const LossArgs& loss);
  // Writes the flat `gradient`, which has the layout of the weights. Backpropagation starts from
  // `loss`, which is also evaluated, or from getGradOutput() if `loss` is null.
  void backward(const LossArgs* loss, float* gradient, WriteMode mode,
                const ReadyCallback& onReady = nullptr);

 private:
  void* allocate(size_t bytes);
  LayerContext makeContext(const ScheduledOp& op);
  GradientContext makeGradientContext(size_t opIndex, float* gradient, WriteMode mode) const;
  void computeLoss(LossArgs loss, const GradientContext* gradients);

  Device& device_;
  Options options_;
  size_t firstOffset_;  // The offset of options_.weights in the network's flat buffer.
  ExecutionSchedule schedule_;
  std::vector<Device::Memory> memory_;
  float* nextRunningStats_;
  std::vector<void*> activations_;
  std::vector<void*> gradients_;
  std::vector<LayerContext> contexts_;  // One per scheduled op.
};

}  // namespace lockstep
