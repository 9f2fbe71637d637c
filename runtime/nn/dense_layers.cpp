// Layers that act on each element, or on the last dimension.

#include <cmath>

#include "nn/layers.h"
#include "ops/portable/kernel_call.h"

namespace lockstep {
namespace {

kernels::ColumnGradient toColumnGradient(ParameterGradient gradient) {
  return {gradient.data, gradient.mode};
}

// [..., inputs] -> [..., units].
class LinearLayer final : public Layer {
 public:
  LinearLayer(const Shape& input, size_t units, std::vector<Parameter> parameters,
              WeightLayout layout)
      : Layer({.input = input,
               .output = replaceLastDimension(input, units),
               .kind = LayerKind::Linear,
               .parameters = std::move(parameters),
               .memoryFormat = MemoryFormat::Contiguous,
               .macsPerSample = countElements({countElements(input), units}),
               .supportedRelu = {.forwardOnOutput = true, .backwardOnInput = true}}),
        layout_(layout) {}

  void forward(Device& device, const LayerContext& context) const override {
    device.ops().linearForward(makeArgs(context), viewOutput(context.output, context));
  }

  void backward(Device& device, const LayerContext& context,
                const GradientContext& gradients) const override {
    const auto [weight, bias] = gradients.parameters;
    device.ops().linearBackward(makeArgs(context), {viewOutput(gradients.output, context),
                                                    viewInput(gradients.input, context),
                                                    weight.data, bias.data, weight.mode});
  }

 private:
  static Shape replaceLastDimension(Shape shape, size_t size) {
    shape.back() = size;
    return shape;
  }

  LinearArgs makeArgs(const LayerContext& context) const {
    const Shape& shape = info().parameters[0].shape;
    return {.input = viewInput(context.input, context),
            .weight = {context.parameters[0].compute, context.dtype, shape[0], shape[1]},
            .bias = {context.parameters[1].compute, context.dtype, 1, info().output.back()},
            .relu = context.relu,
            .layout = layout_};
  }

  WeightLayout layout_;
};

class ActivationLayer final : public Layer {
 public:
  ActivationLayer(const Shape& shape, Activation activation)
      : Layer({.input = shape,
               .output = shape,
               .kind = activation == Activation::Relu ? LayerKind::Relu : LayerKind::Activation}),
        activation_(activation) {}

  void forward(Device& device, const LayerContext& context) const override {
    device.ops().launch(kernels::ActivationForward{
        {viewInput(context.input, context), viewOutput(context.output, context)}, activation_});
  }

  void backward(Device& device, const LayerContext& context,
                const GradientContext& gradients) const override {
    const TensorView gradOutput = viewOutput(gradients.output, context);
    const TensorView gradInput = viewInput(gradients.input, context);
    const TensorView saved =
        viewInput(formulas::savesInput(activation_) ? context.input : context.output, context);
    if (activation_ == Activation::Relu && gradients.precedingBias.data == nullptr) {
      return device.ops().launch(kernels::ReluBackward{{gradOutput, gradInput}, saved});
    }
    device.ops().launch(kernels::ActivationBackward{
        {{gradOutput}}, activation_, saved, gradInput, toColumnGradient(gradients.precedingBias)});
  }

 private:
  Activation activation_;
};

class LayerNormLayer final : public Layer {
 public:
  using Layer::Layer;

  size_t getSavedBytes(size_t sampleCount, DType /*dtype*/) const override {
    return sampleCount * rowsPerSample() * sizeof(Standardization);
  }

  void forward(Device& device, const LayerContext& context) const override {
    device.ops().launch(kernels::LayerNormForward{
        {viewInput(context.residual == nullptr ? context.input : context.branch, context)},
        context.parameters[0].master,
        context.parameters[1].master,
        static_cast<Standardization*>(context.saved),
        viewOutput(context.output, context),
        viewInput(context.residual, context),
        viewInput(context.input, context)});
  }

  void backward(Device& device, const LayerContext& context,
                const GradientContext& gradients) const override {
    device.ops().launch(kernels::LayerNormBackward{{{viewInput(context.input, context)}},
                                                   context.parameters[0].master,
                                                   static_cast<Standardization*>(context.saved),
                                                   viewOutput(gradients.output, context),
                                                   viewInput(gradients.residual, context),
                                                   viewInput(gradients.input, context),
                                                   toColumnGradient(gradients.parameters[0]),
                                                   toColumnGradient(gradients.parameters[1]),
                                                   toColumnGradient(gradients.precedingBias)});
  }
};

class DropoutLayer final : public Layer {
 public:
  DropoutLayer(const Shape& shape, float rate, uint64_t dropoutIndex)
      : Layer({.input = shape, .output = shape, .usesRng = true}),
        rate_(rate),
        dropoutIndex_(dropoutIndex) {}

