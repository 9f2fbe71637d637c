// Each rank trains on its local batches with optimizer state of its own. After each round, the
// ranks average their pseudo-gradients (the change of the weights in the round), and apply the mean
// to the last synchronized weights: directly with localSgd, and through SGD with Nesterov momentum
// with DiLoCo (Douillard et al., 2023). The synchronization runs on the host.

#include "device/host_staging_buffer.h"
#include "ops/optimizer_update.h"
#include "strategies/sync_strategy.h"

namespace lockstep {
namespace {

class LocalSgdStrategy final : public SyncStrategy {
 public:
  explicit LocalSgdStrategy(const StepContext& stepContext)
      : SyncStrategy(stepContext, Topology::LocalOnly, makeReducerOptions(stepContext)),
        gradientOffset_(roundUp(kLossOffset + 2 * static_cast<size_t>(stepContext.spec.sync.every),
                                kAlignmentFloats)),
        hostReducer_(
            makeHostReducer(stepContext.comm, makeAlgorithmOptions(stepContext, gradientOffset_))),
        syncBuffer_(gradientOffset_ + stepContext.task.getGradientLayout({}).parameters.size()),
        hostWeights_(stepContext.device),
        hostMomentum_(stepContext.device) {}

  size_t prepareStep(size_t slot, int64_t stepsDone, const StepHeader& /*header*/) override {
    if (lastSyncedWeights_.empty()) {
      lastSyncedWeights_.assign_range(hostWeights_.copyToHost(context().task.weights()));
      if (hasPartialRound()) {
        tryCopyToDevice(partialRound_.localWeights, context().task.weights());
        context().task.refreshWeights();
      }
    }
    return SyncStrategy::prepareStep(slot, stepsDone, {});
  }

  void enqueueStep() override {
    runner().run(reducer());
    const ReducedGradient gradient = reducer().finish();
    if (!runner().microBatches().empty()) context().task.update(gradient);
    context().timer.recordPhase(StepPhase::Update);
  }

  void finishRound(int64_t stepsDoneBefore, std::span<CompletedStep> steps) override {
    std::fill_n(syncBuffer_.begin(), gradientOffset_, 0);
    syncBuffer_[kReconfigureVoteOffset] = context().isReconfigureRequested() ? 1 : 0;
    syncBuffer_[kCheckpointVoteOffset] = steps.back().header.checkpointVotes;
    const RankState resumed = std::exchange(partialRound_, {});
    const bool isResumed = !resumed.localWeights.empty();
    auto localSampleCount = static_cast<size_t>(isResumed ? resumed.sampleCounts.at(0) : 0);
    auto globalSampleCount = static_cast<size_t>(isResumed ? resumed.sampleCounts.at(1) : 0);
    for (size_t i = 0; i < steps.size(); ++i) {
      syncBuffer_[kLossOffset + 2 * i] = steps[i].header.lossSums.loss;
      syncBuffer_[kLossOffset + 2 * i + 1] = steps[i].header.lossSums.accuracy;
      localSampleCount += steps[i].localSampleCount;
      globalSampleCount += context().task.getBatchSize(stepsDoneBefore + static_cast<int64_t>(i));
    }
    if ((stepsDoneBefore + std::ssize(steps)) % context().spec.sync.every != 0) {
      partialRound_ = SyncStrategy::saveRankState();
      partialRound_.localWeights = copyFromDevice(context().task.weights());
      partialRound_.roundStartWeights = isResumed ? resumed.roundStartWeights : lastSyncedWeights_;
      partialRound_.roundStartMomentum =
          isResumed ? resumed.roundStartMomentum : copyFromDevice(getOuterMomentum());
      partialRound_.sampleCounts = {static_cast<float>(localSampleCount),
                                    static_cast<float>(globalSampleCount)};
    }
    averageWeights(
        isResumed ? &resumed : nullptr,
        context().spec.sync.aggregation == "weighted"
            ? static_cast<float>(localSampleCount) / static_cast<float>(globalSampleCount)
            : 1 / static_cast<float>(context().comm.size()));
    for (size_t i = 0; i < steps.size(); ++i) {
      steps[i].header = {
          .lossSums = {syncBuffer_[kLossOffset + 2 * i], syncBuffer_[kLossOffset + 2 * i + 1]},
          .reconfigureVotes = syncBuffer_[kReconfigureVoteOffset],
          .checkpointVotes = syncBuffer_[kCheckpointVoteOffset]};
    }
  }

