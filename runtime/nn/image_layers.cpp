// Layers whose samples have the shape [channels, ...]. In memory they are channels-last.

#include <cmath>

#include "base/error.h"
#include "nn/layers.h"
#include "ops/portable/kernel_call.h"

namespace lockstep {
namespace {

ImageShape getImageShape(const Shape& sample, const LayerContext& context) {
  return {context.sampleCount, sample[1], sample[2], sample[0]};
}

// Views a batch as a matrix with a row per pixel and a column per channel.
TensorView viewPixels(void* data, const Shape& sample, const LayerContext& context) {
  return {data, context.dtype, context.sampleCount * countElements(sample) / sample[0], sample[0]};
}

Shape getOutputShape(const Shape& input, size_t channels, Window window) {
  if (input.size() != 3) {
    throw InputError(
        "expected an input of shape [channels, height, width], got {}; set spec.data.shape",
        formatShape(input));
  }
  const auto getOutputSize = [&](size_t size) {
    if (window.kernelSize == 0 || window.stride == 0 ||
        window.kernelSize > size + 2 * window.padding) {
      throw InputError("kernel size {} is invalid for input shape {}", window.kernelSize,
                       formatShape(input));
    }
    return (size + 2 * window.padding - window.kernelSize) / window.stride + 1;
  };
  return {channels, getOutputSize(input[1]), getOutputSize(input[2])};
}

class ConvolutionLayer final : public Layer {
 public:
  ConvolutionLayer(LayerInfo info, Window window) : Layer(std::move(info)), window_(window) {}

  void forward(Device& device, const LayerContext& context) const override {
    device.ops().convolutionForward(makeArgs(context),
                                    viewPixels(context.output, info().output, context));
  }

  void backward(Device& device, const LayerContext& context,
                const GradientContext& gradients) const override {
    const auto [weight, bias] = gradients.parameters;
    device.ops().convolutionBackward(
        makeArgs(context),
        {viewPixels(gradients.output, info().output, context),
         viewPixels(gradients.input, info().input, context), weight.data, bias.data, weight.mode});
  }

 private:
  ConvolutionArgs makeArgs(const LayerContext& context) const {
    const size_t channels = info().output[0];
    return {.shape = {getImageShape(info().input, context), getImageShape(info().output, context),
                      window_.kernelSize, window_.stride, window_.padding},
            .input = viewPixels(context.input, info().input, context),
            .weight = {context.parameters[0].compute, context.dtype, channels,
                       countElements(info().parameters[0].shape) / channels},
            .bias = {context.parameters[1].compute, context.dtype, 1, channels},
            .relu = context.relu};
  }

  Window window_;
};

class PoolLayer final : public Layer {
 public:
  PoolLayer(const Shape& input, PoolKind kind, size_t kernelSize)
      : Layer({.input = input,
               .output = getOutputShape(input, input.front(), {kernelSize, kernelSize}),
               .memoryFormat = MemoryFormat::ChannelsLast,
               .supportedRelu = {.backwardOnInput = kind == PoolKind::Max}}),
        kind_(kind),
        kernelSize_(kernelSize) {}

  size_t getSavedBytes(size_t sampleCount, DType /*dtype*/) const override {
    return kind_ == PoolKind::Max ? sampleCount * countElements(info().output) * sizeof(float) : 0;
  }

  void forward(Device& device, const LayerContext& context) const override {
    device.ops().launch(kernels::PoolForward{makePooling(context, context.input, context.output),
                                             context.relu.backwardOnInput});
  }

  void backward(Device& device, const LayerContext& context,
                const GradientContext& gradients) const override {
    const kernels::Pooling pooling = makePooling(context, gradients.input, gradients.output);
    // PoolBackward does not write the pixels that lie outside every window.
    if (info().input[1] % kernelSize_ != 0 || info().input[2] % kernelSize_ != 0) {
      device.fillZero(gradients.input, pooling.image.byteCount());
    }
    device.ops().launch(kernels::PoolBackward{pooling});
  }

 private:
  kernels::Pooling makePooling(const LayerContext& context, void* image, void* pooled) const {
    return {getImageShape(info().input, context), kernelSize_,
            viewPixels(image, info().input, context), viewPixels(pooled, info().output, context),
            static_cast<float*>(context.saved)};
  }

  PoolKind kind_;
  size_t kernelSize_;
};

// SyncBatchNorm: the statistics are those of the global batch.
class BatchNormLayer final : public Layer {
 public:
  using Layer::Layer;

  size_t getSavedBytes(size_t /*sampleCount*/, DType /*dtype*/) const override {
    return info().input.front() * (2 * sizeof(double) + 4 * sizeof(float));
  }

