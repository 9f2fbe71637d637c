#include "nn/schedule.h"

#include <algorithm>
#include <ranges>

namespace lockstep {
namespace {

// Allocates buffer indices, and reuses one when its reference count has dropped to zero.
class BufferPool {
 public:
  size_t acquire(size_t bytes) {
    const auto index = static_cast<size_t>(std::ranges::find(counts_, 0) - counts_.begin());
    if (index == counts_.size()) {
      counts_.push_back(0);
      sizes.push_back(0);
    }
    sizes[index] = std::max(sizes[index], bytes);
    return retain(index);
  }

  size_t retain(size_t index) {
    ++counts_[index];
    return index;
  }
  void release(size_t index) { --counts_[index]; }

  std::vector<size_t> sizes;

 private:
  std::vector<int> counts_;
};

size_t getInputBytes(const LayerInfo& info, DType dtype) {
  return countElements(info.input) * getElementSize(getInputType(info, dtype));
}

size_t getOutputBytes(const LayerInfo& info, DType dtype) {
  return info.kind == LayerKind::LossHead ? 0 : countElements(info.output) * getElementSize(dtype);
}

void fuseRelus(std::span<ScheduledOp> ops) {
  for (size_t i = 1; i < ops.size(); ++i) {
    if (ops[i].info().kind != LayerKind::Relu || !ops[i - 1].info().supportedRelu.forwardOnOutput)
      continue;
    ops[i - 1].relu.forwardOnOutput = true;
    ops[i].runsForward = false;
    if (i + 1 == ops.size() || !ops[i + 1].info().supportedRelu.backwardOnInput) continue;
    ops[i + 1].relu.backwardOnInput = true;
    ops[i].runsBackward = false;
  }
}

void fuseResidualsIntoNorms(std::span<ScheduledOp> ops) {
  for (size_t i = 1; i < ops.size(); ++i) {
    if (ops[i].info().kind != LayerKind::LayerNorm) continue;
    size_t previous = i - 1;
    if (ops[previous].info().kind == LayerKind::ResidualBegin && ops[previous].runsBackward) {
      ops[i].addsResidualGradient = true;
      ops[previous].runsBackward = false;
      if (previous-- == 0) continue;
    }
    if (ops[previous].info().kind == LayerKind::ResidualAdd) {
      ops[i].addsResidual = true;
      ops[previous].runsForward = false;
    }
  }
}

// Fuses a linear layer's bias gradient, the column sums of its output gradient, into the kernel
// that writes that output gradient. This changes the summation order, so it is skipped across a
// possible pipeline stage boundary: results must be bitwise identical for any stage count.
void fuseBiasGradients(std::span<ScheduledOp> ops) {
  for (size_t i = 1; i < ops.size(); ++i) {
    const LayerKind kind = ops[i].info().kind;
    if (!ops[i].runsBackward || (kind != LayerKind::LayerNorm && kind != LayerKind::Activation))
      continue;
    size_t producer = i - (ops[i].addsResidualGradient && i > 1 ? 2 : 1);
    if (ops[producer].info().kind == LayerKind::ResidualAdd) --producer;
    const bool crossesStages =
        std::ranges::any_of(ops.subspan(producer + 1, i - producer),
                            [](const ScheduledOp& op) { return op.node->mayBeginStage; });
    if (ops[producer].info().kind != LayerKind::Linear || crossesStages) continue;
    ops[i].precedingBiasOp = producer;
    ops[producer].computesOwnBiasGradient = false;
  }
}

// Assigns each op's activations to buffers, and returns the bytes per sample of each buffer. In
// training, an op does not release its input, because the backward pass reads every activation
// except the output of a residual branch.
std::vector<size_t> assignActivations(std::span<ScheduledOp> ops, DType dtype, bool isTraining) {
  BufferPool pool;
  std::vector<size_t> residuals;
  const ScheduledOp* lastAdd = nullptr;
  size_t current = pool.acquire(getInputBytes(ops.front().info(), dtype));
  for (size_t i = 0; i < ops.size(); ++i) {
    ScheduledOp& op = ops[i];
    op.input = current;
    if (op.info().kind == LayerKind::ResidualAdd) {
      op.branch = current;
      op.residual = residuals.back();
      residuals.pop_back();
      // A layer that supports a fused ReLU never reads its output again, so the sum may replace it.
      const bool isInPlace = ops[i - 1].info().supportedRelu.forwardOnOutput;
      if (!isInPlace) current = pool.acquire(getOutputBytes(op.info(), dtype));
      if (!isInPlace && !isTraining) pool.release(op.branch);
      pool.release(op.residual);
      lastAdd = &op;
    } else if (op.info().kind == LayerKind::ResidualBegin) {
      residuals.push_back(pool.retain(current));
    } else if (op.runsForward) {
      // The output may reuse an operand of the fused addition: each row is read before it is
      // written.
      current = pool.acquire(getOutputBytes(op.info(), dtype));
      if (!isTraining) pool.release(op.input);
    }
    if (op.addsResidual) {
      op.branch = lastAdd->branch;
      op.residual = lastAdd->residual;
    }
    op.output = current;
  }
  return pool.sizes;
}

std::vector<size_t> assignGradients(std::span<ScheduledOp> ops, DType dtype) {
  BufferPool pool;
  std::vector<size_t> residuals;
  size_t current = pool.acquire(getOutputBytes(ops.back().info(), dtype));
  for (ScheduledOp& op : ops | std::views::reverse) {
    op.gradOutput = current;
    if (op.info().kind == LayerKind::ResidualAdd) residuals.push_back(pool.retain(current));
    if (op.runsBackward) {
      current = pool.acquire(getInputBytes(op.info(), dtype));
      pool.release(op.gradOutput);
    }
    if (op.addsResidualGradient || op.info().kind == LayerKind::ResidualBegin) {
      op.gradResidual = residuals.back();
    }
    if (op.info().kind == LayerKind::ResidualBegin) {
      pool.release(op.gradResidual);
      residuals.pop_back();
    }
    op.gradInput = current;
  }
  return pool.sizes;
}

}  // namespace

ExecutionSchedule::ExecutionSchedule(const Network& network, IndexRange nodes, DType dtype,
                                     bool isTraining) {
  for (const Network::Node& node : std::span(network.nodes()).subspan(nodes.begin, nodes.size())) {
    const LayerInfo& info = node.layer->info();
    const bool requiresGradient = node.parameters.end > 0;
    ops.push_back(
        {.node = &node,
         .runsForward = info.kind != LayerKind::View && info.kind != LayerKind::ResidualBegin,
         .runsBackward = info.kind != LayerKind::View && info.kind != LayerKind::ResidualAdd &&
                         requiresGradient});
  }
  fuseRelus(ops);
  fuseResidualsIntoNorms(ops);
  fuseBiasGradients(ops);
  activationBytes = assignActivations(ops, dtype, isTraining);
  if (isTraining) gradientBytes = assignGradients(ops, dtype);
}

}  // namespace lockstep
