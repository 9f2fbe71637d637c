#include "nn/executor.h"

#include <algorithm>

namespace lockstep {

size_t Executor::getMemoryBytes(const Network& network, const Options& options, bool isOnGpu) {
  const ExecutionSchedule schedule(network, options.nodes, options.dtype, options.isTraining);
  size_t bytes = 0;
  for (const size_t size : schedule.activationBytes) bytes += size * options.capacity;
  for (const size_t size : schedule.gradientBytes) bytes += size * options.capacity;
  size_t workspaceBytes = 0;
  for (const ScheduledOp& op : schedule.ops) {
    const Layer& layer = *op.node->layer;
    bytes += layer.getSavedBytes(options.capacity, options.dtype);
    workspaceBytes =
        std::max(workspaceBytes, layer.getWorkspaceBytes(options.capacity, options.dtype, isOnGpu));
  }
  return bytes + workspaceBytes;
}

Executor::Executor(const Network& network, Device& device, const Options& options)
    : device_(device),
      options_(options),
      firstOffset_(network.getParameterRange(options.nodes).begin),
      schedule_(network, options.nodes, options.dtype, options.isTraining),
      nextRunningStats_(static_cast<float*>(allocate(network.runningStatsSize() * sizeof(float)))) {
  for (const size_t size : schedule_.activationBytes) {
    activations_.push_back(allocate(size * options.capacity));
  }
  for (const size_t size : schedule_.gradientBytes) {
    gradients_.push_back(allocate(size * options.capacity));
  }
  for (const ScheduledOp& op : schedule_.ops) contexts_.push_back(makeContext(op));
}

void* Executor::allocate(size_t bytes) {
  return bytes == 0 ? nullptr : memory_.emplace_back(device_.allocate(bytes)).get();
}

LayerContext Executor::makeContext(const ScheduledOp& op) {
  const Network::Node& node = *op.node;
  LayerContext context;
  context.dtype = options_.dtype;
  context.input = activations_[op.input];
  context.output = activations_[op.output];
  if (op.addsResidual || op.info().kind == LayerKind::ResidualAdd) {
    context.branch = activations_[op.branch];
    context.residual = activations_[op.residual];
  }
  context.saved = allocate(node.layer->getSavedBytes(options_.capacity, options_.dtype));
  context.relu = op.relu;
  for (size_t i = 0; i < op.info().parameters.size(); ++i) {
    const size_t offset = node.offsets.at(i) - firstOffset_;
    float* master = options_.weights + offset;
    context.parameters.at(i) = {master, options_.dtype == DType::F32
                                            ? static_cast<void*>(master)
                                            : options_.bf16Weights + offset};
  }
  for (size_t i = 0; i < op.info().runningStats.size(); ++i) {
    context.runningStats.at(i) = options_.runningStats + node.runningStatsOffsets.at(i);
    context.nextRunningStats.at(i) = nextRunningStats_ + node.runningStatsOffsets.at(i);
  }
  return context;
}

GradientContext Executor::makeGradientContext(size_t opIndex, float* gradient,
                                              WriteMode mode) const {
  const auto getGradient = [&](const Network::Node& node, size_t index) {
    return ParameterGradient{
        gradient == nullptr ? nullptr : gradient + (node.offsets.at(index) - firstOffset_),
        node.hasLaterAlias.at(index) ? WriteMode::Accumulate : mode};
  };
  const ScheduledOp& op = schedule_.ops[opIndex];
  // The input gradient is needed only if an earlier node has parameters, but the LayerNorm kernel
  // always writes it.
  const bool hasGradInput = op.node->parameters.begin > 0 || op.info().kind == LayerKind::LayerNorm;
  const bool hasResidual = op.addsResidualGradient || op.info().kind == LayerKind::ResidualBegin;
  GradientContext context{.output = gradients_[op.gradOutput],
                          .input = hasGradInput ? gradients_[op.gradInput] : nullptr,
                          .residual = hasResidual ? gradients_[op.gradResidual] : nullptr};
  for (size_t i = 0; i < op.info().parameters.size(); ++i) {
    context.parameters.at(i) = getGradient(*op.node, i);
  }
  if (!op.computesOwnBiasGradient) context.parameters[1].data = nullptr;
  if (op.precedingBiasOp) {
    context.precedingBias = getGradient(*schedule_.ops[*op.precedingBiasOp].node, 1);
  }
  return context;
}

TensorView Executor::getInput(size_t sampleCount) const {
  const LayerInfo& info = schedule_.ops.front().info();
  return {contexts_.front().input, getInputType(info, options_.dtype), sampleCount,
          countElements(info.input)};
}

TensorView Executor::getOutput(size_t sampleCount) const {
  return {contexts_.back().output, options_.dtype, sampleCount,
          countElements(schedule_.ops.back().info().output)};
}

TensorView Executor::getGradOutput(size_t sampleCount) const {
  return getOutput(sampleCount).withData(gradients_[schedule_.ops.back().gradOutput]);
}

TensorView Executor::getGradInput(size_t sampleCount) const {
  return getInput(sampleCount)
      .withData(firstOffset_ == 0 ? nullptr : gradients_[schedule_.ops.front().gradInput]);
}

void Executor::forward(const BatchInfo& batch) {
  for (size_t i = 0; i < contexts_.size(); ++i) {
    const ScheduledOp& op = schedule_.ops[i];
    static_cast<BatchInfo&>(contexts_[i]) = batch;
    if (batch.sampleCount == 0 && op.info().runningStats.empty()) continue;
    if (op.runsForward) op.node->layer->forward(device_, contexts_[i]);
  }
}

void Executor::computeLoss(LossArgs loss, const GradientContext* gradients) {
  const ScheduledOp& op = schedule_.ops.back();
  const size_t sampleCount = contexts_.back().sampleCount;
  if (op.info().kind != LayerKind::LossHead) {
    return device_.ops().computeLoss(loss, getOutput(sampleCount), getGradOutput(sampleCount));
  }
  // The loss of a sequence is the mean over its tokens.
  loss.weight /= static_cast<float>(op.info().output.front());
  op.node->layer->computeLoss(device_, contexts_.back(), loss, gradients);
}

void Executor::evaluateLoss(const LossArgs& loss) {
  computeLoss(loss, nullptr);
}

void Executor::backward(const LossArgs* loss, float* gradient, WriteMode mode,
                        const ReadyCallback& onReady) {
  if (loss != nullptr) {
    const GradientContext gradients = makeGradientContext(contexts_.size() - 1, gradient, mode);
    computeLoss(*loss, &gradients);
  }
  for (size_t i = contexts_.size(); i-- > 0;) {
    const ScheduledOp& op = schedule_.ops[i];
    if (!op.runsBackward) continue;
    if (contexts_[i].sampleCount == 0 && op.info().runningStats.empty()) continue;
    op.node->layer->backward(device_, contexts_[i], makeGradientContext(i, gradient, mode));
    const IndexRange parameters = op.node->parameters;
    if (onReady && parameters.size() > 0) onReady(parameters.begin - firstOffset_);
  }
}

}  // namespace lockstep