  void rollBackRound() override {
    if (lastSyncedWeights_.empty()) return;
    context().device.copyToDevice(std::as_bytes(std::span(lastSyncedWeights_)),
                                  context().task.weights().data());
    context().task.refreshWeights();
  }

  RankState saveRankState() override {
    RankState state = hasPartialRound() ? partialRound_ : SyncStrategy::saveRankState();
    state.optimizerState = copyFromDevice(context().task.getOptimizerState());
    return state;
  }

  // Leaves state.localWeights for prepareStep to load: if the job has no step left, the final model
  // must have the synchronized weights.
  void loadRankState(const RankState& state) override {
    SyncStrategy::loadRankState(state);
    tryCopyToDevice(state.optimizerState, context().task.getOptimizerState());
    if (state.localWeights.size() == context().task.weights().size()) partialRound_ = state;
  }

 private:
  // syncBuffer_ holds the two votes, each step's LossSums, and the pseudo-gradient.
  static constexpr size_t kReconfigureVoteOffset = 0;
  static constexpr size_t kCheckpointVoteOffset = 1;
  static constexpr size_t kLossOffset = 2;

  bool hasPartialRound() const { return !partialRound_.localWeights.empty(); }

  std::span<float> getOuterMomentum() const {
    return context().spec.sync.hasOuterMomentum() ? context().task.getOuterMomentum()
                                                  : std::span<float>();
  }

  // If the round continues the partial round `resumed`, its result replaces that of the earlier
  // synchronization. The state that rollBackRound restores changes only after the all-reduce.
  LOCKSTEP_VECTORIZED void averageWeights(const RankState* resumed, float localWeight) {
    TrainingTask& task = context().task;
    const std::span<float> weights = hostWeights_.copyToHost(task.weights());
    float* synced = lastSyncedWeights_.data();
    const float* start = resumed == nullptr ? synced : resumed->roundStartWeights.data();
    float* pseudoGradient = &syncBuffer_[gradientOffset_];
    for (size_t i = 0; i < weights.size(); ++i) {
      pseudoGradient[i] = localWeight * (start[i] - weights[i]);
    }
    if (hostReducer_) {
      hostReducer_->allReduce(std::span(syncBuffer_), 0);
      hostReducer_->commit();
    } else {
      context().comm.allReduce(std::span(syncBuffer_));
    }
    context().timer.recordPhase(StepPhase::Wait);

    if (context().spec.sync.hasOuterMomentum()) {
      const SgdStep outerStep({.kind = OptimizerKind::Sgd, .momentum = 0.9, .nesterov = true},
                              {.learningRate = 0.7F});
      if (resumed != nullptr) tryCopyToDevice(resumed->roundStartMomentum, getOuterMomentum());
      const std::span<float> momentum = hostMomentum_.copyToHost(getOuterMomentum());
      for (size_t i = 0; i < weights.size(); ++i) {
        weights[i] = synced[i] = outerStep(start[i], pseudoGradient[i], momentum[i]);
      }
      hostMomentum_.copyToDevice();
    } else {
      for (size_t i = 0; i < weights.size(); ++i) {
        weights[i] = synced[i] = start[i] - pseudoGradient[i];
      }
    }
    hostWeights_.copyToDevice();
    task.refreshWeights();
    context().timer.recordPhase(StepPhase::Update);
  }

  size_t gradientOffset_;
  std::unique_ptr<HostReducer> hostReducer_;  // Null without a codec.
  std::vector<float> syncBuffer_;
  std::vector<float> lastSyncedWeights_;
  // Set if the last synchronization ended a round early, before a multiple of sync.every steps. It
  // may come from loadRankState.
  RankState partialRound_;
  HostStagingBuffer hostWeights_;
  HostStagingBuffer hostMomentum_;
};

}  // namespace

std::unique_ptr<SyncStrategy> makeLocalSgdStrategy(const StepContext& context) {
  return std::make_unique<LocalSgdStrategy>(context);
}

}  // namespace lockstep