  void forward(Device& device, const LayerContext& context) const override {
    applyMask(device, context, context.input, context.output);
  }

  void backward(Device& device, const LayerContext& context,
                const GradientContext& gradients) const override {
    applyMask(device, context, gradients.output, gradients.input);
  }

 private:
  void applyMask(Device& device, const LayerContext& context, void* source,
                 void* destination) const {
    const TensorView input{source, context.dtype, context.sampleCount, countElements(info().input)};
    const TensorView output = input.withData(destination);
    if (!context.isTraining()) return device.ops().launch(kernels::Copy{{input, output}});
    device.ops().launch(kernels::Dropout{
        {input}, output, context.rngSeed, dropoutIndex_, context.firstSampleIndex, rate_});
  }

  float rate_;
  uint64_t dropoutIndex_;
};

// Starts a residual connection. The forward pass is a no-op: the output aliases the input. The
// backward pass adds the gradients of the branch and the skip connection.
class ResidualBeginLayer final : public Layer {
 public:
  using Layer::Layer;

  void backward(Device& device, const LayerContext& context,
                const GradientContext& gradients) const override {
    device.ops().launch(
        kernels::Add{{viewOutput(gradients.output, context), viewInput(gradients.input, context)},
                     viewInput(gradients.residual, context)});
  }
};

// Adds the branch to the skip connection. The backward pass is a no-op: the gradients of both
// operands alias the gradient of the output.
class ResidualAddLayer final : public Layer {
 public:
  using Layer::Layer;

  void forward(Device& device, const LayerContext& context) const override {
    device.ops().launch(
        kernels::Add{{viewInput(context.branch, context), viewOutput(context.output, context)},
                     viewInput(context.residual, context),
                     context.relu.forwardOnOutput});
  }
};

}  // namespace

LayerPointer makeLinear(const Shape& input, size_t units) {
  const float bound = 1 / std::sqrt(static_cast<float>(input.back()));
  std::vector<Parameter> parameters{{"weight", {units, input.back()}, -bound, bound},
                                    {"bias", {units}, -bound, bound}};
  return std::make_unique<LinearLayer>(input, units, std::move(parameters), WeightLayout::OutIn);
}

LayerPointer makeProjection(const Shape& input, size_t units, float stddev) {
  std::vector<Parameter> parameters{
      {.name = "weight", .shape = {input.back(), units}, .stddev = stddev}, {"bias", {units}}};
  return std::make_unique<LinearLayer>(input, units, std::move(parameters), WeightLayout::InOut);
}

LayerPointer makeFlatten(const Shape& input) {
  return std::make_unique<Layer>(LayerInfo{.input = input,
                                           .output = {countElements(input)},
                                           .kind = LayerKind::View,
                                           .memoryFormat = MemoryFormat::Contiguous});
}

LayerPointer makeActivation(const Shape& input, Activation activation) {
  return std::make_unique<ActivationLayer>(input, activation);
}

LayerPointer makeLayerNorm(const Shape& input) {
  const size_t width = input.back();
  return std::make_unique<LayerNormLayer>(
      LayerInfo{.input = input,
                .output = input,
                .kind = LayerKind::LayerNorm,
                .parameters = {{"weight", {width}, 1, 1}, {"bias", {width}, 0, 0}},
                .memoryFormat = MemoryFormat::Contiguous});
}

LayerPointer makeDropout(const Shape& input, float rate, uint64_t dropoutIndex) {
  return std::make_unique<DropoutLayer>(input, rate, dropoutIndex);
}

LayerPointer makeResidualBegin(const Shape& input) {
  return std::make_unique<ResidualBeginLayer>(
      LayerInfo{.input = input, .output = input, .kind = LayerKind::ResidualBegin});
}

LayerPointer makeResidualAdd(const Shape& input) {
  return std::make_unique<ResidualAddLayer>(LayerInfo{.input = input,
                                                      .output = input,
                                                      .kind = LayerKind::ResidualAdd,
                                                      .supportedRelu = {.forwardOnOutput = true}});
}

}  // namespace lockstep
