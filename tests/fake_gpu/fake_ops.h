#pragma once

#include <functional>

#include "ops/ops.h"
#include "ops/portable/kernel_call.h"

namespace lockstep {

// Forwards each op to the CPU implementation, through the queue of a fake GPU.
class FakeOps final : public Ops {
 public:
  using Pointers = std::initializer_list<const void*>;

  class Queue {
   public:
    virtual ~Queue() = default;

    // Aborts unless all `devicePointers` are null or in device memory. `op` runs later.
    virtual void enqueueOp(Pointers devicePointers, const std::function<void(Ops&)>& op) = 0;
    virtual void expectPinned(const void* address) const = 0;
    virtual bool isOnDevice(const void* address) const = 0;
  };

  explicit FakeOps(Queue& queue) : queue_(queue) {}

  void launch(const KernelCall& call) override {
    queue_.enqueueOp({}, [=](Ops& cpu) { cpu.launch(call); });
  }

  void gatherRows(std::span<const size_t> rowIndices,
                  const std::array<GatherArgs, 2>& gathers) override {
    queue_.expectPinned(rowIndices.data());
    for (const GatherArgs& gather : gathers) {
      if (!queue_.isOnDevice(gather.table.data)) queue_.expectPinned(gather.table.data);
    }
    queue_.enqueueOp({gathers[0].output.data, gathers[0].standardization, gathers[1].output.data},
                     [=](Ops& cpu) { cpu.gatherRows(rowIndices, gathers); });
  }

  void linearForward(const LinearArgs& args, TensorView output) override {
    queue_.enqueueOp({args.input.data, args.weight.data, args.bias.data, output.data},
                     [=](Ops& cpu) { cpu.linearForward(args, output); });
  }

  void linearBackward(const LinearArgs& args, const LayerGradients& gradients) override {
    queue_.enqueueOp(
        {gradients.output.data, gradients.input.data, gradients.weight, gradients.bias},
        [=](Ops& cpu) { cpu.linearBackward(args, gradients); });
  }

  void convolutionForward(const ConvolutionArgs& args, TensorView output) override {
    queue_.enqueueOp({args.input.data, args.weight.data, args.bias.data, output.data},
                     [=](Ops& cpu) { cpu.convolutionForward(args, output); });
  }

  void convolutionBackward(const ConvolutionArgs& args, const LayerGradients& gradients) override {
    queue_.enqueueOp(
        {gradients.output.data, gradients.input.data, gradients.weight, gradients.bias},
        [=](Ops& cpu) { cpu.convolutionBackward(args, gradients); });
  }

  void attentionForward(const AttentionArgs& args) override {
    queue_.enqueueOp({args.qkv.data, args.output.data, args.logSumExp},
                     [=](Ops& cpu) { cpu.attentionForward(args); });
  }

  void attentionBackward(const AttentionArgs& args, const AttentionGradients& gradients) override {
    queue_.enqueueOp({gradients.output.data, gradients.qkv.data},
                     [=](Ops& cpu) { cpu.attentionBackward(args, gradients); });
  }

  void embeddingBackward(TensorView tokens, TensorView gradOutput, TensorView gradTable) override {
    queue_.enqueueOp({tokens.data, gradOutput.data, gradTable.data},
                     [=](Ops& cpu) { cpu.embeddingBackward(tokens, gradOutput, gradTable); });
  }

  void accumulateSquaredNorm(const GradientSegment& gradient, StepScalars* scalars) override {
    queue_.enqueueOp({gradient.first.data, gradient.second, scalars},
                     [=](Ops& cpu) { cpu.accumulateSquaredNorm(gradient, scalars); });
  }

  void updateWeights(const UpdateArgs& args, const GradientSegment& gradient) override {
    queue_.expectPinned(args.isNonFinite);
    queue_.enqueueOp({args.scalars, args.weights, args.bf16Weights, args.isCorrupt,
                      gradient.first.data, gradient.second},
                     [=](Ops& cpu) { cpu.updateWeights(args, gradient); });
  }

 private:
  Queue& queue_;
};

}  // namespace lockstep
