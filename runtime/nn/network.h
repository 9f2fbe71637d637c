#pragma once

#include "formats/safetensors.h"
#include "nn/layers.h"

namespace lockstep {

// A list of layers, and the layout of their tensors in one flat buffer: first all parameters, then
// all running statistics. It holds no values.
class Network {
 public:
  struct Node {
    LayerPointer layer;
    // `name` and `type` are empty for a residual or memory-format node, which Network inserts
    // itself.
    std::string name;
    std::string type;
    IndexRange parameters;  // The node's range of the flat buffer, excluding aliased parameters.
    std::array<size_t, 2> offsets{};  // The offset of each parameter.
    // For each parameter, true if a later node is tied to it. That node writes the gradient first
    // in the backward pass, so this node must accumulate.
    std::array<bool, 2> hasLaterAlias{};
    std::array<size_t, 2> runningStatsOffsets{};  // Relative to the first running statistic.
    bool mayBeginStage = false;  // True if a pipeline stage may begin at this node.
  };

  explicit Network(Shape input) : input_(std::move(input)) {}

  // `layer` must accept outputShape(). The names of its tensors get the prefix `name`.
  void add(const std::string& name, const std::string& type, LayerPointer layer);
  // Adds a residual connection around the layers that `addBranch` adds.
  void addResidual(const std::function<void()>& addBranch);
  // Converts the output to `memoryFormat`. After adding the last layer, call it with
  // MemoryFormat::Contiguous.
  void requireMemoryFormat(MemoryFormat memoryFormat);

  const Shape& inputShape() const { return input_; }
  const Shape& outputShape() const;
  const std::vector<Node>& nodes() const { return nodes_; }
  IndexRange allNodes() const { return {0, nodes_.size()}; }
  bool usesRng() const;
  size_t macsPerSample() const;

  // Returns the parameters. The offset of each is a multiple of kAlignmentFloats.
  const std::vector<TensorDescriptor>& parameterDescriptors() const {
    return parameterDescriptors_;
  }
  // Returns the parameters, followed by the running statistics.
  std::vector<TensorDescriptor> getAllDescriptors() const;
  // Returns the number of floats that the parameters occupy, with padding but without the running
  // statistics.
  size_t flatSize() const { return flatSize_; }
  size_t runningStatsSize() const { return runningStatsSize_; }
  size_t countParameters() const;
  IndexRange getParameterRange(IndexRange nodes) const;

  size_t getMaxStageCount() const;
  // Splits the nodes into `count` pipeline stages, minimizing the cost of the most expensive one.
  std::vector<IndexRange> partitionIntoStages(size_t count) const;

  // Initializes a flat buffer in zeroed host memory, as a pure function of `seed`.
  void initializeWeights(uint64_t seed, std::span<float> flat) const;

 private:
  void append(Node node);
  // Returns the offset of the parameter named `name`, and marks it as tied.
  size_t resolveAlias(const std::string& name);

  Shape input_;
  std::vector<Node> nodes_;
  std::vector<TensorDescriptor> parameterDescriptors_;
  std::vector<TensorDescriptor> runningStatsDescriptors_;
  size_t flatSize_ = 0;
  size_t runningStatsSize_ = 0;
  MemoryFormat memoryFormat_ = MemoryFormat::Contiguous;  // The format of the output.
  int openBranchCount_ = 0;
};

}  // namespace lockstep
