#pragma once

#include <memory>

#include "nn/layer.h"

// Each function takes the shape of one input sample, and throws InputError if the layer cannot
// accept it.
namespace lockstep {

using LayerPointer = std::unique_ptr<Layer>;

// Defined in dense_layers.cpp.
LayerPointer makeLinear(const Shape& input, size_t units);
// Returns a linear layer like GPT-2's Conv1D: the weight has the shape [inputs, units] and is
// normally distributed, and the bias is zero.
LayerPointer makeProjection(const Shape& input, size_t units, float stddev);
LayerPointer makeFlatten(const Shape& input);
LayerPointer makeActivation(const Shape& input, Activation activation);
LayerPointer makeLayerNorm(const Shape& input);
// `dropoutIndex` makes the layer's masks differ from those of the network's other dropout layers.
LayerPointer makeDropout(const Shape& input, float rate, uint64_t dropoutIndex);
LayerPointer makeResidualBegin(const Shape& input);
LayerPointer makeResidualAdd(const Shape& input);

// Defined in image_layers.cpp.
struct Window {
  size_t kernelSize;
  size_t stride = 1;
  size_t padding = 0;
};
enum class PoolKind : uint8_t { Max, Average };

LayerPointer makeConvolution(const Shape& input, size_t channels, Window window);
LayerPointer makePool(const Shape& input, PoolKind kind, size_t kernelSize);
LayerPointer makeBatchNorm(const Shape& input);
// Returns a layer that converts its input to `memoryFormat` from the other memory format.
LayerPointer makeReorder(const Shape& input, MemoryFormat memoryFormat);

// Defined in sequence_layers.cpp.
// The embedding matrices `tokenTable` and `positionTable` have the shapes [vocabulary, width] and
// [at least sequenceLength, width].
LayerPointer makeEmbedding(size_t sequenceLength, Parameter tokenTable, Parameter positionTable);
// The input is [sequence length, 3 * width]: the queries, keys and values of each token.
LayerPointer makeCausalAttention(const Shape& input, size_t headCount);
// Returns a language model's head, whose weight is tied to the token embedding named `tableName`.
// It supports only cross-entropy.
LayerPointer makeTiedHead(const Shape& input, size_t vocabularySize, const std::string& tableName);

}  // namespace lockstep
