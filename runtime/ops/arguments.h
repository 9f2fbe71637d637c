#pragma once

#include <array>

#include "ops/optimizer_update.h"
#include "tensor/tensor_view.h"

// The arguments of the functions of Ops. Pointers refer to device memory unless stated otherwise.
// Activations, their gradients and the weights of GEMMs and convolutions share one dtype, F32 or
// BF16. Parameter gradients are always F32, and every sum is accumulated in at least fp32.
namespace lockstep {

enum class Activation : uint8_t { Relu, Gelu, Tanh, Sigmoid, GeluTanh };
enum class LossKind : uint8_t { CrossEntropy, BinaryCrossEntropy, MeanSquaredError };

// The adjacent ReLU layers that are fused into an op.
struct ReluFusion {
  bool forwardOnOutput = false;  // The forward pass applies a ReLU to the output.
  bool backwardOnInput = false;  // The backward pass continues through the ReLU before the input.
};

// The gradients that the backward pass of a layer with a weight and a bias reads and writes.
struct LayerGradients {
  TensorView output;
  TensorView input;  // Null if it is not required.
  float* weight;
  float* bias;     // Null if it is not required.
  WriteMode mode;  // Applies to `weight` and `bias`.
};

// OutIn is the layout of torch.nn.Linear, and InOut that of Hugging Face's Conv1D.
enum class WeightLayout : uint8_t { OutIn, InOut };

struct LinearArgs {
  TensorView input;
  TensorView weight;
  TensorView bias;  // Optional.
  ReluFusion relu;
  WeightLayout layout = WeightLayout::OutIn;
};

// The shape of a batch of images in NHWC layout.
struct ImageShape {
  size_t samples;
  size_t height;
  size_t width;
  size_t channels;

  constexpr size_t size() const { return samples * height * width * channels; }
};

struct ConvolutionShape {
  ImageShape input;
  ImageShape output;
  size_t kernelSize;
  size_t stride;
  size_t padding;

  using Key = std::array<size_t, 8>;

  // Returns the key under which a oneDNN or cuDNN execution plan is cached.
  Key getKey() const {
    return {input.samples,   input.height, input.width, input.channels,
            output.channels, kernelSize,   stride,      padding};
  }
};

// Images have a row per pixel and a column per channel. The weight has a row per output channel,
// in PyTorch's layout: [input channels, kernel size, kernel size].
struct ConvolutionArgs {
  ConvolutionShape shape;
  TensorView input;
  TensorView weight;
  TensorView bias;
  ReluFusion relu;
};

// Causal self-attention. Each tensor has a row per token.
struct AttentionArgs {
  TensorView qkv;  // A row holds the queries of all heads, then their keys, then their values.
  TensorView output;
  float* logSumExp;  // [samples, heads, sequenceLength]; saved by the forward pass if it is needed.
  size_t sequenceLength;
  size_t headCount;

  size_t sampleCount() const { return output.rows / sequenceLength; }
  size_t headDim() const { return output.columns / headCount; }
};

struct AttentionGradients {
  TensorView output;
  TensorView qkv;
};

struct GemmOperand {
  TensorView tensor;
  bool isTransposed = false;
};

// A two-dimensional batch of fp32 matrices that are embedded in a larger tensor.
struct StridedBatch {
  float* data;
  size_t rowStride;
  size_t outerStride = 0;
  size_t innerStride = 0;
  bool isTransposed = false;

  StridedBatch select(size_t outer, size_t inner) const {
    return advance(outer * outerStride + inner * innerStride);
  }
  StridedBatch advance(size_t offset) const {
    return {data + offset, rowStride, outerStride, innerStride, isTransposed};
  }
  StridedBatch transpose() const {
    return {data, rowStride, outerStride, innerStride, !isTransposed};
  }
};

// Computes c[m, n] = scale * a[m, k] * b[k, n] for each of outerCount x innerCount matrices.
struct BatchedGemmArgs {
  size_t outerCount;
  size_t innerCount;
  size_t m;
  size_t n;
  size_t k;
  StridedBatch a;
  StridedBatch b;
  StridedBatch c;
  float scale = 1;
  WriteMode mode = WriteMode::Overwrite;
};

struct Standardization {
  float mean;
  float rstd;  // The reciprocal of the standard deviation.
};

// Copies selected rows of the row-major matrix `table` into `output`, which is F32, BF16 or, for
// indices, I32.
struct GatherArgs {
  TypedSpan table;  // In device memory or in pinned memory.
  float scale = 1;
  TensorView output;                                 // May have no columns.
  const Standardization* standardization = nullptr;  // One per column; replaces `scale`.

  constexpr float preprocess(float value, size_t column) const {
    if (standardization == nullptr) return value * scale;
    return (value - standardization[column].mean) * standardization[column].rstd;
  }
};

// The weighted sums of the loss and the accuracy over samples.
struct LossSums {
  float loss = 0;
  float accuracy = 0;
};

struct LossArgs {
  LossKind kind;
  TensorView targets;       // For cross-entropy, an I32 class per row; else F32, like the outputs.
  float weight;             // The weight of each row.
  LossSums* sums;           // The loss and the accuracy are accumulated into `*sums`.
  float gradientScale = 1;  // Multiplies the gradient, but not the sums.
};

// The token ids of a batch, stably sorted in ascending order. indices[i] is the position of ids[i]
// in the batch.
struct SortedTokens {
  const int32_t* ids;
  const int32_t* indices;
};

struct UpdateArgs {
  OptimizerConfig config;
  const StepScalars* scalars;
  float* weights;
  std::array<float*, 2> moments;
  BFloat16* bf16Weights;  // If not null, receives a rounded copy of the new weights.
  // Null, or a flag that is nonzero if an aborted collective has left the gradient invalid. The
  // kernel then writes nothing.
  const uint32_t* isCorrupt;
  uint32_t* isNonFinite;  // In pinned memory. Set to 1 if a weight becomes infinite or NaN.
};

}  // namespace lockstep
