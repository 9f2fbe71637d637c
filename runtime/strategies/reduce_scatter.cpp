// ZeRO-1: each rank gets one shard of the reduced gradient, and holds the optimizer state of that
// shard only. It updates those weights, and the ranks all-gather the result.

#include "strategies/sync_strategy.h"

namespace lockstep {
namespace {

GradientReducerOptions makeShardedOptions(const StepContext& context) {
  GradientReducerOptions options = makeReducerOptions(context);
  options.buffer.isSharded = true;
  // Any failure invalidates the state, so one abort check after the all-gather suffices.
  options.buffer.checksAbort = false;
  return options;
}

class ReduceScatterStrategy final : public SyncStrategy {
 public:
  explicit ReduceScatterStrategy(const StepContext& stepContext)
      : SyncStrategy(stepContext, Topology::DataParallel, makeShardedOptions(stepContext)) {}

  void enqueueStep() override {
    TrainingTask& task = context().task;
    Communicator& comm = context().comm;
    runner().run(reducer());
    ReducedGradient gradient = reducer().finish();
    context().timer.recordPhase(StepPhase::Wait);

    if (context().spec.training.clipNorm > 0) {
      gradient.beforeUpdate = [&comm](std::span<double> sumsOfSquares) {
        comm.allReduce(sumsOfSquares, Reduction::Sum, Stream::Compute);
      };
    }
    task.update(gradient);
    context().timer.recordPhase(StepPhase::Update);
    if (comm.size() == 1) return;
    comm.allGather(task.weights(), Stream::Compute);
    comm.enqueueAbortCheck();
    task.refreshWeights();
    context().timer.recordPhase(StepPhase::Wait);
  }

  // A failed peer had the only copy of its optimizer shard, and the all-gather may be incomplete.
  bool isStateValidAfterFailure() const override { return context().comm.size() == 1; }
};

}  // namespace

std::unique_ptr<SyncStrategy> makeReduceScatterStrategy(const StepContext& context) {
  return std::make_unique<ReduceScatterStrategy>(context);
}

}  // namespace lockstep
