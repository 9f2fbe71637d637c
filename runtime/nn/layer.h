#pragma once

#include <functional>
#include <string>
#include <vector>

#include "ops/ops.h"

namespace lockstep {

struct Parameter {
  std::string name;
  Shape shape;
  // The initial values are uniform in [low, high], or normal with mean 0 if `stddev` is not 0.
  float low = 0;
  float high = 0;
  float stddev = 0;
  // The number of zeros after this parameter in the network's flat weight buffer, so that a GEMM
  // can use a padded shape.
  size_t paddingCount = 0;
  // If not empty, the full name of an earlier parameter that this one is tied to.
  std::string aliasOf;
};

// Describes the micro-batch that a forward pass computes.
struct BatchInfo {
  size_t sampleCount = 0;
  // The remaining fields are set only in training.
  size_t globalSampleCount = 0;
  size_t firstSampleIndex = 0;        // The index in the global batch.
  const uint64_t* rngSeed = nullptr;  // The seed of the step, in device memory.
  // All-reduces device memory over the replicas. Every replica must call it, even one with no
  // samples.
  const std::function<void(std::span<double>)>* allReduce = nullptr;

  bool isTraining() const { return globalSampleCount > 0; }
};

struct ParameterData {
  float* master = nullptr;  // The fp32 master weights.
  void* compute = nullptr;  // The copy in the activations' dtype; with F32 it equals `master`.
};

// The device memory that one layer uses for one batch.
struct LayerContext : BatchInfo {
  DType dtype = DType::F32;  // The type of the activations.
  void* input = nullptr;
  void* output = nullptr;
  // The two operands of a residual addition: the output of the branch, and the skip connection. If
  // they are set for a LayerNorm, the layer writes their sum to `input` before normalizing it.
  void* branch = nullptr;
  void* residual = nullptr;
  void* saved = nullptr;  // Layer::getSavedBytes bytes, preserved for the backward pass.
  std::array<ParameterData, 2> parameters{};
  // BatchNorm's running mean and variance, before and after this batch.
  std::array<const float*, 2> runningStats{};
  std::array<float*, 2> nextRunningStats{};
  ReluFusion relu;
};

struct ParameterGradient {
  float* data = nullptr;  // Null if this layer must not write it.
  WriteMode mode = WriteMode::Overwrite;
};

// The gradients that one layer's backward pass reads and writes.
struct GradientContext {
  void* output = nullptr;
  void* input = nullptr;     // Null if no earlier layer requires it.
  void* residual = nullptr;  // If not null, a LayerNorm adds it to the gradient of its input.
  std::array<ParameterGradient, 2> parameters{};
  // If set, receives the column sums of the input's gradient: a preceding layer's bias gradient.
  ParameterGradient precedingBias;
};

// The memory format of a sample: its first dimension (the channels) is outermost in Contiguous, and
// innermost in ChannelsLast.
enum class MemoryFormat : uint8_t { Any, Contiguous, ChannelsLast };

// What the Executor needs to know about a layer in order to fuse it with its neighbors.
enum class LayerKind : uint8_t {
  Other,
  View,  // The output is the input's memory with another shape.
  Linear,
  Relu,
  Activation,  // Any activation function other than ReLU.
  LayerNorm,
  ResidualBegin,
  ResidualAdd,
  LossHead,  // Computes the loss together with the model's output, which is never stored in full.
};

// Shapes and counts refer to one sample.
struct LayerInfo {
  Shape input;
  Shape output;
  LayerKind kind = LayerKind::Other;
  std::vector<Parameter> parameters;
  std::vector<Parameter> runningStats;
  MemoryFormat memoryFormat = MemoryFormat::Any;  // The format that the layer requires.
  size_t macsPerSample = 0;                       // The multiply-accumulates of the forward pass.
  // The ReLU fusions that the layer supports. A layer that can apply a ReLU to its output does not
  // read that output in its backward pass.
  ReluFusion supportedRelu;
  bool usesRng = false;
  bool takesTokens = false;  // True if the input is I32 token IDs.
};

// A layer owns no memory, so a network can be planned without a device.
class Layer {
 public:
  explicit Layer(LayerInfo info)
      : info_(std::move(info)), rowsPerSample_(countElements(info_.input) / info_.input.back()) {}
  virtual ~Layer() = default;

  const LayerInfo& info() const { return info_; }

  // Returns the size of LayerContext::saved.
  virtual size_t getSavedBytes(size_t /*sampleCount*/, DType /*dtype*/) const { return 0; }
  // Returns the temporary memory that the device's Ops allocate for this layer, if it is large.
  virtual size_t getWorkspaceBytes(size_t /*sampleCount*/, DType /*dtype*/,
                                   bool /*isOnGpu*/) const {
    return 0;
  }

  virtual void forward(Device& /*device*/, const LayerContext& /*context*/) const {}
  virtual void backward(Device& /*device*/, const LayerContext& /*context*/,
                        const GradientContext& /*gradients*/) const {}
  // A LossHead implements this instead of forward and backward. `gradients` is null in evaluation.
  virtual void computeLoss(Device& /*device*/, const LayerContext& /*context*/,
                           const LossArgs& /*loss*/, const GradientContext* /*gradients*/) const {}

 protected:
  size_t rowsPerSample() const { return rowsPerSample_; }
  // These two functions view a batch as a matrix whose columns are the last dimension.
  TensorView viewInput(void* data, const LayerContext& context) const {
    return {data, context.dtype, context.sampleCount * rowsPerSample_, info_.input.back()};
  }
  TensorView viewOutput(void* data, const LayerContext& context) const {
    return {data, context.dtype, context.sampleCount * rowsPerSample_, info_.output.back()};
  }

 private:
  LayerInfo info_;
  size_t rowsPerSample_;
};

}  // namespace lockstep