  void forward(Device& device, const LayerContext& context) const override {
    Ops& ops = device.ops();
    const TensorView input = viewPixels(context.input, info().input, context);
    const kernels::BatchNormState state = getState(context);
    if (context.isTraining()) {
      ops.launch(kernels::BatchNormSums{{{input}}, input, state});
      (*context.allReduce)({state.sums, 2 * state.channels});
    }
    ops.launch(kernels::BatchNormStatistics{
        {state, getGlobalRowCount(context)}, context.runningStats, context.nextRunningStats});
    ops.launch(kernels::BatchNormForward{{input},
                                         state,
                                         context.parameters[0].master,
                                         context.parameters[1].master,
                                         input.withData(context.output),
                                         context.relu.forwardOnOutput});
  }

  void backward(Device& device, const LayerContext& context,
                const GradientContext& gradients) const override {
    Ops& ops = device.ops();
    const TensorView input = viewPixels(context.input, info().input, context);
    const TensorView gradOutput = input.withData(gradients.output);
    const kernels::BatchNormState state = getState(context);
    const auto [weight, bias] = gradients.parameters;
    ops.launch(kernels::BatchNormSums{
        {{gradOutput}}, input, state, {weight.data, weight.mode}, {bias.data, bias.mode}});
    if (gradients.input == nullptr) return;

    (*context.allReduce)({state.sums, 2 * state.channels});
    ops.launch(kernels::BatchNormGradientMeans{{state, getGlobalRowCount(context)}});
    ops.launch(kernels::BatchNormBackward{
        {input}, state, context.parameters[0].master, gradOutput, input.withData(gradients.input)});
  }

 private:
  double getGlobalRowCount(const LayerContext& context) const {
    const size_t pixelCount = countElements(info().input) / info().input.front();
    return static_cast<double>(context.globalSampleCount * pixelCount);
  }

  kernels::BatchNormState getState(const LayerContext& context) const {
    const size_t channels = info().input.front();
    auto* sums = static_cast<double*>(context.saved);
    float* floats = static_cast<float*>(context.saved) + 4 * channels;
    return {sums,    floats, floats + channels, floats + 2 * channels, floats + 3 * channels,
            channels};
  }
};

// Converts between the contiguous and the channels-last memory format.
class ReorderLayer final : public Layer {
 public:
  ReorderLayer(const Shape& shape, MemoryFormat memoryFormat)
      : Layer({.input = shape, .output = shape}),
        height_(memoryFormat == MemoryFormat::ChannelsLast ? shape.front()
                                                           : countElements(shape) / shape.front()) {
  }

  void forward(Device& device, const LayerContext& context) const override {
    transpose(device, context, context.input, height_, context.output);
  }

  void backward(Device& device, const LayerContext& context,
                const GradientContext& gradients) const override {
    transpose(device, context, gradients.output, countElements(info().input) / height_,
              gradients.input);
  }

 private:
  void transpose(Device& device, const LayerContext& context, void* source, size_t height,
                 void* destination) const {
    const TensorView input{source, context.dtype, context.sampleCount, countElements(info().input)};
    device.ops().launch(kernels::Transpose{{input}, height, input.withData(destination)});
  }

  // The row count of an input sample, viewed as the matrix that the forward pass transposes.
  size_t height_;
};

}  // namespace

LayerPointer makeConvolution(const Shape& input, size_t channels, Window window) {
  const Shape output = getOutputShape(input, channels, window);
  if (window.padding >= window.kernelSize) {
    throw InputError("padding {} must be less than the kernel size {}", window.padding,
                     window.kernelSize);
  }
  const size_t fanIn = countElements({input.front(), window.kernelSize, window.kernelSize});
  const float bound = 1 / std::sqrt(static_cast<float>(fanIn));
  const Shape weight{channels, input.front(), window.kernelSize, window.kernelSize};
  return std::make_unique<ConvolutionLayer>(
      LayerInfo{
          .input = input,
          .output = output,
          .parameters = {{"weight", weight, -bound, bound}, {"bias", {channels}, -bound, bound}},
          .memoryFormat = MemoryFormat::ChannelsLast,
          .macsPerSample = countElements({countElements(output), fanIn}),
          .supportedRelu = {.forwardOnOutput = true, .backwardOnInput = true}},
      window);
}

LayerPointer makePool(const Shape& input, PoolKind kind, size_t kernelSize) {
  return std::make_unique<PoolLayer>(input, kind, kernelSize);
}

LayerPointer makeBatchNorm(const Shape& input) {
  const Shape shape{input.front()};
  return std::make_unique<BatchNormLayer>(
      LayerInfo{.input = input,
                .output = input,
                .parameters = {{"weight", shape, 1, 1}, {"bias", shape}},
                .runningStats = {{"running_mean", shape}, {"running_var", shape, 1, 1}},
                .memoryFormat = MemoryFormat::ChannelsLast,
                .supportedRelu = {.forwardOnOutput = true}});
}

LayerPointer makeReorder(const Shape& input, MemoryFormat memoryFormat) {
  return std::make_unique<ReorderLayer>(input, memoryFormat);
}

}  // namespace lockstep
