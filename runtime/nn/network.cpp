#include "nn/network.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <ranges>

#include <Random123/philox.h>

#include "base/error.h"

namespace lockstep {
namespace {

void initializeTensor(const Parameter& parameter, uint64_t seed, uint64_t tensorIndex,
                      std::span<float> values) {
  const auto toUnitInterval = [](uint64_t bits) {
    return static_cast<float>(bits & 0xFFFFFF) * 0x1p-24F;
  };
  r123::Philox4x64::ctr_type bits{};
  for (size_t i = 0; i < values.size(); ++i) {
    if (i % bits.size() == 0) bits = r123::Philox4x64()({{i}}, {{seed, tensorIndex}});
    const uint64_t laneBits = bits[i % bits.size()];
    const float unit = toUnitInterval(laneBits >> 40);
    values[i] = parameter.stddev == 0
                    ? parameter.low + unit * (parameter.high - parameter.low)
                    : parameter.stddev * std::sqrt(-2 * std::log(1 - unit)) *
                          std::cos(2 * std::numbers::pi_v<float> * toUnitInterval(laneBits));
  }
}

}  // namespace

size_t Network::resolveAlias(const std::string& name) {
  const auto descriptor = std::ranges::find(parameterDescriptors_, name, &TensorDescriptor::name);
  ensure(descriptor != parameterDescriptors_.end(), "aliasOf must name an earlier parameter");
  for (Node& node : nodes_) {
    for (size_t i = 0; i < node.layer->info().parameters.size(); ++i) {
      node.hasLaterAlias.at(i) |= node.offsets.at(i) == descriptor->offset;
    }
    // All layers that share a tied parameter must be in the same pipeline stage.
    if (node.parameters.begin > descriptor->offset) node.mayBeginStage = false;
  }
  return descriptor->offset;
}

void Network::append(Node node) {
  const auto addDescriptor = [&](const Parameter& tensor,
                                 std::vector<TensorDescriptor>& descriptors, size_t& size) {
    descriptors.push_back({node.name + "." + tensor.name, tensor.shape, size});
    size += roundUp(countElements(tensor.shape) + tensor.paddingCount, kAlignmentFloats);
    return descriptors.back().offset;
  };
  const LayerInfo& info = node.layer->info();
  node.parameters.begin = flatSize_;
  for (size_t i = 0; i < info.parameters.size(); ++i) {
    const Parameter& parameter = info.parameters[i];
    node.offsets.at(i) = parameter.aliasOf.empty()
                             ? addDescriptor(parameter, parameterDescriptors_, flatSize_)
                             : resolveAlias(parameter.aliasOf);
  }
  node.parameters.end = flatSize_;
  for (size_t i = 0; i < info.runningStats.size(); ++i) {
    node.runningStatsOffsets.at(i) =
        addDescriptor(info.runningStats[i], runningStatsDescriptors_, runningStatsSize_);
  }
  node.mayBeginStage =
      openBranchCount_ == 0 && node.parameters.begin > 0 && node.parameters.size() > 0;
  nodes_.push_back(std::move(node));
}

void Network::requireMemoryFormat(MemoryFormat memoryFormat) {
  if (memoryFormat == MemoryFormat::Any ||
      std::exchange(memoryFormat_, memoryFormat) == memoryFormat)
    return;
  const Shape shape = outputShape();
  const bool areFormatsEqual = shape.front() == 1 || shape.front() == countElements(shape);
  if (!areFormatsEqual) append({makeReorder(shape, memoryFormat)});
}

void Network::add(const std::string& name, const std::string& type, LayerPointer layer) {
  requireMemoryFormat(layer->info().memoryFormat);
  append({std::move(layer), name, type});
}

void Network::addResidual(const std::function<void()>& addBranch) {
  const Shape input = outputShape();
  const MemoryFormat memoryFormat = memoryFormat_;
  const size_t beginIndex = nodes_.size();
  append({makeResidualBegin(input)});
  ++openBranchCount_;
  addBranch();
  if (outputShape() != input) {
    throw InputError("the residual branch must preserve its input shape {}, but its output is {}",
                     formatShape(input), formatShape(outputShape()));
  }
  requireMemoryFormat(memoryFormat);
  append({makeResidualAdd(input)});
  const size_t begin = nodes_[beginIndex].parameters.begin;
  nodes_[beginIndex].mayBeginStage = --openBranchCount_ == 0 && begin > 0 && begin < flatSize_;
}

const Shape& Network::outputShape() const {
  return nodes_.empty() ? input_ : nodes_.back().layer->info().output;
}

bool Network::usesRng() const {
  return std::ranges::any_of(nodes_, [](const Node& node) { return node.layer->info().usesRng; });
}

size_t Network::macsPerSample() const {
  size_t macCount = 0;
  for (const Node& node : nodes_) macCount += node.layer->info().macsPerSample;
  return macCount;
}

std::vector<TensorDescriptor> Network::getAllDescriptors() const {
  std::vector<TensorDescriptor> all = parameterDescriptors_;
  for (const auto& [name, shape, offset] : runningStatsDescriptors_) {
    all.push_back({name, shape, flatSize_ + offset});
  }
  return all;
}

size_t Network::countParameters() const {
  size_t count = 0;
  for (const TensorDescriptor& descriptor : parameterDescriptors_)
    count += countElements(descriptor.shape);
  return count;
}

IndexRange Network::getParameterRange(IndexRange nodes) const {
  const auto getBegin = [&](size_t i) {
    return i < nodes_.size() ? nodes_[i].parameters.begin : flatSize_;
  };
  return {getBegin(nodes.begin), getBegin(nodes.end)};
}

size_t Network::getMaxStageCount() const {
  return 1 + static_cast<size_t>(std::ranges::count_if(nodes_, &Node::mayBeginStage));
}

std::vector<IndexRange> Network::partitionIntoStages(size_t count) const {
  // These are the node indices where a stage may begin or end, and the total cost before each.
  std::vector<size_t> boundaries{0};
  std::vector<size_t> costs{0};
  size_t total = 0;
  for (size_t i = 0; i < nodes_.size(); ++i) {
    const LayerInfo& info = nodes_[i].layer->info();
    total += info.macsPerSample + countElements(info.output);
    if (i + 1 < nodes_.size() && !nodes_[i + 1].mayBeginStage) continue;
    boundaries.push_back(i + 1);
    costs.push_back(total);
  }

  // Fills each stage up to the cost limit, but leaves a boundary for each later stage.
  const auto partitionWithLimit = [&](size_t limit) {
    std::vector<IndexRange> stages;
    for (size_t from = 0, to = 0; stages.size() < count; from = to) {
      const size_t last = boundaries.size() - (count - stages.size());
      while (to < last && costs[to + 1] - costs[from] <= limit) ++to;
      stages.push_back({boundaries[from], boundaries[to]});
    }
    return stages;
  };
  // Binary search for the lowest cost limit at which the stages cover all nodes.
  return partitionWithLimit(*std::ranges::partition_point(
      std::views::iota(size_t{0}, total + 1),
      [&](size_t limit) { return partitionWithLimit(limit).back().end < nodes_.size(); }));
}

void Network::initializeWeights(uint64_t seed, std::span<float> flat) const {
  const std::vector<TensorDescriptor> descriptors = getAllDescriptors();
  uint64_t tensorIndex = 0;
  for (const auto kind : {&LayerInfo::parameters, &LayerInfo::runningStats}) {
    for (const Node& node : nodes_) {
      for (const Parameter& parameter : node.layer->info().*kind) {
        if (!parameter.aliasOf.empty()) continue;
        initializeTensor(parameter, seed, tensorIndex, descriptors[tensorIndex].slice(flat));
        ++tensorIndex;
      }
    }
  }
}

}  // namespace lockstep
