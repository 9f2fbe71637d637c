// Plain data parallelism: every rank gets the full reduced gradient, and applies the full update.

#include "strategies/sync_strategy.h"

namespace lockstep {
namespace {

class AllReduceStrategy final : public SyncStrategy {
 public:
  explicit AllReduceStrategy(const StepContext& stepContext)
      : SyncStrategy(stepContext, Topology::DataParallel, makeReducerOptions(stepContext)) {}

  void enqueueStep() override {
    runner().run(reducer());
    const ReducedGradient gradient = reducer().finish();
    context().timer.recordPhase(StepPhase::Wait);
    // The update is local, so no peer failure can interrupt it.
    context().task.update(gradient);
    context().timer.recordPhase(StepPhase::Update);
  }
};

}  // namespace

std::unique_ptr<SyncStrategy> makeAllReduceStrategy(const StepContext& context) {
  return std::make_unique<AllReduceStrategy>(context);
}

}  // namespace lockstep
